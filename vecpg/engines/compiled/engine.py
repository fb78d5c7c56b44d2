"""The compiled engine: Numba kernels that work in place on the policy's torch parameters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from vecpg.engines.compiled import training
from vecpg.engines.compiled.actor import CompiledActor
from vecpg.engines.compiled.network import (
    BLOCK,
    Network,
    aligned_zeros,
    build_network,
    flipped_size,
    parameter_views,
    with_own_scratch,
)
from vecpg.engines.interface import TOTALS, AdamState, Batch, MinibatchPlan, Objective
from vecpg.kernels.jit import Doubles, Floats, Floats2D, RowIndices, unchecked, unshared_zeros
from vecpg.kernels.threads import Job, run_together
from vecpg.policy.networks import MLP
from vecpg.policy.policy import Policy
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup
from vecpg.system.splitting import split_evenly, threads_for

_train, _apply = unchecked(training.train), unchecked(training.apply)
_estimate = unchecked(training.estimate)
_ALREADY_HOLDING = nullcontext()


class CompiledEngine:
    """Outside `holding_weights`, its methods leave the weights in its own memory layout."""

    shares_weights = False

    def __init__(
        self, policy: Policy, cores: int, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        actor, critic, observation_codec = policy.actor, policy.critic, policy.observation_codec
        assert isinstance(actor, MLP) and isinstance(critic, MLP)
        normaliser, activation = (
            policy.observation_normaliser.mean_scale_limit.numpy(),
            policy.activation,
        )
        codecs = observation_codec, policy.action_codec
        self.actor = CompiledActor(actor.sizes, activation, *codecs, normaliser, policy.origin)
        estimator = build_network(
            critic.sizes, activation, normaliser, observation_codec.critic.start
        )
        self._actor = _Trainee(actor, self.actor.network, (cores + 1) // 2)
        self._critic = _Trainee(critic, estimator, max(cores // 2, 1))
        self._cores, self._process_group, self.actor.on_refresh = (
            cores,
            process_group,
            self._refresh,
        )
        self._is_holding = False

    def holding_weights(self) -> AbstractContextManager[None]:
        return _ALREADY_HOLDING if self._is_holding else self._hold()

    @contextmanager
    def _hold(self) -> Iterator[None]:
        self._actor.adopt()
        self._critic.adopt()
        self._is_holding = self._actor.is_held = self._critic.is_held = True
        try:
            yield
        finally:
            self._is_holding = self._actor.is_held = self._critic.is_held = False
            self._actor.make_contiguous()
            self._critic.make_contiguous()

    def _refresh(self) -> None:
        self._actor.adopt()
        if not self._is_holding:
            self._actor.make_contiguous()

    def values(self, observations: Floats2D, rows: RowIndices, result: Floats) -> None:
        critic = self._critic
        critic.adopt()
        threads = threads_for(len(rows) * critic.size, self._cores)
        parts = (
            [rows[share] for share in split_evenly(len(rows), threads)] if threads > 1 else [rows]
        )
        run_together(
            [
                partial(_estimate, critic.part(index)[0], observations, part, result)
                for index, part in enumerate(parts)
            ]
        )

    def train(
        self, batch: Batch, objective: Objective, actor: MinibatchPlan, critic: MinibatchPlan
    ) -> Doubles:
        work = [(self._actor, actor), (self._critic, critic)]
        for trainee, _ in work:
            trainee.adopt()
            trainee.part(0)[1].totals.fill(0)
        if self._process_group.size > 1:
            self._train_with_team(batch, objective, work)
        else:
            jobs = [trainee.job(batch, objective, plan) for trainee, plan in work]
            self._run(jobs, len(critic.rows))
        return self._actor.part(0)[1].totals + self._critic.part(0)[1].totals

    def moments(self) -> dict[Any, AdamState]:
        return {
            parameter: AdamState(mean.copy(), square.copy(), steps[0])
            for trainee in (self._actor, self._critic)
            for parameter, mean, square, steps in trainee.moment_views()
        }

    def restore(self, moments: dict[Any, AdamState]) -> None:
        for trainee in (self._actor, self._critic):
            for parameter, *views in trainee.moment_views():
                for view, stored in zip(views, moments.get(parameter, (0, 0, 0)), strict=True):
                    view[...] = stored

    def close(self) -> None:
        self._actor.release()
        self._critic.release()

    def _run(self, jobs: list[Job], rows: int) -> None:
        if threads_for(6 * rows * self._critic.size, self._cores) > 1:
            run_together(jobs)
        else:
            for job in jobs:
                job()

    def _train_with_team(
        self, batch: Batch, objective: Objective, work: list[tuple["_Trainee", MinibatchPlan]]
    ) -> None:
        """One message a step carries both networks' sums, each with its number of samples."""
        for step in range(max(len(plan.bounds) - 1 for _, plan in work)):
            due = [
                (own, _one_step(plan, step)) for own, plan in work if step + 1 < len(plan.bounds)
            ]
            counts = [int(plan.bounds[1] - plan.bounds[0]) for _, plan in due]
            self._run([partial(own.sum, batch, objective, plan) for own, plan in due], counts[-1])
            message = np.concatenate([*(own.gradient for own, _ in due), counts], dtype=np.float32)
            self._process_group.all_reduce(message)
            start = 0
            for (own, plan), count in zip(due, message[-len(due) :].tolist(), strict=True):
                own.gradient[:], start = message[start : start + own.size], start + own.size
                own.step(count, plan, objective)


