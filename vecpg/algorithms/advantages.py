"""From a rollout to advantages and value targets, and from those to the networks' units."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from vecpg import formulas, returns
from vecpg.algorithms.backend import Backend, Variances
from vecpg.algorithms.running_statistics import inverse_std
from vecpg.algorithms.timeout_bias import UNMEASURED, ShiftSquares, timeout_shifts
from vecpg.arrays import ArrayT, copy_of
from vecpg.config.options import Config
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import RolloutBuffer


class Estimates[ArrayT: (np.ndarray, Tensor)](NamedTuple):
    """[T, N] arrays in the env's reward units. Only valid rows mean anything."""

    advantages: ArrayT
    targets: ArrayT


class AdvantageEstimator:
    """GAE with the policy's critic. REINFORCE's returns are the case of `gae_lambda` 1."""

    def __init__(self, policy: Policy, config: Config) -> None:
        self._policy, self._config = policy, config
        self._value_head = list(policy.critic.head.parameters())

    def estimate(
        self, backend: Backend[ArrayT], buffer: RolloutBuffer
    ) -> tuple[Estimates[ArrayT], ShiftSquares]:
        """The estimates, and how far the inexact treatments of timeouts would move them."""
        config, in_reward_units = self._config, backend.target_moments.unstandardise
        timed_out = buffer.truncated > buffer.terminated  # "and not", in one operation
        all_values = in_reward_units(backend.values(buffer)).reshape(-1, buffer.num_envs)
        values = all_values[:-1]

        # `bootstrap` needs the final values. The inexact treatments report on them if they can.
        final_values, shifts = None, UNMEASURED
        if config.truncation != "finite-horizon":
            error = buffer.final_observation_error(timed_out)
            if not error:
                final_values = in_reward_units(backend.final_values(buffer))
                shifts = timeout_shifts(
                    buffer, values, final_values, config.gamma, config.gae_lambda
                )
            elif config.truncation == "bootstrap":
                raise error

        advantages = returns.gae(
            formulas.clip(buffer.rewards, -1, 1) if config.clip_rewards else buffer.rewards,
            values,
            returns.successor_values(all_values, timed_out, final_values, config.truncation),
            buffer.terminated,
            buffer.truncated,
            config.gamma,
            config.gae_lambda,
        )
        targets = values  # added to in place, which saves an array
        targets += advantages
        if config.baseline == "none":
            advantages[...] = targets
        return Estimates(advantages, targets), shifts

    def standardise(
        self, backend: Backend[ArrayT], advantages: ArrayT, targets: ArrayT
    ) -> Variances:
        """Put flat estimates into the networks' units, in place. Returns their former variances."""
        config, batch = self._config, backend.batch_moments
        batch.merge(targets[:, None], backend.valid)  # which replaces what it held before
        target_variance = copy_of(batch.variance)[0]
        # The head has to follow a change of units, so a frozen one keeps them.
        if config.norm_reward and all(weights.requires_grad for weights in self._value_head):
            self._update_value_units(backend, targets)
        backend.target_moments.standardise(targets)

        batch.merge(advantages[:, None], backend.valid)
        if config.norm_adv and config.baseline == "value" and backend.num_valid > 1:
            batch.standardise(advantages)
        elif config.norm_adv:  # only scaled: centring would be a baseline, or leave nothing
            advantages *= inverse_std(0.0, batch.variance[0] + batch.mean[0] ** 2)
        return Variances(batch.variance[0], target_variance, batch.count[0])

    def _update_value_units(self, backend: Backend[ArrayT], targets: ArrayT) -> None:
        """Merge the targets' statistics, and rescale the critic's head to keep its values (PopArt).

        A new critic has no values to keep, and so starts at the targets' mean.
        """
        policy, moments = self._policy, backend.target_moments
        is_new = policy.value_normaliser.is_empty and (
            "critic" in policy.user_modules or policy.critic.is_new
        )
        old_offset, old_scale = copy_of(moments.offset)[0], copy_of(moments.scale)[0]
        moments.merge(targets[:, None], backend.valid)
        if not is_new:
            offset, scale = moments.offset[0], moments.scale[0]
            policy.critic.rescale(scale / old_scale, (old_offset - offset) * scale)
