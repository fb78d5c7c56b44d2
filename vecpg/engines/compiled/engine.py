"""The compiled engine: Numba kernels that work in place on the policy's torch parameters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
from torch import Tensor

from vecpg.engines.compiled.actor import CompiledActor
from vecpg.engines.compiled.actor_passes import CompiledActorPasses
from vecpg.engines.compiled.network import build_network, mlp_layers
from vecpg.engines.compiled.optimiser import NetworkOptimiser, compute_gradient
from vecpg.engines.interface import (
    KL,
    LOG_PROB_OBJECTIVE,
    ActorStep,
    AdamState,
    Batch,
    MinibatchPlan,
    Objective,
)
from vecpg.kernels.jit import Doubles, Floats, Floats2D, RowIndices
from vecpg.kernels.threads import Job, run_together
from vecpg.policy.networks import MLP
from vecpg.policy.policy import Policy
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup
from vecpg.system.splitting import threads_for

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
        self._actor = NetworkOptimiser(actor, self.actor.network, (cores + 1) // 2)
        self._critic = NetworkOptimiser(critic, critic_network, max(cores // 2, 1))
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
        (result[rows],) = critic.outputs(observations, rows, self._cores)

    def train(
        self,
        batch: Batch,
        objective: Objective,
        actor: MinibatchPlan | ActorStep,
        critic: MinibatchPlan,
    ) -> Doubles:
        for optimiser in self._actor, self._critic:
            if not self._is_holding:
                optimiser.parameters.attach()
            optimiser.main.totals.fill(0)
        jobs: list[Job] = []
        if isinstance(actor, MinibatchPlan):
            plans = {self._actor: actor, self._critic: critic}
        else:
            plans = {self._critic: critic}
            jobs.append(partial(actor, CompiledActorPasses(self._actor, batch, objective)))
        if self._process_group.size > 1:
            for job in jobs:  # first, as all ranks must send their messages in one order
                job()
            self._train_across_ranks(batch, objective, plans)
        else:
            jobs += [optimiser.job(batch, objective, plan) for optimiser, plan in plans.items()]
            self._run(jobs, len(critic.rows))
        totals = self._actor.main.totals + self._critic.main.totals
        totals[KL] = 0  # summed over the steps, it is not that of the update
        return totals

    def estimate_kl(self, batch: Batch, samples: MinibatchPlan) -> Doubles:
        workspace = self._actor.main
        workspace.totals.fill(0)
        compute_gradient(workspace, batch, LOG_PROB_OBJECTIVE, samples.rows, 0.0)
        return np.array([workspace.totals[KL], len(samples.rows)])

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
        self, batch: Batch, objective: Objective, plans: dict[NetworkOptimiser, MinibatchPlan]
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
