"""Which values of an observation feature count towards its statistics, for arrays and tensors."""

from typing import Any

from vecpg.formulas import Numbers, where

_TRIMMED_PERCENT = 3  # of a batch at either end, which may be outliers
_SAMPLED_NUMBERS, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS = 1 << 19, 256, 4096


def may_have_outliers(old_variance: Numbers, merged_variance: Numbers) -> Numbers:
    """A batch that raises the variance by less does no harm, whatever is in it."""
    return merged_variance > 1.1 * old_variance


def sampling_stride(rows: int, features: int) -> int:
    """A sample of the batch shows where most of it lies."""
    sampled = min(max(_SAMPLED_NUMBERS // features, _MIN_SAMPLED_ROWS), _MAX_SAMPLED_ROWS)
    return rows // sampled | 1  # odd, so that the sample does not keep to a few envs


def plausible_range(ordered: Numbers, count: Numbers, old: Any) -> tuple[Numbers, Numbers]:
    """The values near most of the sample, or near the `old` (count, mean, variance).

    `ordered` is [rows, features] and sorted by column. Its first `count` rows are the sample, and
    `count` has shape (1,).
    """
    last = count - 1 + (count == 0) * 1
    trimmed = count * _TRIMMED_PERCENT // 100
    trimmed = trimmed + ((trimmed == 0) & (count > 2))
    # A feature that is mostly constant has no signal but its rare values. Three of them count.
    is_sparse, few = ordered[trimmed][0] == ordered[last - trimmed][0], trimmed.clip(max=2)
    low = where(is_sparse, ordered[few][0], ordered[trimmed][0])
    high = where(is_sparse, ordered[last - few][0], ordered[last - trimmed][0])
    # One or two values say nothing about each other.
    goes_by_old = (count < 3) & (old[0] >= 30) & (old[2] > 0)
    low, high = where(goes_by_old, old[1], low), where(goes_by_old, old[1], high)

    low, high, reach = low - 3 * (high - low), high + 3 * (high - low), 20 * old[2] ** 0.5
    low = where((old[0] > 0) & (old[1] - reach < low), old[1] - reach, low)
    return low, where((old[0] > 0) & (old[1] + reach > high), old[1] + reach, high)
