"""The one learner. REINFORCE, A2C and PPO differ only in the numbers that it hands an engine."""

import math
import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from vecpg import formulas, returns
from vecpg.algorithms.host_backend import HostBackend
from vecpg.algorithms.minibatches import MinibatchPlanner
from vecpg.algorithms.timeout_bias import TimeoutBias
from vecpg.config.defaults import resolve
from vecpg.config.options import LEARNER_OPTIONS, OPTIONS, Config
from vecpg.engines.interface import Actor, AdamState, Batch, Engine, Objective
from vecpg.errors import InputError, diverged
from vecpg.policy.policy import Policy
from vecpg.policy.traits import traits_of
from vecpg.rollout.buffer import RolloutBuffer, flat
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup
from vecpg.system.files import Archive, are_counts, are_numbers, require
from vecpg.system.gpus import checked_device

if TYPE_CHECKING:
    from vecpg.engines.torch.engine import ExtraLoss

# The entropy bonus would raise a standard deviation for ever. At twice the width of the bounds,
# which are -1 and 1, nearly every draw is clipped to one of them, and more explores no further.
_MAX_STD, _MAX_UNBOUNDED_STD = 4.0, 100.0


class Losses(NamedTuple):
    """Means over one update's samples. `value_loss` is in the critic's standardised units."""

    policy_loss: float
    approx_kl: float
    clipfrac: float
    entropy: float
    value_loss: float
    extra_loss: float | None
    explained_variance: float


class Estimates(NamedTuple):
    """[T, N] arrays in the env's reward units. Only valid rows mean anything."""

    advantages: Any
    targets: Any


