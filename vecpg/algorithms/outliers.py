"""The range of an observation feature that counts towards its statistics."""

from vecpg.arrays import ArrayT
from vecpg.formulas import where

_TRIMMED_PERCENT = 3  # of a batch at either end, which may be outliers
_SAMPLED_VALUES, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS = 1 << 19, 256, 4096


def sampling_stride(rows: int, features: int) -> int:
    """The distance between the rows of a sample that shows where most of a batch lies."""
    sampled = min(max(_SAMPLED_VALUES // features, _MIN_SAMPLED_ROWS), _MAX_SAMPLED_ROWS)
    return rows // sampled | 1  # odd, so that the sample does not keep to a few envs


def plausible_range(ordered: ArrayT, count: ArrayT, old_moments: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Each feature's bounds: near most of a sample, or near its earlier values.

    `ordered` is [rows, features] and sorted by column. Its first `count` rows are the sample, and
    `count` has shape (1,). `old_moments` has the rows count, mean and variance.
    """
    old_count, old_mean, old_variance = old_moments
    last = where(count > 0, count - 1, 0)
    trimmed = count * _TRIMMED_PERCENT // 100
    trimmed = where((trimmed == 0) & (count > 2), 1, trimmed)
    low, high = ordered[trimmed][0], ordered[last - trimmed][0]

    # A feature that is mostly constant has no signal but its rare values. Three of them count.
    is_sparse = low == high
    at_most_two = trimmed.clip(max=2)
    low = where(is_sparse, ordered[at_most_two][0], low)
    high = where(is_sparse, ordered[last - at_most_two][0], high)

    # One or two values say nothing about each other.
    uses_old_only = (count < 3) & (old_count >= 30) & (old_variance > 0)
    low, high = where(uses_old_only, old_mean, low), where(uses_old_only, old_mean, high)

    margin = 3 * (high - low)
    low, high = low - margin, high + margin
    old_margin = 20 * old_variance**0.5
    old_low, old_high = old_mean - old_margin, old_mean + old_margin
    low = where((old_count > 0) & (old_low < low), old_low, low)
    high = where((old_count > 0) & (old_high > high), old_high, high)
    return low, high
