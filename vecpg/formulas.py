"""The method's arithmetic, written once.

Each function works on NumPy arrays, on torch tensors and, through `vecpg.kernels.jit`, on the
numbers and register vectors of a compiled loop.
"""

from typing import Any, TypeAlias

import numpy as np

Numbers: TypeAlias = Any

OBSERVATION_LIMIT = 10.0  # in standard deviations
MASKED = -1e9  # the logit of an action that is not allowed; unlike -inf, 0 times it is 0
HALF_LOG_TWO_PI = 0.9189385332046727


def where(condition: Numbers, then: Numbers, otherwise: Numbers) -> Numbers:
    """Choose rather than multiply by a flag: 0 times NaN is NaN."""
    if isinstance(condition, np.ndarray | np.generic):
        return np.where(condition, then, otherwise)
    import torch

    return torch.where(condition, then, otherwise)


def clip(x: Numbers, low: Numbers, high: Numbers) -> Numbers:
    if isinstance(x, np.ndarray):
        return np.minimum(np.maximum(x, low), high)  # a third of ndarray.clip's overhead
    return x.clip(low, high)


def normalised(observation: Numbers, mean: Numbers, scale: Numbers, limit: Numbers) -> Numbers:
    return clip((observation - mean) * scale, -limit, limit)


def in_env_units(
    action: Numbers, centre: Numbers, radius: Numbers, low: Numbers, high: Numbers
) -> Numbers:
    """The actor works in units of the action bounds, where -1 is `low` and 1 is `high`."""
    return clip(centre + radius * action, low, high)


def merged_moments(old: Any, new: Any, memory: float) -> tuple[Numbers, Numbers, Numbers]:
    """Both are (count, mean, variance). `old` counts as at most `memory` times `new`."""
    most = memory * new[0]
    count = where(old[0] > most, most, old[0]) + new[0]
    share, shift = new[0] / where(count > 0, count, count + 1), new[1] - old[1]
    return count, old[1] + share * shift, (1 - share) * (old[2] + share * shift**2) + share * new[2]


def inverse_std(mean: Numbers, variance: Numbers) -> Numbers:
    return (variance + 1e-16 + 1e-12 * mean**2) ** -0.5  # a smaller spread is float32's rounding


def observation_scale(
    scale: Numbers, mean: Numbers, variance: Numbers, old_scale: Numbers
) -> Numbers:
    """A feature that has not varied keeps its units, or its first small move would look huge.

    One that has been constant so far must then vary by more than a few millionths to count.
    """
    noise = 1e-20 + 1e-14 * mean**2 + where(old_scale <= 1, 1e-11, 0.0)
    return where((variance <= noise) & (scale > 1), 1.0, scale)


def td_error(
    reward: Numbers, value: Numbers, next_value: Numbers, terminated: Numbers, gamma: Numbers
) -> Numbers:
    return reward + gamma * where(terminated, 0.0, next_value) - value


def gae_step(error: Numbers, later: Numbers, ended: Numbers, decay: Numbers) -> Numbers:
    """A row's advantage from its own error and the next row's advantage."""
    return error + decay * where(ended, 0.0, later)


def gaussian_log_prob(deviation: Numbers, log_std: Numbers) -> Numbers:
    """For one dimension of an action that lies `deviation` standard deviations from the mean."""
    return -0.5 * deviation * deviation - log_std - HALF_LOG_TWO_PI


def gaussian_entropy(log_std: Numbers) -> Numbers:
    return log_std + (0.5 + HALF_LOG_TWO_PI)


def sample_weight(advantage: Numbers, ratio: Numbers, clip_coef: float) -> Numbers:
    """A sample's weight on the gradient of its log-probability, for every algorithm.

    REINFORCE and A2C step once per rollout, where the ratio is 1, and pass an infinite `clip_coef`.
    """
    gain = where(advantage > 0, ratio - 1, 1 - ratio)
    return where(gain > clip_coef, 0.0, advantage * ratio)


def sample_diagnostics(
    advantage: Numbers, log_prob: Numbers, log_ratio: Numbers, ratio: Numbers, clip_coef: float
) -> tuple[Numbers, Numbers, Numbers]:
    """A sample's policy loss, its estimate of the KL divergence, and whether it is clipped."""
    if clip_coef == np.inf:
        loss = -advantage * log_prob
    else:
        free, held = advantage * ratio, advantage * clip(ratio, 1 - clip_coef, 1 + clip_coef)
        loss = -where(free < held, free, held)
    return loss, ratio - 1 - log_ratio, abs(ratio - 1) > clip_coef
