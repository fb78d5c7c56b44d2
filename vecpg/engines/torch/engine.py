"""The torch engine: autograd for any module, on any device. It is the reference.

Nothing in an update reads from the device, and for a plan of one size its shapes are static.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecpg import formulas
from vecpg.engines.interface import (
    EXTRA_LOSS,
    TOTALS,
    VALUE_LOSS,
    AdamState,
    Batch,
    MinibatchPlan,
    Objective,
)
from vecpg.engines.torch.actor import TorchActor
from vecpg.engines.torch.cuda_graphs import GraphedFunction
from vecpg.engines.torch.optimiser import ACTOR, CRITIC, SHARED, Optimiser
from vecpg.engines.torch.placement import Placement, on_device
from vecpg.errors import InputError
from vecpg.policy.networks import torch_threads
from vecpg.policy.policy import Policy
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup
from vecpg.system.splitting import threads_for

# Numbers of the input and the first layers that are held at once. A larger minibatch is summed in
# chunks, which on a CPU also stay in cache.
_CHUNK_NUMBERS = 1 << 21
_BOTH = ACTOR, CRITIC, SHARED


class Minibatch(NamedTuple):
    """What an extra loss is given. `features` to `values` carry gradients."""

    observations: Any  # the actor's parts, as an encoder gets them
    features: Any  # the actor's input, after any encoder and memory
    log_probs: Tensor
    entropies: Tensor
    values: Tensor  # standardised, as the targets are
    actions: Tensor  # raw samples
    advantages: Tensor
    targets: Tensor
    valid: Tensor  # false for filler rows, which only sequences and rollouts on a device have


ExtraLoss = Callable[[Policy, Minibatch], Tensor]


class TorchEngine:
    def __init__(
        self,
        policy: Policy,
        cores: int,
        device: str,
        *,
        graphs: bool = False,
        extra_loss: ExtraLoss | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._policy, self._cores, self._process_group = policy, cores, process_group
        self._graphs, self._extra_loss = graphs, extra_loss
        self.device = torch.device(device)
        self.placement = Placement(policy, self.device)
        self.actor = TorchActor(self.placement, cores, graphs)
        self._optimiser = Optimiser(policy.weight_groups(), self.device, graphs)
        self._parameters = list(policy.parameters())
        self._trained = _identify(self._parameters)
        self._totals = torch.zeros(TOTALS, dtype=torch.float64, device=self.device)
        self._batch: Any = None
        self._has_checked_loss = False
        self._recorded: dict[Any, GraphedFunction] = {}
        self._recorded_for: Any = None
        numbers = _CHUNK_NUMBERS * (1 if self.device.type == "cpu" else 256)
        width = policy.observation_codec.size + sum(policy.hidden_sizes)
        self._chunk = max(numbers // width, 64)
        if policy.trunk.memory and self.device.type == "cpu":
            import_module("vecpg.kernels.recurrence")  # compiled now, not in an update

    @property
    def shares_weights(self) -> bool:
        self._follow_parameters()
        return self._optimiser.has_shared_weights

    def holding_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def values(self, observations: Any, rows: Any, result: Any) -> None:
        """`rows` is None for all of them, which are then tensors on the device."""
        if rows is not None:
            self.placement.enter()
        count = len(observations if rows is None else rows)
        with torch.no_grad(), torch_threads(self._threads(count)):
            for start in range(0, count, self._chunk):
                chunk = slice(start, start + self._chunk)
                chunk = chunk if rows is None else rows[chunk]
                seen = on_device(observations[chunk], self.device)
                inputs = self._policy.inputs(seen, self.placement.rows_of_numbers)
                values = self._policy.evaluate_actions(inputs, None).values
                result[chunk] = values if rows is None else values.numpy(force=True)

    def train(
        self, batch: Batch, objective: Objective, actor: MinibatchPlan, critic: MinibatchPlan
    ) -> Any:
        is_on_host = isinstance(batch.observations, np.ndarray)
        if is_on_host:
            self.placement.enter()
        self._follow_parameters()
        self._hold(Batch._make(on_device(own, self.device) for own in batch), objective)
        self._optimiser.attach((actor.learning_rate, critic.learning_rate))
        self._totals.zero_()
        together = actor.rows is critic.rows and actor.bounds is critic.bounds
        with torch.enable_grad():
            for plan, groups in (
                [(actor, _BOTH)] if together else [(actor, (ACTOR,)), (critic, (CRITIC,))]
            ):
                self._follow(plan, groups, objective)
        return self._totals.numpy(force=True).copy() if is_on_host else self._totals.clone()

    def moments(self) -> dict[nn.Parameter, AdamState]:
        self._follow_parameters()
        return self._optimiser.moments()

    def restore(self, moments: dict[nn.Parameter, AdamState]) -> None:
        self.placement.enter()
        self._optimiser.restore(moments)
        self._recorded_for = None

    def close(self) -> None:
        self.placement.leave()
        self._batch = self._recorded_for = None

    def _follow_parameters(self) -> None:
        """Catch up with parameters that were frozen, thawed or replaced by copies."""
        parameters = list(self._policy.parameters())
        if (trained := _identify(parameters)) == self._trained:
            return
        moments, pairs = self._optimiser.moments(), zip(self._parameters, parameters, strict=False)
        self._optimiser = Optimiser(self._policy.weight_groups(), self.device, self._graphs)
        self.restore(
            {new: moments[old] for old, new in pairs if old in moments and old.shape == new.shape}
        )
        self._parameters, self._trained = parameters, trained

    def _hold(self, batch: Any, objective: Objective) -> None:
        """Graphs read fixed addresses, so later estimates are copied over the first."""
        setting = self.placement.version, objective, batch.valid.data_ptr(), batch.valid.shape
        if not self._graphs or setting != self._recorded_for:
            own_estimates = {"advantages": batch.advantages * 1, "targets": batch.targets * 1}
            self._batch = batch._replace(**own_estimates) if self._graphs else batch
            self._recorded, self._recorded_for = {}, setting
            return
        for held, own in zip(self._batch, batch, strict=True):
            if held.data_ptr() != own.data_ptr():
                held.copy_(own)

    def _follow(self, plan: MinibatchPlan, groups: tuple[int, ...], objective: Objective) -> None:
        order = on_device(plan.rows, self.device)
        differentiate = partial(self._differentiate, groups, objective, plan.span, plan.stride)
        step = partial(self._optimiser.step, groups, objective.max_grad_norm)
        for start, stop in pairwise(plan.bounds.tolist()):
            with torch_threads(self._threads(3 * (stop - start) * plan.span)):
                self._call((groups, stop - start), differentiate, order[start:stop])
                self._process_group.all_reduce(self._optimiser.gradient)
                self._call(groups, step)

    def _call(self, key: Any, function: Callable[..., None], *arguments: Tensor) -> None:
        if self._graphs:
            function = self._recorded.setdefault(key, GraphedFunction(function, self.device))
        function(*arguments)

    def _differentiate(
        self, groups: tuple[int, ...], objective: Objective, span: int, stride: int, first: Tensor
    ) -> None:
        """Sum the gradient over the rows `first`, or over the sequences that start there."""
        self._optimiser.clear(groups)
        count, size = self._optimiser.gradient[-1].zero_(), len(self._batch.valid)
        for rows in first.split(max(self._chunk // span, 1)) if len(first) else ():
            if span == 1:
                valid = self._batch.valid[rows]
            else:
                rows = (rows + stride * torch.arange(span, device=self.device)[:, None]).flatten()
                inside, rows = rows < size, rows.clamp(max=size - 1)
                valid = self._batch.valid[rows] & inside
            if (loss := self._loss(rows, valid, groups, objective, span)).requires_grad:
                loss.backward()
            count += valid.sum()

    def _loss(
        self, rows: Tensor, valid: Tensor, groups: tuple[int, ...], objective: Objective, span: int
    ) -> Tensor:
        batch, policy, clip_coef = self._batch, self._policy, objective.clip_coef
        seen = batch.observations.index_select(0, rows)
        inputs = policy.inputs(seen, self.placement.rows_of_numbers)
        actions = batch.actions[rows] if ACTOR in groups else None
        log_probs, entropies, values, features = policy.evaluate_actions(
            inputs, actions, span, CRITIC in groups
        )
        loss: Any = 0.0
        if actions is not None:
            with torch.no_grad():
                advantages, log_ratio = batch.advantages[rows], log_probs - batch.log_probs[rows]
                ratio = log_ratio.exp()
                weights = formulas.sample_weight(advantages, ratio, clip_coef)
                figures = formulas.sample_diagnostics(
                    advantages, log_probs, log_ratio, ratio, clip_coef
                )
                table = torch.where(valid, torch.stack([*figures, entropies, weights]), 0.0)
                self._totals[:VALUE_LOSS] += table[:-1].sum(1)
            loss = -(table[-1] @ log_probs)
            if objective.ent_coef:
                loss = loss - objective.ent_coef * (entropies * valid).sum()
        if values is not None:
            targets = batch.targets[rows]
            errors = torch.where(valid, values - targets, 0.0)
            value_loss = 0.5 * (errors @ errors)
            self._totals[VALUE_LOSS] += value_loss.detach()
            loss = loss + value_loss
        if self._extra_loss and actions is not None:
            outputs = features, log_probs, entropies, values
            own = Minibatch(
                policy.trunk.observation(inputs), *outputs, actions, advantages, targets, valid
            )
            extra = _summed(self._extra_loss(policy, own), valid)
            if not self._has_checked_loss:
                self._has_checked_loss = True
                _warn_of_outside_weights(extra, policy)
            self._totals[EXTRA_LOSS] += extra.detach()
            loss = loss + extra
        return loss

    def _threads(self, rows: int) -> int:
        return threads_for(rows * self._policy.multiply_adds_per_row, self._cores)


def _identify(parameters: list[nn.Parameter]) -> list[tuple[int, bool]]:
    return [(id(parameter), parameter.requires_grad) for parameter in parameters]


def _warn_of_outside_weights(loss: Tensor, policy: Policy) -> None:
    own, nodes, seen = set(policy.parameters()), [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) and node not in seen:
            seen.add(node)
            nodes += (following for following, _ in node.next_functions)
    if any(node.variable not in own for node in seen if hasattr(node, "variable")):
        warnings.warn(
            "extra_loss uses weights that are not the policy's, and vecpg neither trains nor saves "
            "them. Make them part of your encoder, which is policy.trunk.encoder in the loss.",
            stacklevel=1,
        )


def _summed(loss: Any, valid: Tensor) -> Tensor:
    """An extra loss is a mean over the minibatch, or one number for each row."""
    if not isinstance(loss, Tensor) or loss.shape not in ((), valid.shape):
        raise InputError(
            "extra_loss must return a tensor with one number, or with one for each row of the "
            f"batch; got {tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__}"
        )
    return torch.where(valid, loss, 0.0).sum()
