"""The torch engine: autograd for any module, on any device. It is the reference.

Nothing in an update reads from the device, and for a plan of one size its shapes are static.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecpg import formulas
from vecpg.arrays import Array
from vecpg.engines.interface import (
    EXTRA_LOSS,
    TOTALS,
    VALUE_LOSS,
    ActorStep,
    AdamState,
    Batch,
    MinibatchPlan,
    Objective,
)
from vecpg.engines.torch.actor import TorchActor
from vecpg.engines.torch.actor_passes import TorchActorPasses
from vecpg.engines.torch.cuda_graphs import GraphedFunction
from vecpg.engines.torch.optimiser import ACTOR, CRITIC, SHARED, Optimiser
from vecpg.engines.torch.placement import Placement, on_device
from vecpg.errors import InputError
from vecpg.kernels.jit import Floats, Floats2D, RowIndices
from vecpg.policy.networks import torch_threads
from vecpg.policy.policy import Policy
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup
from vecpg.system.splitting import threads_for

# How many activations of the input and hidden layers are held at once. A larger minibatch is summed
# in chunks, which on a CPU also stay in cache.
_CPU_CHUNK_ACTIVATIONS, _GPU_CHUNK_ACTIVATIONS = 1 << 21, 1 << 29
_ALL_GROUPS = ACTOR, CRITIC, SHARED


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
    """An `Engine` that also takes a `Batch` of tensors. With `graphs` it replays CUDA graphs."""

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
        self._signature = _signature_of(self._parameters)
        self._totals = torch.zeros(TOTALS, dtype=torch.float64, device=self.device)
        self._ent_coef = torch.zeros((), device=self.device)  # a graph would keep a number's value
        self._batch: Any = None  # a Batch, whose fields are tensors on the device
        self._has_checked_extra_loss = False
        self._recorded: dict[Hashable, GraphedFunction[None]] = {}
        self._recorded_for: object = None  # all that the graphs take to be constant
        is_on_cpu = self.device.type == "cpu"
        activations = _CPU_CHUNK_ACTIVATIONS if is_on_cpu else _GPU_CHUNK_ACTIVATIONS
        width = policy.observation_codec.size + sum(policy.hidden_sizes)
        self._chunk_rows = max(activations // width, 64)
        if policy.trunk.memory and is_on_cpu:
            import_module("vecpg.kernels.recurrence")  # compiled now, not in an update

    @property
    def shares_weights(self) -> bool:
        self._sync_optimiser()
        return self._optimiser.has_shared_weights

    def holding_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def values(self, observations: Floats2D, rows: RowIndices, result: Floats) -> None:
        self.placement.enter()
        with torch.no_grad(), torch_threads(self._threads(len(rows))):
            for start in range(0, len(rows), self._chunk_rows):
                chunk = rows[start : start + self._chunk_rows]
                values = self._critic(on_device(observations[chunk], self.device))
                result[chunk] = values.numpy(force=True)

    def device_values(self, observations: Tensor) -> Tensor:
        """The critic's output for every row of a tensor on the device."""
        result = observations.new_empty(len(observations))
        with torch.no_grad(), torch_threads(self._threads(len(observations))):
            for start in range(0, len(observations), self._chunk_rows):
                chunk = slice(start, start + self._chunk_rows)
                result[chunk] = self._critic(observations[chunk])
        return result

    def train(
        self,
        batch: Batch,
        objective: Objective,
        actor: MinibatchPlan | ActorStep,
        critic: MinibatchPlan,
    ) -> Array:
        is_on_host = isinstance(batch.observations, np.ndarray)
        if is_on_host:
            self.placement.enter()
        self._sync_optimiser()
        self._load_batch(batch, objective)
        actor_rate = actor.learning_rate if isinstance(actor, MinibatchPlan) else 0.0
        self._optimiser.attach(actor_rate, critic.learning_rate)
        self._totals.zero_()
        self._ent_coef.fill_(objective.ent_coef)
        with torch.enable_grad():
            if not isinstance(actor, MinibatchPlan):
                backward = partial(self._backward, (ACTOR,), objective, 1, 0)
                observations, actions, *_ = self._batch
                actor(TorchActorPasses(self.placement, observations, actions, backward))
                self._run_plan(critic, (CRITIC,), objective)
            elif actor.rows is critic.rows and actor.bounds is critic.bounds:
                self._run_plan(actor, _ALL_GROUPS, objective)
            else:
                self._run_plan(actor, (ACTOR,), objective)
                self._run_plan(critic, (CRITIC,), objective)
        return self._totals.numpy(force=True).copy() if is_on_host else self._totals.clone()

    @torch.no_grad()
    def estimate_kl(self, batch: Batch, samples: MinibatchPlan) -> Array:
        policy, span = self._policy, samples.span
        tensors = self._batch  # where `train` has put this batch
        sums = self._totals.new_zeros(2)
        starts = on_device(samples.rows, self.device)
        with torch_threads(self._threads(len(starts) * span)):
            for rows, valid in self._chunks(tensors.valid, starts, span, samples.stride):
                inputs = self.placement.inputs(tensors.observations, rows)
                log_probs, *_ = policy.evaluate_actions(inputs, tensors.actions[rows], span, False)
                log_ratio = log_probs - tensors.log_probs[rows]
                kl = formulas.sample_kl(log_ratio, log_ratio.exp())
                sums += torch.stack([kl.where(valid, 0.0), valid]).sum(1)
        return sums.numpy(force=True) if isinstance(batch.observations, np.ndarray) else sums

    def moments(self) -> dict[Tensor, AdamState]:
        self._sync_optimiser()
        return self._optimiser.moments()

    def restore(self, moments: dict[Tensor, AdamState]) -> None:
        self.placement.enter()
        self._optimiser.restore(moments)
        self._recorded_for = None

    def close(self) -> None:
        self.placement.leave()
        self._batch = self._recorded_for = None

    def _critic(self, observations: Tensor) -> Tensor:
        return self._policy.evaluate_actions(self.placement.inputs(observations), None).values

    def _sync_optimiser(self) -> None:
        """Rebuild the optimiser if parameters were frozen, unfrozen or replaced by copies."""
        parameters = list(self._policy.parameters())
        if (signature := _signature_of(parameters)) == self._signature:
            return
        moments = self._optimiser.moments()
        pairs = zip(self._parameters, parameters, strict=False)
        self._optimiser = Optimiser(self._policy.weight_groups(), self.device, self._graphs)
        self.restore(
            {new: moments[old] for old, new in pairs if old in moments and old.shape == new.shape}
        )
        self._parameters, self._signature = parameters, signature

    def _load_batch(self, source: Batch, objective: Objective) -> None:
        """Put a batch on the device. Graphs read fixed addresses, so they keep their first."""
        batch: Any = Batch._make(on_device(array, self.device) for array in source)
        if not self._graphs:
            self._batch = batch
            return
        objective = objective._replace(ent_coef=bool(objective.ent_coef))
        constants = self.placement.version, objective, batch.valid.data_ptr(), batch.valid.shape
        if constants == self._recorded_for:
            for static, tensor in zip(self._batch, batch, strict=True):
                if static.data_ptr() != tensor.data_ptr():
                    static.copy_(tensor)
        else:
            self._batch = batch._replace(
                advantages=batch.advantages.clone(), targets=batch.targets.clone()
            )
            self._recorded, self._recorded_for = {}, constants

    def _run_plan(self, plan: MinibatchPlan, groups: tuple[int, ...], objective: Objective) -> None:
        rows = on_device(plan.rows, self.device)
        backward = partial(self._backward, groups, objective, plan.span, plan.stride)
        step = partial(self._optimiser.step, groups, objective.max_grad_norm)
        for start, stop in pairwise(plan.bounds.tolist()):
            # A forward and a backward pass cost about three forward passes.
            with torch_threads(self._threads(3 * (stop - start) * plan.span)):
                self._call((groups, stop - start), backward, rows[start:stop])
                self._process_group.all_reduce(self._optimiser.gradient)
                self._call(groups, step)

    def _call(self, key: Hashable, function: Callable[..., None], *arguments: Tensor) -> None:
        """Call `function`, or replay the graph that was recorded under `key`."""
        if self._graphs:
            function = self._recorded.setdefault(key, GraphedFunction(function, self.device))
        function(*arguments)

    def _backward(
        self, groups: tuple[int, ...], objective: Objective, span: int, stride: int, starts: Tensor
    ) -> None:
        """Sum the gradient over the sequences of `span` rows that begin at `starts`."""
        self._optimiser.zero_grad(groups)
        num_samples = self._optimiser.gradient[-1].zero_()
        for rows, valid in self._chunks(self._batch.valid, starts, span, stride):
            loss = self._loss(rows, valid, groups, objective, span)
            if loss.requires_grad:  # unless all its weights are frozen
                loss.backward()
            num_samples += valid.sum()

    def _chunks(
        self, valid: Tensor, starts: Tensor, span: int, stride: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows of the sequences that begin at `starts`, with their flags, a chunk at a time."""
        if not len(starts):  # a rank may have no rows left
            return
        for rows in starts.split(max(self._chunk_rows // span, 1)):
            if span == 1:
                yield rows, valid[rows]
                continue
            rows = (rows + stride * torch.arange(span, device=self.device)[:, None]).flatten()
            is_in_rollout = rows < len(valid)
            rows = rows.clamp(max=len(valid) - 1)
            yield rows, valid[rows] & is_in_rollout

    def _loss(
        self, rows: Tensor, valid: Tensor, groups: tuple[int, ...], objective: Objective, span: int
    ) -> Tensor:
        """The loss of the networks in `groups`, summed over the valid rows. Adds to the totals."""
        batch, policy, clip_coef = self._batch, self._policy, objective.clip_coef
        inputs = self.placement.inputs(batch.observations, rows)
        actions = batch.actions[rows] if ACTOR in groups else None
        log_probs, entropies, values, features = policy.evaluate_actions(
            inputs, actions, span, CRITIC in groups
        )
        loss: Any = 0.0
        if actions is not None:
            with torch.no_grad():
                advantages = batch.advantages[rows]
                ratio = (log_probs - batch.log_probs[rows]).exp()
                weights = formulas.sample_weight(advantages, ratio, clip_coef)
                policy_loss, is_clipped = formulas.sample_diagnostics(
                    advantages, log_probs, ratio, clip_coef
                )
                # Stacked to save launches. The first three are in the order of the totals.
                table = torch.stack([policy_loss, is_clipped, entropies, weights])
                table = torch.where(valid, table, 0.0)
                diagnostics, weights = table[:-1], table[-1]
                self._totals[:VALUE_LOSS] += diagnostics.sum(1)
            loss = -(weights @ log_probs)
            if objective.ent_coef:
                loss = loss - self._ent_coef * (entropies * valid).sum()
        if values is not None:
            targets = batch.targets[rows]
            errors = torch.where(valid, values - targets, 0.0)
            value_loss = 0.5 * (errors @ errors)
            self._totals[VALUE_LOSS] += value_loss.detach()
            loss = loss + value_loss
        if self._extra_loss and actions is not None:
            parts = policy.trunk.observation(inputs)
            minibatch = Minibatch(
                parts, features, log_probs, entropies, values, actions, advantages, targets, valid
            )
            extra_loss = _sum_extra_loss(self._extra_loss(policy, minibatch), valid)
            if not self._has_checked_extra_loss:
                self._has_checked_extra_loss = True
                _warn_of_outside_weights(extra_loss, policy)
            self._totals[EXTRA_LOSS] += extra_loss.detach()
            loss = loss + extra_loss
        return loss

    def _threads(self, rows: int) -> int:
        return threads_for(rows * self._policy.multiply_adds_per_row, self._cores)


def _signature_of(parameters: list[nn.Parameter]) -> list[tuple[int, bool]]:
    return [(id(parameter), parameter.requires_grad) for parameter in parameters]


def _warn_of_outside_weights(loss: Tensor, policy: Policy) -> None:
    pending, visited = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node and node not in visited:
            visited.add(node)
            pending += (parent for parent, _ in node.next_functions)
    leaves = {node.variable for node in visited if hasattr(node, "variable")}
    if not leaves.issubset(policy.parameters()):
        warnings.warn(
            "extra_loss uses weights that are not the policy's, and vecpg neither trains nor saves "
            "them. Make them part of your encoder, which is policy.trunk.encoder in the loss.",
            stacklevel=1,
        )


def _sum_extra_loss(loss: object, valid: Tensor) -> Tensor:
    """The sum over valid rows of a loss that is a mean, or one number for each row."""
    if not isinstance(loss, Tensor) or loss.shape not in ((), valid.shape):
        raise InputError(
            "extra_loss must return a tensor with one number, or with one for each row of the "
            f"batch; got {tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__}"
        )
    return torch.where(valid, loss, 0.0).sum()
