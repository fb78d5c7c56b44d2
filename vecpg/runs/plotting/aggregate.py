"""Statistics over seeds: the interquartile mean, with a 95% percentile bootstrap interval."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_RESAMPLES = 2000
_POINTS = 100
_STYLES = [(1e7, ".1e"), (1000, ",.0f"), (10, ".1f"), (0.1, ".2f"), (0, ".2g")]  # by size


class Estimate(NamedTuple):
    """Numbers, or arrays of them. With one seed there is no interval, and both ends are NaN."""

    iqm: Any
    low: Any
    high: Any

    def __str__(self) -> str:
        size = max(abs(number) for number in self if not np.isnan(number))
        style = next(style for least, style in _STYLES if size >= least)
        interval = "" if np.isnan(self.low) else f" [{self.low:{style}}, {self.high:{style}}]"
        return f"{self.iqm:{style}}{interval}"


class Curve(NamedTuple):
    x: NDArray[np.float64]
    estimate: Estimate
    seeds: int


def estimate(samples: ArrayLike) -> Estimate:
    """Over the first axis, which is that of the seeds."""
    from scipy import stats  # slow to import

    samples, iqm = np.asarray(samples, float), partial(stats.trim_mean, proportiontocut=0.25)
    middle = iqm(samples, axis=0)
    if len(samples) < 2:
        return Estimate(middle, middle * np.nan, middle * np.nan)
    draws = np.random.default_rng(0).integers(len(samples), size=(_RESAMPLES, len(samples)))
    batches = np.array_split(draws, min(1 + samples.size // 2000, _RESAMPLES))  # bounds the memory
    resampled = np.concatenate([iqm(samples[batch], axis=1) for batch in batches])
    return Estimate(middle, *np.percentile(resampled, [2.5, 97.5], axis=0))


def thinned(points: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """At most `most` (x, y) rows, each the mean of neighbouring ones."""
    groups = np.array_split(points, min(len(points), most))
    return np.array([group.mean(0) for group in groups])


def curve(series: Sequence[ArrayLike]) -> Curve | None:
    """Combine each seed's (x, y) rows, over the range of x that all of them cover, if any."""
    points = [thinned(np.asarray(own, float), _POINTS) for own in series]
    start, stop = max(own[0, 0] for own in points), min(own[-1, 0] for own in points)
    if start > stop:
        return None
    x = np.unique(np.linspace(start, stop, max(map(len, points))))
    return Curve(x, estimate([np.interp(x, *own.T) for own in points]), len(points))
