"""The one learner. REINFORCE, A2C and PPO differ only in the numbers that it hands an engine."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vecpg import returns
from vecpg.algorithms.adam_arrays import adam_from_arrays, adam_to_arrays
from vecpg.algorithms.advantages import AdvantageEstimator, Estimates
from vecpg.algorithms.backend import Backend, Variances
from vecpg.algorithms.device_backend import DeviceBackend
from vecpg.algorithms.fading_statistics import FadingStatistics
from vecpg.algorithms.host_backend import HostBackend
from vecpg.algorithms.losses import Losses, mean_losses
from vecpg.algorithms.minibatches import MinibatchPlanner
from vecpg.algorithms.natural_step import Move, NaturalStep
from vecpg.algorithms.schedules import Schedules
from vecpg.algorithms.std_limits import StdLimits
from vecpg.algorithms.timeout_bias import TimeoutBias
from vecpg.arrays import Array, ArrayT
from vecpg.config.defaults import resolve
from vecpg.config.options import LEARNER_OPTIONS, OPTIONS, Config
from vecpg.engines.interface import (
    KL,
    KL_SAMPLES,
    Actor,
    ActorPasses,
    ActorStep,
    Batch,
    Engine,
    MinibatchPlan,
)
from vecpg.engines.torch.engine import ExtraLoss, TorchEngine
from vecpg.errors import InputError
from vecpg.policy.policy import Policy
from vecpg.policy.traits import traits_of
from vecpg.rollout.buffer import RolloutBuffer, flat
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup
from vecpg.system.files import Archive, are_counts, are_finite_numbers, require_valid
from vecpg.system.gpus import checked_device

_ROWS_TO_REPORT = 256  # that measure an update's KL, where it does not set the step
_MAX_ROWS_TO_STEER_BY = 4096
# A natural step of a greater KL is long. It needs a Fisher matrix from many and fresh samples.
_LONG_STEP_KL = 0.012


class _Update(NamedTuple):
    """What the gradient steps of one update work with."""

    backend: Backend[Any]
    buffer: RolloutBuffer
    batch: Batch
    variances: Variances
    progress: float
    limit_std: Callable[[], None]


class Learner:
    """Updates a policy from rollouts.

    Args:
        policy: The policy to train, in place.
        extra_loss: A function of the policy and a minibatch, whose result is added to the loss.
        process_group: The ranks that train this policy together; by default only this process.
        **options: Those options of `vecpg.train` that concern learning, such as `algo`, `gamma`,
            `learning_rate`, `engine` and `device`. `num_envs` and `num_steps` only set the default
            number of minibatches.

    Attributes:
        config: The options, with their defaults filled in.
        gradient_steps: How many the actor has taken.
        step_size: The actor's in the latest update: Adam's rate, or the natural step's target KL.
        seconds: The time spent so far on "returns" and on the rest of the "update".
        timeouts: How far the inexact treatments of timeouts would have moved the targets.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        extra_loss: ExtraLoss | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
        **options: object,
    ) -> None:
        if ignored := options.keys() & (OPTIONS.keys() - LEARNER_OPTIONS):
            raise InputError(
                f"a Learner would ignore {min(ignored)}; it belongs to the Policy or the run"
            )
        config = resolve(options, traits_of(policy, extra_loss))
        self._set_up(policy, config, extra_loss, process_group)

    @classmethod
    def from_config(
        cls,
        policy: Policy,
        config: Config,
        extra_loss: ExtraLoss | None,
        process_group: ProcessGroup,
    ) -> Learner:
        """A learner whose options are already resolved into `config`, as a trainer's are."""
        learner = cls.__new__(cls)
        learner._set_up(policy, config, extra_loss, process_group)
        return learner

    def _set_up(
        self,
        policy: Policy,
        config: Config,
        extra_loss: ExtraLoss | None,
        process_group: ProcessGroup,
    ) -> None:
        if (config.truncation == "finite-horizon") != (policy.time_limit is not None):
            raise InputError(
                "a policy has a time_limit if, and only if, truncation is finite-horizon"
            )
        self.policy, self.config = policy, config
        self.gradient_steps = 0
        self.step_size = 0.0
        self.seconds = {"returns": 0.0, "update": 0.0}
        self.timeouts = TimeoutBias()
        self._process_group = process_group
        self._has_extra_loss = bool(extra_loss)
        self._engine = self._new_engine(extra_loss)
        self._estimator = AdvantageEstimator(policy, config)
        self._planner = MinibatchPlanner(config.seed, process_group)
        self._backends: dict[bool, Backend[Any]] = {}  # by whether it works on tensors
        self._natural_step = None
        if config.optimizer == "natural":
            self._natural_step = NaturalStep(policy, policy.device, config.cores, process_group)
        self._schedules = Schedules(config)
        self._std_limits = StdLimits(policy, process_group)
        self._normalises = config.norm_obs and bool(policy.observation_codec.normalised.any())
        self._fading = None
        is_plain_mlp = not traits_of(policy, None).beyond_mlps(config.memory)
        if config.target_kl and is_plain_mlp:
            self._fading = FadingStatistics(policy)
        returns.compiled_scan(np.float32)  # compiled now, not inside the first update

    @property
    def actor(self) -> Actor:
        """What a `Collector` samples with. It follows the policy's weights."""
        return self._engine.actor

    def update(self, buffer: RolloutBuffer, progress: float = 0.0) -> Losses | None:
        """Learn from one rollout.

        Args:
            buffer: A full buffer, collected with the policy's current weights.
            progress: The fraction of training that is done, which anneals the steps.

        Returns:
            The mean losses, or None if there was nothing to learn from.
        """
        with self._engine.holding_weights():
            started = time.perf_counter()
            backend = self._backend_for(buffer)
            buffer = backend.begin_update(buffer)
            if not backend.num_valid:
                return None
            observations = flat(buffer.observations)

            # New networks ignore their input, so the first rollout is on-policy under any scaling.
            is_first_scaling = self._normalises and self._start_statistics(backend, observations)
            if is_first_scaling and {"actor", "critic"}.intersection(self.policy.user_modules):
                backend.store_statistics()
                self._recentre_observations()
                return None  # a user's networks do not ignore their input

            # Advantages and value targets, by GAE.
            estimates, shifts = self._estimator.estimate(backend, buffer)
            advantages, targets = estimates.advantages.reshape(-1), estimates.targets.reshape(-1)
            variances = self._estimator.standardise(backend, advantages, targets)
            estimated = time.perf_counter()

            # Gradient steps on the policy loss, the entropy bonus and the value loss.
            actions, log_probs = flat(buffer.actions), buffer.log_probs.reshape(-1)
            valid = buffer.valid.reshape(-1)
            batch = Batch(observations, actions, log_probs, advantages, targets, valid)
            std_limits = self._std_limits.for_update(self._schedules.min_std(progress), batch)
            update = _Update(backend, buffer, batch, variances, progress, std_limits.apply)
            if self._natural_step:
                totals = self._train_naturally(self._natural_step, update)
            else:
                totals = self._train_with_adam(update)
            std_limits.widen()

            # Observation statistics change last: the update had to see the inputs that acting saw.
            old_transform = None
            if self._normalises and not is_first_scaling:
                old_transform = self._fading.transform() if self._fading else None
                backend.observation_moments.merge(observations, backend.valid)
            totals, shifts, variances = backend.finish_update(totals, shifts, variances)
            if self._fading and old_transform is not None:
                self._fading.follow(old_transform, float(variances.num_samples))
            self._recentre_observations()

            losses = mean_losses(totals, variances, self.config, self._has_extra_loss)
            self._schedules.follow_kl(losses.approx_kl, progress)
            self.timeouts.add(shifts, variances.advantages * variances.num_samples)
            self.seconds["returns"] += estimated - started
            self.seconds["update"] += time.perf_counter() - estimated
            return losses

    def estimate(self, buffer: RolloutBuffer) -> Estimates[Any]:
        """Compute a rollout's advantages and value targets, without learning from them.

        Args:
            buffer: A full buffer.

        Returns:
            `advantages` and `targets`, each [T, N] and in the env's reward units. They are tensors
            if the learner or the buffer is on a device.
        """
        backend = self._backend_for(buffer)
        with self.holding_weights():
            estimates, _ = self._estimator.estimate(backend, backend.begin_update(buffer))
        return estimates

    def holding_weights(self) -> AbstractContextManager[None]:
        """A block that speeds up many updates, provided that nothing else touches the weights."""
        return self._engine.holding_weights()

    def state(self) -> Archive:
        """All that a checkpoint needs besides the policy, in the same form under both engines."""
        description = {
            "gradient_steps": self.gradient_steps,
            "seconds": self.seconds,
            "timeouts": self.timeouts.state(),
            "shuffles": self._planner.state(),
            "extra_loss": self._has_extra_loss,
            "rate_factor": self._schedules.rate_factor,
        }
        arrays = adam_to_arrays(self.policy, self._engine.moments())
        for part in self._parts_with_state():
            arrays |= part.state()
        return Archive(description, arrays)

    def restore(self, state: Archive) -> None:
        """Go on from a checkpoint.

        Args:
            state: What `state()` returned. The policy's weights are not part of it.
        """
        description, arrays = state
        if description["extra_loss"] and not self._has_extra_loss:
            raise InputError(
                "this run had an extra loss, and files hold no code: pass extra_loss= again"
            )
        self._engine.restore(adam_from_arrays(self.policy, arrays))
        for part in self._parts_with_state():
            part.restore(arrays)
        self._schedules.restore(description["rate_factor"])
        self.gradient_steps = description["gradient_steps"]
        require_valid(are_counts(self.gradient_steps), "the number of gradient steps")
        self.seconds = {phase: description["seconds"][phase] for phase in self.seconds}
        require_valid(are_finite_numbers(*self.seconds.values(), minimum=0), "the time taken")
        self.timeouts.restore(description["timeouts"])
        self._planner.restore(description["shuffles"])

    def close(self) -> None:
        """Leave the policy on the CPU, in torch's usual layout. Updating can go on."""
        self._engine.close()

    def _parts_with_state(self) -> list[NaturalStep | FadingStatistics]:
        return [part for part in (self._natural_step, self._fading) if part]

    def _new_engine(self, extra_loss: ExtraLoss | None) -> Engine:
        config = self.config
        if config.engine == "compiled":
            from vecpg.engines.compiled.engine import CompiledEngine  # which compiles its kernels

            return CompiledEngine(self.policy, config.cores, self._process_group)
        return TorchEngine(
            self.policy,
            config.cores,
            checked_device(config.device),
            graphs=config.cuda_graphs,
            extra_loss=extra_loss,
            process_group=self._process_group,
        )

    def _backend_for(self, buffer: RolloutBuffer) -> Backend[Any]:
        """Check that a buffer fits the policy, and choose the backend for it."""
        buffer.require_fit(self.actor)
        buffer.move_origin(self.actor.origin)
        on_tensors = self.config.device != "cpu" or not isinstance(buffer.valid, np.ndarray)
        if on_tensors not in self._backends:
            policy, engine, process_group = self.policy, self._engine, self._process_group
            if not on_tensors:
                self._backends[on_tensors] = HostBackend(policy, engine, process_group)
            elif isinstance(engine, TorchEngine):
                self._backends[on_tensors] = DeviceBackend(policy, engine, process_group)
            else:
                raise InputError("a buffer of tensors needs a Learner with engine='torch'")
        return self._backends[on_tensors]

    def _start_statistics(self, backend: Backend[ArrayT], observations: ArrayT) -> bool:
        """Give a new policy its first observation statistics. Returns whether it did."""
        policy = self.policy
        if not policy.observation_normaliser.is_empty:
            return False
        networks = {"actor": policy.actor, "critic": policy.critic}
        if not all(networks[role].is_new for role in networks.keys() - policy.user_modules):
            self._normalises = False  # it has learned on raw observations, and keeps to them
            return False
        backend.observation_moments.merge(observations, backend.valid)
        return True

    def _recentre_observations(self) -> None:
        codec = self.policy.observation_codec
        if self._normalises and codec.has_high_precision:
            self.policy.observation_normaliser.recentre(codec.high_precision)

    def _train_naturally(self, step: NaturalStep, update: _Update) -> Any:
        """One natural step of the actor, and epochs of Adam for the critic. Returns the totals."""
        config, schedules = self.config, self._schedules
        backend, buffer, batch, variances, progress, limit_std = update
        rows: Any = backend.sequence_starts(buffer, 1)
        self.step_size = schedules.target_kl(progress)
        is_long = config.target_kl > _LONG_STEP_KL
        num_rows = _MAX_ROWS_TO_STEER_BY if is_long else _rows_to_steer_by(len(rows))
        sample_rows = self._planner.sample(rows, num_rows)
        variance = variances.advantages if config.anneal_lr else None
        move = Move(
            self.gradient_steps, is_long, rows, sample_rows, self.step_size, variance, limit_std
        )
        actor: ActorStep = partial(step.take, batch, move)
        critic_steps = config.critic_epochs, config.critic_minibatches
        totals: Any = 0
        for critic in self._planner.plans(rows, *critic_steps, schedules.critic_rate(progress)):
            totals = totals + self._engine.train(
                batch, schedules.objective(progress), actor, critic
            )
            actor = _no_step
        self.gradient_steps += 1
        totals[KL], totals[KL_SAMPLES] = step.kl, 1  # each rank has the mean over all of them
        return totals

    def _train_with_adam(self, update: _Update) -> Any:
        """Adam's steps for both networks. Returns the totals."""
        backend, buffer, batch, _, progress, limit_std = update
        config, has_memory = self.config, self.policy.observation_codec.state_size
        span = min(config.memory_steps, buffer.num_steps) if has_memory else 1
        starts = backend.sequence_starts(buffer, span)

        def in_sequences(plan: MinibatchPlan) -> MinibatchPlan:
            return plan._replace(span=span, stride=buffer.num_envs) if span > 1 else plan

        objective = self._schedules.objective(progress)
        self.step_size = self._schedules.actor_rate(progress)
        totals: Any = 0
        for actor, critic in self._adam_plans(starts, self._schedules.critic_rate(progress)):
            steps = in_sequences(actor) if actor else _no_step
            totals = totals + self._engine.train(batch, objective, steps, in_sequences(critic))
            self.gradient_steps += len(actor.bounds) - 1 if actor else 0
        limit_std()

        num_rows = _rows_to_steer_by(len(starts) * span) if config.target_kl else _ROWS_TO_REPORT
        (sample,) = self._planner.plans(self._planner.sample(starts, -(-num_rows // span)), 1, 1, 0)
        totals[KL], totals[KL_SAMPLES] = self._engine.estimate_kl(batch, in_sequences(sample))
        return totals

    def _adam_plans(
        self, starts: Array, critic_rate: float
    ) -> Iterator[tuple[MinibatchPlan | None, MinibatchPlan]]:
        """The actor's and the critic's steps: the same minibatches, or one step for the actor."""
        config, plans = self.config, self._planner.plans
        shares_steps = self._has_extra_loss or self._engine.shares_weights
        if config.algorithm.actor_takes_minibatches or shares_steps:
            for critic in plans(starts, config.update_epochs, config.num_minibatches, critic_rate):
                yield critic._replace(learning_rate=self.step_size), critic
        else:
            critic_plans = plans(
                starts, config.critic_epochs, config.critic_minibatches, critic_rate
            )
            yield next(plans(starts, 1, 1, self.step_size)), next(critic_plans)
            yield from ((None, critic) for critic in critic_plans)


def _rows_to_steer_by(rollout_rows: int) -> int:
    """How many rows measure the KL and the Fisher matrix. All of them would cost too much."""
    return min(max(rollout_rows // 4, 512), _MAX_ROWS_TO_STEER_BY)


def _no_step(_: ActorPasses) -> None:
    """For the critic's further plans, if one cannot hold all its epochs."""
