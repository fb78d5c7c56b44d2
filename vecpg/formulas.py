"""The method's arithmetic, written once.

Each function is pure and elementwise: its arguments broadcast to one shape, which is that of its
results. It works on NumPy arrays, on torch tensors and, through `vecpg.kernels.jit`, on the scalars
and register vectors of a compiled loop.
"""

from typing import Any

import numpy as np

from vecpg.arrays import NumericT

OBSERVATION_LIMIT = 10.0  # in standard deviations
MASKED = -1e9  # the logit of an action that is not allowed; unlike -inf, 0 times it is 0
HALF_LOG_TWO_PI = 0.9189385332046727


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """`np.where` or `torch.where`. Unlike a product with a flag, it lets no NaN through."""
    if isinstance(condition, (np.ndarray, np.generic)):
        return np.where(condition, then, otherwise)
    import torch

    return torch.where(condition, then, otherwise)


def clip(x: Any, low: Any, high: Any) -> Any:
    """`np.clip` or `torch.clip`."""
    if isinstance(x, np.ndarray):
        return np.minimum(np.maximum(x, low), high)  # a third of ndarray.clip's overhead
    return x.clip(low, high)


def normalised(
    observation: NumericT, mean: NumericT | float, scale: NumericT | float, limit: NumericT | float
) -> NumericT:
    """An observation as the networks see it. `scale` is 1 / std."""
    return clip((observation - mean) * scale, -limit, limit)


def in_env_units(
    action: NumericT, centre: NumericT, radius: NumericT, low: NumericT, high: NumericT
) -> NumericT:
    """An action for the env, from one in the actor's units, where -1 is `low` and 1 is `high`."""
    return clip(centre + radius * action, low, high)


def td_error(
    reward: NumericT, value: NumericT, next_value: NumericT, terminated: NumericT, gamma: float
) -> NumericT:
    """δ[t] = reward[t] + gamma * (0 if terminated[t] else next_value[t]) - value[t]"""
    return reward + gamma * where(terminated, 0.0, next_value) - value


def gae_step(
    td_error: NumericT, next_advantage: NumericT, episode_ended: NumericT, gamma_lambda: float
) -> NumericT:
    """A[t] = δ[t] + gamma * lambda * (0 if episode_ended[t] else A[t + 1])"""
    return td_error + gamma_lambda * where(episode_ended, 0.0, next_advantage)


def gaussian_log_prob(z_score: NumericT, log_std: NumericT) -> NumericT:
    """log π of one action dimension, where z_score = (action - mean) / std."""
    return -0.5 * z_score * z_score - log_std - HALF_LOG_TWO_PI


def gaussian_entropy(log_std: NumericT) -> NumericT:
    """The entropy of one action dimension, in nats."""
    return log_std + (0.5 + HALF_LOG_TWO_PI)


def gaussian_kl(mean_shift: NumericT, log_std_ratio: NumericT, std_ratio: NumericT) -> NumericT:
    """KL(p ‖ q) for one action dimension.

    mean_shift = (p's mean - q's mean) / q's std, and std_ratio = p's std / q's std.
    """
    return 0.5 * (mean_shift * mean_shift + (std_ratio * std_ratio - 1)) - log_std_ratio


def sample_weight(advantage: NumericT, ratio: NumericT, clip_coef: float) -> NumericT:
    """A sample's weight on ∇log π, for every algorithm.

    weight = 0                  if the ratio has moved past `clip_coef` in the advantage's direction
             advantage * ratio  otherwise

    That gives the gradient of PPO's clipped objective. REINFORCE and A2C pass an infinite
    `clip_coef` and step once per rollout, where the ratio is 1.
    """
    gain = where(advantage > 0, ratio - 1, 1 - ratio)
    return where(gain > clip_coef, 0.0, advantage * ratio)


def sample_kl(log_ratio: NumericT, ratio: NumericT) -> NumericT:
    """A sample's estimate of KL(old policy ‖ new policy), which is unbiased and never negative."""
    return ratio - 1 - log_ratio


def sample_diagnostics(
    advantage: NumericT, log_prob: NumericT, ratio: NumericT, clip_coef: float
) -> tuple[NumericT, NumericT]:
    """A sample's policy loss, and whether it is clipped.

    loss = -advantage * log_prob                                if `clip_coef` is infinite
           -min(advantage * ratio, advantage * clipped ratio)   otherwise
    """
    if clip_coef == np.inf:
        loss = -advantage * log_prob
    else:
        unclipped = advantage * ratio
        clipped = advantage * clip(ratio, 1 - clip_coef, 1 + clip_coef)
        loss = -where(unclipped < clipped, unclipped, clipped)
    return loss, abs(ratio - 1) > clip_coef
