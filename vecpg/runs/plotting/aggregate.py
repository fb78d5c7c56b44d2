"""Statistics over seeds: the interquartile mean, with a 95% percentile bootstrap interval."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 2000
_CURVE_POINTS = 100
# Each format, with the smallest magnitude that it is used for.
_FORMATS = [(1e7, ".1e"), (1000, ",.0f"), (10, ".1f"), (0.1, ".2f"), (0, ".2g")]


class Estimate[Value](NamedTuple):  # of a float, or of an array of them
    """An interquartile mean and its interval. With one seed, both ends are NaN."""

    iqm: Value
    low: Value
    high: Value

    def __str__(self) -> str:
        iqm, low, high = values = np.array(self, float)
        magnitude = max(abs(values[~np.isnan(values)]), default=0)
        spec = next(spec for minimum, spec in _FORMATS if magnitude >= minimum)
        interval = "" if np.isnan(low) else f" [{low:{spec}}, {high:{spec}}]"
        return f"{iqm:{spec}}{interval}"


class Curve(NamedTuple):
    """An estimate at each `x`, over this many seeds."""

    x: np.ndarray
    estimate: Estimate[np.ndarray]
    seeds: int


def estimate(samples: ArrayLike) -> Estimate[Any]:
    """Estimate over the first axis, which is the seeds': floats for [seeds], otherwise arrays."""
    from scipy import stats  # slow to import

    iqm = partial(stats.trim_mean, proportiontocut=0.25)
    samples = np.asarray(samples, float)
    mean = iqm(samples, axis=0)
    if len(samples) < 2:
        return Estimate(mean, mean * np.nan, mean * np.nan)
    draws = np.random.default_rng(0).integers(len(samples), size=(_RESAMPLES, len(samples)))
    batches = np.array_split(draws, min(1 + samples.size // 2000, _RESAMPLES))  # bounds the memory
    resampled = np.concatenate([iqm(samples[batch], axis=1) for batch in batches])
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0)
    return Estimate(mean, low, high)


def downsample(points: np.ndarray, max_points: int) -> np.ndarray:
    """Average neighbouring (x, y) rows, so that at most `max_points` are left."""
    groups = np.array_split(points, min(len(points), max_points))
    return np.array([group.mean(0) for group in groups])


def curve(series: Sequence[ArrayLike]) -> Curve | None:
    """Combine each seed's (x, y) rows over the range of x that all cover. None if it is empty."""
    seeds = [downsample(np.asarray(points, float), _CURVE_POINTS).T for points in series]
    start = max(xs[0] for xs, _ in seeds)
    stop = min(xs[-1] for xs, _ in seeds)
    if start > stop:
        return None
    x = np.unique(np.linspace(start, stop, max(len(xs) for xs, _ in seeds)))
    return Curve(x, estimate([np.interp(x, xs, ys) for xs, ys in seeds]), len(seeds))