class _Trainee:
    """One network and its optimiser. Up to `cores` threads share its large minibatches."""

    def __init__(self, module: MLP, network: Network, cores: int) -> None:
        self.size = len(network.weights)
        self._network, self._sizes, self._cores = network, module.sizes, cores
        self._parameters = list(module.parameters())
        moments = aligned_zeros(self.size), aligned_zeros(self.size)
        self._adam = training.Adam(*moments, unshared_zeros(1, np.int64), aligned_zeros(0))
        self.is_held = False  # while the engine knows that no one else touches the parameters
        self._are_trained = [True] * len(self._parameters)
        self._parts: list[tuple[Network, training.Workspace]] = []
        self.gradient = self.part(0)[1].gradient
        self._views = parameter_views(network, module.sizes, network.weights)
        self._gradient_views = parameter_views(network, module.sizes, self.gradient)
        self._addresses = [view.ctypes.data for view in self._views]
        # For the matrices that are stored transposed or padded: a copy in torch's usual layout.
        self._contiguous = {
            index: view.copy()
            for index, view in enumerate(self._views)
            if not view.flags.c_contiguous
        }
        self.adopt()
        self.make_contiguous()

    def moment_views(self) -> Iterator[tuple[Any, ...]]:
        views = (parameter_views(self._network, self._sizes, flat) for flat in self._adam[:2])
        return ((*own, self._adam.steps) for own in zip(self._parameters, *views, strict=True))

    def adopt(self) -> None:
        """Move the parameters into the flat vector, unless they are there: one set of weights."""
        if self.is_held:
            return
        self._follow_freezing()
        addresses = list(map(torch.Tensor.data_ptr, self._parameters))
        if addresses == self._addresses:
            return
        for index, parameter in enumerate(self._parameters):
            if addresses[index] != self._addresses[index]:
                self._views[index][...] = parameter.numpy(force=True)
                # New tensors each time: `share_memory` would move old ones off the flat vector.
                parameter.data = torch.from_numpy(self._views[index])
                parameter.grad = torch.from_numpy(self._gradient_views[index])

    def make_contiguous(self) -> None:
        """Make every parameter contiguous until the next `adopt`, as much of torch expects."""
        for index, copy in self._contiguous.items():
            if (parameter := self._parameters[index]).data_ptr() == self._addresses[index]:
                copy[...] = self._views[index]
                parameter.data = torch.from_numpy(copy)

    def _follow_freezing(self) -> None:
        are_trained = [parameter.requires_grad for parameter in self._parameters]
        if are_trained != self._are_trained:
            self._are_trained, flags = are_trained, aligned_zeros(self.size)
            views = parameter_views(self._network, self._sizes, flags)
            for view, is_trained in zip(views, are_trained, strict=True):
                view[...] = is_trained
            self._adam = self._adam._replace(trained=flags)

    def release(self) -> None:
        """Give the parameters torch's usual layout, in which they round as a loaded policy's do."""
        for parameter in self._parameters:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            parameter.grad = None

    def part(self, index: int) -> tuple[Network, training.Workspace]:
        while len(self._parts) <= index:
            arrays = aligned_zeros(self.size), aligned_zeros(flipped_size(self._network))
            space = training.Workspace(*arrays, unshared_zeros(TOTALS, np.float64))
            self._parts.append((with_own_scratch(self._network), space))
        return self._parts[index]

    def job(self, batch: Batch, objective: Objective, plan: MinibatchPlan) -> Job:
        if self._threads(plan) == 1:
            return partial(_train, *self.part(0), self._adam, batch, objective, plan, 0, 0)
        return partial(self._train_in_parts, batch, objective, plan)

    def sum(self, batch: Batch, objective: Objective, one_step: MinibatchPlan) -> None:
        """Leave the sum of the samples' gradients in `gradient`."""
        count = self._threads(one_step)
        run_together(
            [
                partial(_train, *self.part(i), self._adam, batch, objective, one_step, i, count)
                for i in range(count)
            ]
        )
        for _, space in self._parts[1:count]:
            self.gradient += space.gradient
            self._parts[0][1].totals[:] += space.totals
            space.totals.fill(0)

    def step(self, samples: float, plan: MinibatchPlan, objective: Objective) -> None:
        self.gradient /= max(samples, 1)
        rate, max_norm = plan.learning_rate, objective.max_grad_norm
        _apply(self._network.weights, self.gradient, self._adam, rate, max_norm)

    def _threads(self, plan: MinibatchPlan) -> int:
        # Parts meet at every step, and each adds a pass over the weights.
        minibatch = int(plan.bounds[1] - plan.bounds[0])
        return threads_for((minibatch - BLOCK) * self.size, self._cores)

    def _train_in_parts(self, batch: Batch, objective: Objective, plan: MinibatchPlan) -> None:
        for step, samples in enumerate(np.diff(plan.bounds).tolist()):
            self.sum(batch, objective, _one_step(plan, step))
            self.step(samples, plan, objective)


def _one_step(plan: MinibatchPlan, step: int) -> MinibatchPlan:
    return plan._replace(bounds=plan.bounds[step : step + 2])
