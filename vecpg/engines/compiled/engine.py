"""The compiled engine: Numba kernels that work in place on the policy's torch parameters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import pairwise

import numpy as np
from torch import Tensor

from vecpg.engines.compiled import training
from vecpg.engines.compiled.actor import CompiledActor
from vecpg.engines.compiled.layers import BLOCK
from vecpg.engines.compiled.network import (
    Network,
    aligned_zeros,
    build_network,
    mlp_layers,
    parameter_views,
    with_new_scratch,
)
from vecpg.engines.compiled.parameters import FlatParameters
from vecpg.engines.compiled.training import Adam, Workspace
from vecpg.engines.interface import TOTALS, AdamState, Batch, MinibatchPlan, Objective
from vecpg.kernels.jit import Doubles, Floats, Floats2D, RowIndices, unchecked, unshared_zeros
from vecpg.kernels.threads import Job, run_together
from vecpg.policy.networks import MLP
from vecpg.policy.policy import Policy
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup
from vecpg.system.splitting import split_evenly, threads_for

_compute_values = unchecked(training.compute_values)
_compute_gradient = unchecked(training.compute_gradient)
_adam_step = unchecked(training.adam_step)
_run_plan = unchecked(training.run_plan)
_ALREADY_HOLDING = nullcontext()


class CompiledEngine:
    """The `Engine` for MLPs on the CPU.

    Outside `holding_weights`, `values` and `train` leave the parameters in the kernels' layout.
    """

    shares_weights = False

    def __init__(
        self, policy: Policy, cores: int, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        actor, critic, codec = policy.actor, policy.critic, policy.observation_codec
        assert isinstance(actor, MLP) and isinstance(critic, MLP)
        normaliser = policy.observation_normaliser.mean_scale_limit.numpy()
        actor_layers = mlp_layers(actor.sizes, policy.activation)
        critic_layers = mlp_layers(critic.sizes, policy.activation)
        self.actor = CompiledActor(
            actor_layers, codec, policy.action_codec, normaliser, policy.origin
        )
        self.actor.refresh = self._refresh_actor
        critic_network = build_network(critic_layers, normaliser, codec.critic.start)
        self._actor = _NetworkOptimiser(actor, self.actor.network, (cores + 1) // 2)
        self._critic = _NetworkOptimiser(critic, critic_network, max(cores // 2, 1))
        self._cores = cores
        self._process_group = process_group
        self._is_holding = False

    def holding_weights(self) -> AbstractContextManager[None]:
        return _ALREADY_HOLDING if self._is_holding else self._hold()

    @contextmanager
    def _hold(self) -> Iterator[None]:
        self._actor.parameters.attach()
        self._critic.parameters.attach()
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = False
            self._actor.parameters.make_contiguous()
            self._critic.parameters.make_contiguous()

    def _refresh_actor(self) -> None:
        if not self._is_holding:
            self._actor.parameters.attach()
            self._actor.parameters.make_contiguous()

    def values(self, observations: Floats2D, rows: RowIndices, result: Floats) -> None:
        critic = self._critic
        if not self._is_holding:
            critic.parameters.attach()
        threads = threads_for(len(rows) * critic.size, self._cores)
        if threads == 1:
            _compute_values(critic.main.network, observations, rows, result)
            return
        jobs = [
            partial(_compute_values, workspace.network, observations, chunk, result)
            for workspace, chunk in critic.split(rows, threads)
        ]
        run_together(jobs)

    def train(
        self, batch: Batch, objective: Objective, actor: MinibatchPlan, critic: MinibatchPlan
    ) -> Doubles:
        plans = {self._actor: actor, self._critic: critic}
        for optimiser in plans:
            if not self._is_holding:
                optimiser.parameters.attach()
            optimiser.main.totals.fill(0)
        if self._process_group.size > 1:
            self._train_across_ranks(batch, objective, plans)
        else:
            jobs = [optimiser.job(batch, objective, plan) for optimiser, plan in plans.items()]
            self._run(jobs, len(critic.rows))
        return self._actor.main.totals + self._critic.main.totals

    def moments(self) -> dict[Tensor, AdamState]:
        return {
            parameter: AdamState(exp_avg.copy(), exp_avg_sq.copy(), optimiser.adam.steps[0])
            for optimiser in (self._actor, self._critic)
            for parameter, exp_avg, exp_avg_sq in optimiser.moment_views()
        }

    def restore(self, moments: dict[Tensor, AdamState]) -> None:
        for optimiser in (self._actor, self._critic):
            for parameter, exp_avg, exp_avg_sq in optimiser.moment_views():
                state = moments.get(parameter, (0, 0, 0))
                exp_avg[...], exp_avg_sq[...], optimiser.adam.steps[...] = state

    def close(self) -> None:
        self._actor.parameters.release()
        self._critic.parameters.release()

    def _run(self, jobs: list[Job], rows: int) -> None:
        """Run the networks' jobs side by side if that pays, and otherwise in turn."""
        # Two networks, each with one product forward and two backward.
        if threads_for(6 * rows * self._critic.size, self._cores) > 1:
            run_together(jobs)
        else:
            for job in jobs:
                job()

    def _train_across_ranks(
        self, batch: Batch, objective: Objective, plans: dict[_NetworkOptimiser, MinibatchPlan]
    ) -> None:
        """Run the plans in step with the other ranks.

        One all-reduce per step carries both networks' gradient sums and their numbers of samples.
        """
        for step in range(max(len(plan.bounds) - 1 for plan in plans.values())):
            minibatches = {
                optimiser: plan.rows[plan.bounds[step] : plan.bounds[step + 1]]
                for optimiser, plan in plans.items()
                if step + 1 < len(plan.bounds)
            }
            jobs: list[Job] = [
                partial(optimiser.sum_gradients, batch, objective, rows)
                for optimiser, rows in minibatches.items()
            ]
            counts = [len(rows) for rows in minibatches.values()]
            self._run(jobs, counts[-1])
            gradients = [optimiser.main.gradient for optimiser in minibatches]
            message = np.concatenate([*gradients, counts], dtype=np.float32)
            self._process_group.all_reduce(message)
            start = 0
            for optimiser, count in zip(minibatches, message[-len(counts) :].tolist(), strict=True):
                optimiser.main.gradient[:] = message[start : start + optimiser.size]
                optimiser.step(count, plans[optimiser].learning_rate, objective.max_grad_norm)
                start += optimiser.size