class Learner:
    """Updates `policy` in place. It takes those options of `vecpg.train` that concern learning."""

    def __init__(
        self,
        policy: Policy,
        *,
        extra_loss: "ExtraLoss | None" = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
        **options: Any,
    ) -> None:
        for name in options.keys() & OPTIONS.keys() - LEARNER_OPTIONS:
            raise InputError(f"a Learner would ignore {name}; it belongs to the Policy or the run")
        config = resolve(options, traits_of(policy, extra_loss))
        self._set_up(policy, config, extra_loss, process_group)

    @classmethod
    def from_config(
        cls,
        policy: Policy,
        config: Config,
        extra_loss: "ExtraLoss | None",
        process_group: ProcessGroup,
    ) -> "Learner":
        """For a trainer, whose options are resolved already."""
        learner = cls.__new__(cls)
        learner._set_up(policy, config, extra_loss, process_group)
        return learner

    def _set_up(
        self,
        policy: Policy,
        config: Config,
        extra_loss: "ExtraLoss | None",
        process_group: ProcessGroup,
    ) -> None:
        self.policy, self.config = policy, config
        self._process_group, self._extra_loss = process_group, extra_loss
        if (config.truncation == "finite-horizon") != (policy.time_limit is not None):
            raise InputError(
                "a policy has a time_limit if, and only if, truncation is finite-horizon"
            )
        self.gradient_steps = 0
        self.seconds = {"returns": 0.0, "update": 0.0}
        self.timeouts = TimeoutBias()
        self._engine = self._new_engine()
        self._planner = MinibatchPlanner(config.seed, process_group)
        self._works: dict[bool, HostBackend] = {}
        clip_coef = config.clip_coef if config.algorithm.clips_ratio else math.inf
        self._objective = Objective(clip_coef, config.ent_coef, config.max_grad_norm)
        self._normalises = config.norm_obs and bool(policy.observation_codec.normalised.any())
        self._value_head = list(policy.critic.head.parameters())
        self._log_std, self._max_log_std = policy.actor.log_std, _max_log_std(policy)
        returns.loop_for(np.float32)  # compiled now, not inside the first update

    @property
    def actor(self) -> Actor:
        """What a `Collector` samples with. It follows the policy's weights."""
        return self._engine.actor

    def estimate(self, buffer: RolloutBuffer) -> Estimates:
        """The advantages and the critic's targets for a rollout, before any standardising."""
        work = self._work_for(buffer)
        with self.holding_weights():
            return self._estimate(work, work.open(buffer))[0]

    def update(self, buffer: RolloutBuffer, progress: float = 0.0) -> Losses | None:
        """Learn from a full buffer; None if there was nothing to learn from.

        `progress` runs from 0 to 1 over training, and anneals the learning rates.
        """
        with self._engine.holding_weights():
            losses = self._update(buffer, progress)
        if self._normalises and (codec := self.policy.observation_codec).has_high_precision:
            self.policy.observation_normaliser.recentre(codec.high_precision)
        return losses

    def holding_weights(self) -> AbstractContextManager[None]:
        """Around many updates, this spares the engine handing the weights back after each."""
        return self._engine.holding_weights()

    def _update(self, buffer: RolloutBuffer, progress: float) -> Losses | None:
        started, work = time.perf_counter(), self._work_for(buffer)
        buffer = work.open(buffer)
        if not work.count:
            return None
        observations = flat(buffer.observations)
        if warming := self._needs_warming():
            work.observations.merge(observations, work.valid)
            if {"actor", "critic"} & {*self.policy.user_modules}:
                work.read([], [0.0])
                return None  # they do not ignore their input, which has just changed
        estimates, shifts = self._estimate(work, buffer)
        advantages, targets = (own.reshape(-1) for own in estimates)
        spreads = self._standardise(work, advantages, targets)
        estimated = time.perf_counter()

        own = buffer.log_probs.reshape(-1), advantages, targets, buffer.valid.reshape(-1)
        batch = Batch(observations, flat(buffer.actions), *own)
        totals = self._train(work, buffer, batch, self.lr_fraction(progress))
        if self._normalises and not warming:
            work.observations.merge(observations, work.valid)
        losses = self._losses(work.read([*totals, *shifts], spreads))
        self.seconds["returns"] += estimated - started
        self.seconds["update"] += time.perf_counter() - estimated
        return losses

    def lr_fraction(self, progress: float) -> float:
        return max(1 - progress, 0.0) if self.config.anneal_lr else 1.0

    def state(self) -> Archive:
        """All that the learner adds to the policy, in the same form under both engines."""
        moments, arrays = self._engine.moments(), {}
        for name, parameter in self.policy.named_parameters():
            for field, array in zip(AdamState._fields, moments.get(parameter, ()), strict=False):
                arrays[f"adam/{field}/{name}"] = np.asarray(array)
        description = {"gradient_steps": self.gradient_steps, "seconds": self.seconds}
        description |= {"timeouts": self.timeouts.state(), "shuffles": self._planner.state()}
        return Archive(description | {"extra_loss": bool(self._extra_loss)}, arrays)

    def restore(self, state: Archive) -> None:
        description, arrays = state
        if description["extra_loss"] and not self._extra_loss:
            raise InputError(
                "this run had an extra loss, and files hold no code: pass extra_loss= again"
            )
        parameters, moments = dict(self.policy.named_parameters()), {}
        for name in {key.split("/", 2)[2] for key in arrays if key.startswith("adam/")}:
            stored = AdamState(*(arrays[f"adam/{field}/{name}"] for field in AdamState._fields))
            _require_sound(stored, parameters[name], name)
            moments[parameters[name]] = stored
        self._engine.restore(moments)
        self.gradient_steps, seconds = description["gradient_steps"], description["seconds"]
        self.seconds = {phase: seconds[phase] for phase in self.seconds}
        require(are_counts(self.gradient_steps), "the number of gradient steps")
        require(are_numbers(*self.seconds.values(), least=0), "the time taken")
        self.timeouts.restore(description["timeouts"])
        self._planner.restore(description["shuffles"])

    def close(self) -> None:
        """Leave the policy on the CPU, in torch's usual layout. Updating can go on."""
        self._engine.close()

    def _new_engine(self) -> Engine:
        config = self.config
        if config.engine == "compiled":
            from vecpg.engines.compiled.engine import CompiledEngine

            return CompiledEngine(self.policy, config.cores, self._process_group)
        from vecpg.engines.torch.engine import TorchEngine

        own = {
            "graphs": config.cuda_graphs,
            "extra_loss": self._extra_loss,
            "process_group": self._process_group,
        }
        return TorchEngine(self.policy, config.cores, checked_device(config.device), **own)  # type: ignore[arg-type]

    def _work_for(self, buffer: RolloutBuffer) -> HostBackend:
        buffer.require_fit(self.actor)
        buffer.move_origin(self.actor.origin)
        on_device = self.config.device != "cpu" or not isinstance(buffer.valid, np.ndarray)
        if on_device not in self._works:
            kind: Any = HostBackend
            if on_device:
                if self.config.engine != "torch":
                    raise InputError("a buffer of tensors needs a Learner with engine='torch'")
                from vecpg.algorithms.device_backend import DeviceBackend as kind
            own = self._engine, self._planner, self._process_group
            self._works[on_device] = kind(self.policy, self.config, *own)
        return self._works[on_device]

    def _needs_warming(self) -> bool:
        """A new policy ignores its input, so its first rollout is on-policy under any scaling."""
        policy = self.policy
        if not (self._normalises and policy.observation_normaliser.is_empty):
            return False
        networks = {"actor": policy.actor, "critic": policy.critic}
        # One that has learned on raw observations keeps to them.
        self._normalises = all(
            networks[role].is_new for role in networks.keys() - policy.user_modules
        )
        return self._normalises

    def _estimate(self, work: HostBackend, buffer: RolloutBuffer) -> tuple[Estimates, list[Any]]:
        """Also the sums of squares for the timeout gauge, and whether it is blind."""
        config, timed_out = self.config, buffer.truncated > buffer.terminated
        values = _in_reward_units(work.outputs(buffer), work).reshape(-1, buffer.num_envs)
        finals, shifts = None, [0.0, 0.0, 1.0]
        # `bootstrap` needs the final values. The inexact treatments report on them if they can.
        if config.truncation != "finite-horizon":
            if not (fault := buffer.fault_in_finals(timed_out)):
                finals = _in_reward_units(work.final_outputs(buffer), work)
                shifts = [*work.shifts(buffer, values, finals), 0.0]
            elif config.truncation == "bootstrap":
                raise fault
        next_values = returns.successor_values(values, timed_out, finals, config.truncation)
        rewards = formulas.clip(buffer.rewards, -1, 1) if config.clip_rewards else buffer.rewards
        targets, flags = values[:-1], (buffer.terminated, buffer.truncated)
        advantages = returns.gae(
            rewards, targets, next_values, *flags, config.gamma, config.gae_lambda
        )
        targets += advantages
        if config.baseline == "none":
            advantages[...] = targets
        return Estimates(advantages, targets), shifts

    def _standardise(self, work: HostBackend, advantages: Any, targets: Any) -> list[Any]:
        """Put both into the networks' units in place. Returns their number and their variances."""
        config, own = self.config, work.batch
        own.merge(targets[:, None], work.valid)
        target_variance = own.moments[2, 0] * 1
        own.merge(advantages[:, None], work.valid)
        count, mean, variance = own.moments[:, 0]
        # The head has to follow a change of units, so a frozen one keeps them.
        if config.norm_reward and all(weights.requires_grad for weights in self._value_head):
            self._merge_targets(work, targets)
        targets -= work.targets.mean_scale_limit[0, 0]
        targets *= work.targets.mean_scale_limit[1, 0]
        if config.norm_adv and config.baseline == "value" and work.count > 1:
            advantages -= own.mean_scale_limit[0, 0]
            advantages *= own.mean_scale_limit[1, 0]
        elif config.norm_adv:  # only scaled: centring would be a baseline, or leave nothing
            advantages *= formulas.inverse_std(0.0, variance + mean**2)
        return [count, variance, target_variance]

    def _merge_targets(self, work: HostBackend, targets: Any) -> None:
        """Change the critic's units, but none of its values. A new critic starts at the mean."""
        policy, numbers = self.policy, work.targets.mean_scale_limit
        is_new = policy.value_normaliser.is_empty and (
            "critic" in policy.user_modules or policy.critic.is_new
        )
        old_mean, old_scale, _ = numbers[:, 0] * 1
        work.targets.merge(targets[:, None], work.valid)
        if not is_new:
            mean, scale, _ = numbers[:, 0]
            policy.critic.rescale(scale / old_scale, (old_mean - mean) * scale)

    def _train(
        self, work: HostBackend, buffer: RolloutBuffer, batch: Batch, lr_fraction: float
    ) -> Any:
        config, totals = self.config, 0
        together = (
            config.algorithm.actor_takes_minibatches
            or bool(self._extra_loss)
            or self._engine.shares_weights
        )
        minibatches = config.num_minibatches if together else config.critic_minibatches
        actor_rate = lr_fraction * config.learning_rate
        critic_rate = lr_fraction * config.critic_learning_rate
        for critic in work.plans(buffer, config.update_epochs, minibatches, critic_rate):
            if together:
                actor = critic._replace(learning_rate=actor_rate)
            else:
                (actor,) = work.plans(buffer, 1, 1, actor_rate)
            totals = totals + self._engine.train(batch, self._objective, actor, critic)
            self.gradient_steps += len(actor.bounds) - 1
        if self._log_std is not None and self._log_std.requires_grad:
            self._limit_std(self._log_std)
        return totals

    def _limit_std(self, log_std: torch.Tensor) -> None:
        # A look at the numbers is quicker than a torch operation, but a GPU would have to wait.
        if not log_std.is_cpu or max(log_std.tolist()) > math.log(_MAX_STD):
            log_std.data.clamp_(max=self._max_log_std)

    def _losses(self, figures: list[float]) -> Losses:
        *totals, terminal, last_value, blind, count, variance, target_variance = figures
        *means, extra = (total / (self.config.update_epochs * max(count, 1)) for total in totals)
        if not math.isfinite(sum(means) + extra + variance):
            named = zip(
                ("advantages", "extra_loss", *Losses._fields),
                (variance, extra, *means),
                strict=False,
            )
            raise diverged("the " + next(name for name, own in named if not math.isfinite(own)))
        self.timeouts.add(None if blind else (terminal, last_value), variance * count)
        explained = 1 - variance / target_variance if target_variance else 0.0
        return Losses._make([*means, extra if self._extra_loss else None, explained])


def _max_log_std(policy: Policy) -> Any:
    """A policy that starts higher may stay as high."""
    if policy.actor.log_std is None:
        return None
    most = np.where(policy.action_codec.is_bounded, _MAX_STD, _MAX_UNBOUNDED_STD)
    ceiling = torch.tensor(np.log(most), dtype=torch.float32).to(policy.device)
    return ceiling.maximum(policy.actor.log_std.detach()).clamp(max=math.log(_MAX_UNBOUNDED_STD))


def _require_sound(moments: AdamState, parameter: Any, name: str) -> None:
    shapes = moments.mean.shape, moments.square.shape, moments.steps.shape
    require(
        shapes == (parameter.shape, parameter.shape, ()), f"the shape of Adam's state for {name}"
    )
    are_finite = all(np.isfinite(array.astype(np.float32)).all() for array in moments)
    is_sound = are_finite and (moments.square >= 0).all() and 0 <= moments.steps < 2**62
    require(is_sound, f"Adam's state for {name}")


def _in_reward_units(outputs: Any, work: HostBackend) -> Any:
    outputs /= work.targets.mean_scale_limit[1, 0]
    outputs += work.targets.mean_scale_limit[0, 0]
    return outputs
