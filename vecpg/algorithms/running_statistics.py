"""Running means and variances, for observations, value targets and advantages."""

import math
from typing import Any

import numpy as np

from vecpg import formulas
from vecpg.algorithms import outliers
from vecpg.kernels.jit import Doubles2D, Flags, Floats2D, RowIndices, inlined, kernel, unchecked
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup

FOREVER = 1e30  # a memory that forgets nothing; unlike infinity, 0 times it is 0

_merged, _inverse_std = inlined(formulas.merged_moments), inlined(formulas.inverse_std)
_observation_scale = inlined(formulas.observation_scale)
_may_have_outliers = inlined(outliers.may_have_outliers)


class RunningMoments:
    """Updates a `Normaliser`'s arrays in place. Earlier samples count as at most `memory` times
    the new ones.

    With `chosen`, these are the features of observations. Their outliers are clipped before they
    count, so that one cannot flatten a feature for good. Any other numbers count exactly.
    """

    def __init__(
        self,
        moments: Any,
        numbers: Any,
        memory: float,
        chosen: Flags | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.moments, self.mean_scale_limit = moments, numbers
        self._memory, self._process_group, self._are_observations = (
            memory,
            process_group,
            chosen is not None,
        )
        self._limit = formulas.OBSERVATION_LIMIT if self._are_observations else math.inf
        self._chosen = np.ones(moments.shape[1], bool) if chosen is None else chosen
        places = np.flatnonzero(self._chosen)
        self._first, self._stop = (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 0)
        self._batch = np.zeros((3, self._stop - self._first))
        self._suspects = np.zeros(self._stop - self._first, bool)
        self._unbounded = np.repeat([[-np.inf], [np.inf]], len(self._suspects), 1)

    def merge(self, data: Floats2D, rows: RowIndices) -> None:
        """Take in these rows of `data`, and those of every other rank."""
        _measure(data, rows, self._first, self._unbounded, self._batch)
        if self._are_observations and _find_suspects(
            self._batch, self.moments, self._first, self._chosen, self._suspects
        ):
            _measure(data, rows, self._first, self._plausible_bounds(data, rows), self._batch)
        if self._process_group.size > 1:
            self._batch[...] = self._pooled(
                self._batch, np.zeros((self._process_group.size, *self._batch.shape))
            )
        own = self._first, self._chosen, self._memory, self._limit, self._are_observations
        _absorb(self._batch, self.moments, self.mean_scale_limit, *own)

    def _plausible_bounds(self, data: Floats2D, rows: RowIndices) -> Doubles2D:
        columns, bounds = self._first + np.flatnonzero(self._suspects), self._unbounded.copy()
        rows = rows[:: outliers.sampling_stride(len(rows), len(self._suspects))]
        ordered = np.sort(data[rows, columns[:, None]]).T.astype(np.float64)
        old = self.moments[:, columns]
        bounds[:, self._suspects] = outliers.plausible_range(ordered, np.array([len(rows)]), old)
        return bounds

    def _pooled(self, batch: Any, table: Any) -> Any:
        """The moments of all ranks' batches, merged in one order so that all get the same bits."""
        table[self._process_group.rank] = batch
        self._process_group.all_reduce(table)
        pooled = table[0]
        for other in table[1:]:
            pooled = formulas.merged_moments(pooled, other, FOREVER)
        return pooled


class TensorMoments(RunningMoments):
    """The same on a device, where rows are chosen by flags and nothing is read."""

    _flags: Any = None

    def merge(self, data: Any, rows: Any) -> None:
        import torch

        own = slice(self._first, self._stop)
        if self._flags is None:
            self._flags = torch.from_numpy(self._chosen[own]).to(data.device)
        data, old = data[: len(rows), own], self.moments[:, own]
        batch = _tensor_moments(data, rows)
        if self._are_observations and self._stop:
            is_suspect = outliers.may_have_outliers(
                old[2], formulas.merged_moments(old, batch, FOREVER)[2]
            )
            clipped = data.clamp(*(end.float() for end in _tensor_bounds(data, rows, old)))
            batch = _tensor_moments(clipped, rows).where(is_suspect, batch)
        if self._process_group.size > 1:
            batch = self._pooled(batch, batch.new_zeros(self._process_group.size, *batch.shape))
        moments = torch.stack(formulas.merged_moments(old, batch, self._memory))
        scale = formulas.inverse_std(moments[1], moments[2])
        if self._are_observations:
            old_scale = self.mean_scale_limit[1, own].where(old[0] > 0, math.inf)
            scale = formulas.observation_scale(scale, moments[1], moments[2], old_scale)
        numbers = torch.stack([moments[1], scale, torch.full_like(scale, self._limit)])
        changes = self._flags & (batch[0] > 0)
        for held, new in ((self.moments, moments), (self.mean_scale_limit, numbers)):
            held[:, own] = new.to(held.dtype).where(changes, held[:, own])


def _tensor_moments(data: Any, rows: Any) -> Any:
    import torch

    valid, count = rows[:, None], rows.sum()
    share = 1 / count.clamp(min=1).double()
    # Sums of distances from a point among the data lose no precision far from zero.
    origin = (data.where(valid, 0).sum(0, dtype=torch.float64) * share).float()
    distances = (data - origin).where(valid, 0).double()
    offset = distances.sum(0) * share
    variance = (distances.square().sum(0) * share - offset**2).clamp(min=0)
    return torch.stack([count.expand_as(offset), origin + offset, variance])


def _tensor_bounds(data: Any, rows: Any, old: Any) -> tuple[Any, Any]:
    stride = outliers.sampling_stride(*data.shape)
    ordered = data[::stride].where(rows[::stride, None], math.inf).sort(0).values.double()
    count = rows[::stride].sum()[None]
    low, high = outliers.plausible_range(ordered, count, old)
    return low.where(count > 0, -math.inf), high.where(count > 0, math.inf)


@unchecked
@kernel
def _find_suspects(
    batch: Doubles2D, moments: Doubles2D, first: int, chosen: Flags, suspects: Flags
) -> bool:
    """Flag the features that may have outliers, and return whether there are any."""
    found = False
    for i in range(len(suspects)):
        variance = _merged(moments[:, first + i], batch[:, i], FOREVER)[2]
        suspects[i] = chosen[first + i] and _may_have_outliers(moments[2, first + i], variance)
        found |= suspects[i]
    return found


@unchecked
@kernel
def _measure(
    data: Floats2D, rows: RowIndices, first: int, bounds: Doubles2D, batch: Doubles2D
) -> None:
    """The count, mean and variance of these rows, each number clipped to its feature's bounds."""
    size, low, high = batch.shape[1], bounds[0], bounds[1]
    # Sums of distances from one of the rows lose no precision on features far from zero.
    starts, distances, squares = batch[0], batch[1], batch[2]
    for i in range(size):
        starts[i] = (
            formulas.clip(np.float64(data[rows[0], first + i]), low[i], high[i]) if len(rows) else 0
        )
        distances[i] = squares[i] = 0
    if size < 8:  # too few to vectorise, so keep each feature's sums in registers
        for i in range(size):
            distance_sum = square_sum = 0.0
            start, least, most = starts[i], low[i], high[i]
            is_bounded = most < np.inf
            for row in rows:
                value = np.float64(data[row, first + i])
                distance = (formulas.clip(value, least, most) if is_bounded else value) - start
                distance_sum, square_sum = distance_sum + distance, square_sum + distance**2
            distances[i], squares[i] = distance_sum, square_sum
    else:
        for row in rows:
            features = data[row, first:]
            for i in range(size):
                distance = formulas.clip(np.float64(features[i]), low[i], high[i]) - starts[i]
                distances[i] += distance
                squares[i] += distance**2
    count = max(len(rows), 1)
    for i in range(size):
        offset = distances[i] / count
        mean, variance = starts[i] + offset, max(squares[i] / count - offset**2, 0.0)
        batch[0, i], batch[1, i], batch[2, i] = len(rows), mean, variance


@unchecked
@kernel
def _absorb(
    batch: Doubles2D,
    moments: Doubles2D,
    numbers: Floats2D,
    first: int,
    chosen: Flags,
    memory: float,
    limit: float,
    are_observations: bool,
) -> None:
    for i in range(first, first + batch.shape[1]):
        if chosen[i]:
            old_scale = numbers[1, i] if moments[0, i] else math.inf
            count, mean, variance = _merged(moments[:, i], batch[:, i - first], memory)
            moments[0, i], moments[1, i], moments[2, i] = count, mean, variance
            scale = _inverse_std(mean, variance)
            if are_observations:
                scale = _observation_scale(scale, mean, variance, old_scale)
            numbers[0, i], numbers[1, i], numbers[2, i] = mean, scale, limit