class _NetworkOptimiser:
    """Trains one network with Adam. Up to `cores` threads share each large minibatch."""

    def __init__(self, module: MLP, network: Network, cores: int) -> None:
        self.size = size = len(network.weights)
        self._network = network
        self._cores = cores
        self.main = self._new_workspace()  # the other threads' results are added to this one's
        self._workspaces = [self.main]
        self.parameters = FlatParameters(module, network, self.main.gradient)
        self.adam = Adam(aligned_zeros(size), aligned_zeros(size), unshared_zeros(1, np.int64))

    def moment_views(self) -> Iterator[tuple[Tensor, Floats, Floats]]:
        """Each parameter, with views of its two moments."""
        exp_avgs = parameter_views(self._network, self.adam.exp_avg)
        exp_avg_sqs = parameter_views(self._network, self.adam.exp_avg_sq)
        return zip(self.parameters.tensors, exp_avgs, exp_avg_sqs, strict=True)

    def split(self, rows: RowIndices, threads: int) -> list[tuple[Workspace, RowIndices]]:
        """A workspace and an even chunk of the rows for each thread."""
        while len(self._workspaces) < threads:
            self._workspaces.append(self._new_workspace())
        chunks = split_evenly(len(rows), threads)
        return [(self._workspaces[thread], rows[chunk]) for thread, chunk in enumerate(chunks)]

    def job(self, batch: Batch, objective: Objective, plan: MinibatchPlan) -> Job:
        """A job that runs the whole plan."""
        if self._threads_for(int(plan.bounds[1] - plan.bounds[0])) > 1:
            return partial(self._run_plan_on_threads, batch, objective, plan)
        trainable = self.parameters.trainable
        return partial(_run_plan, self.main, self.adam, trainable, batch, objective, plan)

    def sum_gradients(self, batch: Batch, objective: Objective, rows: RowIndices) -> None:
        """Leave the sum of the rows' gradients in `main.gradient`."""
        threads = self._threads_for(len(rows))
        if threads == 1:
            _compute_gradient(self.main, batch, objective, rows, 1.0)
            return
        jobs = [
            partial(_compute_gradient, workspace, batch, objective, chunk, 1.0)
            for workspace, chunk in self.split(rows, threads)
        ]
        run_together(jobs)
        gradient, totals = self.main.gradient, self.main.totals
        for workspace in self._workspaces[1:threads]:
            gradient += workspace.gradient
            totals += workspace.totals
            workspace.totals.fill(0)

    def step(self, samples: float, learning_rate: float, max_norm: float) -> None:
        """Take one Adam step, given the sum of that many samples' gradients in `main.gradient`."""
        gradient, trainable = self.main.gradient, self.parameters.trainable
        gradient /= max(samples, 1)
        _adam_step(self._network.weights, gradient, self.adam, trainable, learning_rate, max_norm)

    def _run_plan_on_threads(self, batch: Batch, objective: Objective, plan: MinibatchPlan) -> None:
        for start, stop in pairwise(plan.bounds.tolist()):
            self.sum_gradients(batch, objective, plan.rows[start:stop])
            self.step(stop - start, plan.learning_rate, objective.max_grad_norm)

    def _threads_for(self, minibatch_size: int) -> int:
        # Each thread adds a pass over the weights to each step, so one block is never split.
        return threads_for((minibatch_size - BLOCK) * self.size, self._cores)

    def _new_workspace(self) -> Workspace:
        return Workspace(
            with_new_scratch(self._network),
            transposes=aligned_zeros(self._network.layers.transposed_size.sum()),
            gradient=aligned_zeros(self.size),
            totals=unshared_zeros(TOTALS, np.float64),
        )
