"""Running means and variances, for observations, value targets and advantages.

Moments are [3, features] with the rows count, mean and variance, or in a kernel one such column.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from vecpg.algorithms import outliers
from vecpg.arrays import ArrayT, NumericT
from vecpg.formulas import OBSERVATION_LIMIT, clip, where
from vecpg.kernels.jit import Doubles2D, Flags, Floats2D, RowIndices, kernel, unchecked
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup

FOREVER = 1e30  # a memory that forgets nothing; unlike infinity, 0 times it is 0


def merged_moments(old: ArrayT, new: ArrayT, memory: float) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The moments of two sets of samples. `old` counts as at most `memory` times `new`."""
    old_count, old_mean, old_variance = old[0], old[1], old[2]
    new_count, new_mean, new_variance = new[0], new[1], new[2]
    max_old_count = memory * new_count
    count = where(old_count > max_old_count, max_old_count, old_count) + new_count
    weight = new_count / where(count > 0, count, count + 1)
    delta = new_mean - old_mean
    variance = (1 - weight) * (old_variance + weight * delta**2) + weight * new_variance
    return count, old_mean + weight * delta, variance


def inverse_std(mean: NumericT | float, variance: NumericT) -> NumericT:
    """1 / std, with a floor on std where float32's rounding begins."""
    return (variance + 1e-16 + 1e-12 * mean**2) ** -0.5


def _may_have_outliers(old: ArrayT, batch: ArrayT) -> ArrayT:
    """Whether a batch raises the variance by 10%. If it does not, nothing in it can do harm."""
    _, _, variance = merged_moments(old, batch, FOREVER)
    return variance > 1.1 * old[2]


def _updated(
    old: ArrayT, old_scale: ArrayT, batch: ArrayT, memory: float, are_observations: bool
) -> tuple[ArrayT, ArrayT, ArrayT, ArrayT]:
    """The count, mean, variance and scale after a batch."""
    count, mean, variance = merged_moments(old, batch, memory)
    scale = inverse_std(mean, variance)
    if are_observations:
        # A feature that has not varied keeps its units, or its first small move would look huge.
        # Once it has kept them, it must vary by more than a few millionths to count.
        kept_units = (old[0] > 0) & (old_scale <= 1)
        noise = 1e-20 + 1e-14 * mean**2 + where(kept_units, 1e-11, 0.0)
        scale = where((variance <= noise) & (scale > 1), 1.0, scale)
    return count, mean, variance, scale


# Unlike `inlined`, this leaves them plain functions, which Python and kernels both call.
for _formula in merged_moments, inverse_std, _may_have_outliers, _updated:
    register_jitable(forceinline=True, error_model="numpy")(_formula)


class RunningMoments[ArrayT: (np.ndarray, Tensor)](ABC):
    """Updates a `Normaliser`'s `moments` and `mean_scale_limit` in place.

    Earlier samples count as at most `memory` times the new ones. For observations, `features` flags
    those to normalise. Their outliers are clipped before they count, so that one cannot flatten a
    feature for good. All other data counts exactly.
    """

    def __init__(
        self,
        moments: ArrayT,
        mean_scale_limit: ArrayT,
        memory: float,
        features: Flags | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._moments: ArrayT = moments
        self._mean_scale_limit: ArrayT = mean_scale_limit
        self.count, self.mean, self.variance = moments  # views of its rows
        self.offset, self.scale, _ = mean_scale_limit  # the mean and 1 / std, in float32
        self._memory, self._process_group = memory, process_group
        self._are_observations = features is not None
        self._limit = OBSERVATION_LIMIT if self._are_observations else math.inf
        self._is_normalised = np.ones(moments.shape[1], bool) if features is None else features
        columns = np.flatnonzero(self._is_normalised).tolist()
        self._columns = slice(columns[0], columns[-1] + 1) if columns else slice(0, 0)
        self._allocate()

    @abstractmethod
    def merge(self, data: ArrayT, rows: ArrayT) -> None:
        """Take in some rows of [rows, features] `data`, and those of every other rank."""

    def standardise(self, values: ArrayT) -> None:
        """Standardise the values of a single feature, in place."""
        values -= self.offset[0]
        values *= self.scale[0]

    def unstandardise(self, values: ArrayT) -> ArrayT:
        """Undo `standardise`, in place."""
        values /= self.scale[0]
        values += self.offset[0]
        return values

    @abstractmethod
    def _allocate(self) -> None:
        """Make what `merge` needs for `_columns`."""

    def _pooled(self, batch: ArrayT, table: ArrayT) -> Any:
        """The moments of all ranks' batches, merged in one order so that all get the same bits.

        `table` is zeros, with room for each rank's batch.
        """
        table[self._process_group.rank] = batch
        self._process_group.all_reduce(table)
        pooled, *others = table
        for other in others:
            pooled = merged_moments(pooled, other, FOREVER)
        return pooled


class ArrayMoments(RunningMoments[np.ndarray]):
    """On the host, where rows are selected by their indices."""

    def _allocate(self) -> None:
        size = self._columns.stop - self._columns.start
        self._batch = np.zeros((3, size))
        self._is_suspect = np.zeros(size, bool)
        self._no_bounds = np.repeat([[-np.inf], [np.inf]], size, 1)

    def merge(self, data: Floats2D, rows: RowIndices) -> None:
        batch, start = self._batch, self._columns.start
        _measure(data, rows, start, self._no_bounds, batch)
        if self._are_observations and _find_suspects(
            batch, self._moments, start, self._is_normalised, self._is_suspect
        ):
            _measure(data, rows, start, self._plausible_bounds(data, rows), batch)
        if self._process_group.size > 1:
            batch[...] = self._pooled(batch, np.zeros((self._process_group.size, *batch.shape)))
        _absorb(
            batch,
            self._moments,
            self._mean_scale_limit,
            start,
            self._is_normalised,
            self._memory,
            self._limit,
            self._are_observations,
        )

    def _plausible_bounds(self, data: Floats2D, rows: RowIndices) -> Doubles2D:
        columns = self._columns.start + np.flatnonzero(self._is_suspect)
        rows = rows[:: outliers.sampling_stride(len(rows), len(self._is_suspect))]
        ordered = np.sort(data[rows, columns[:, None]]).T.astype(np.float64)
        bounds = self._no_bounds.copy()
        bounds[:, self._is_suspect] = outliers.plausible_range(
            ordered, np.array([len(rows)]), self._moments[:, columns]
        )
        return bounds


class TensorMoments(RunningMoments[Tensor]):
    """On a device, where rows are selected by flags and nothing is read."""

    def _allocate(self) -> None:
        self._flags = torch.from_numpy(self._is_normalised[self._columns]).to(self._moments.device)

    def merge(self, data: Tensor, rows: Tensor) -> None:
        data = data[: len(rows), self._columns]
        old, old_scale = self._moments[:, self._columns], self.scale[self._columns]
        batch = _tensor_moments(data, rows)
        if self._are_observations and self._columns.stop:
            clipped = data.clamp(*_tensor_bounds(data, rows, old))
            batch = _tensor_moments(clipped, rows).where(_may_have_outliers(old, batch), batch)
        if self._process_group.size > 1:
            batch = self._pooled(batch, batch.new_zeros(self._process_group.size, *batch.shape))
        count, mean, variance, scale = _updated(
            old, old_scale, batch, self._memory, self._are_observations
        )
        limit = torch.full_like(scale, self._limit)
        changes = self._flags & (batch[0] > 0)
        for stored, new in (
            (old, torch.stack([count, mean, variance])),
            (self._mean_scale_limit[:, self._columns], torch.stack([mean, scale, limit]).float()),
        ):
            stored.copy_(new.where(changes, stored))


def _tensor_moments(data: Tensor, rows: Tensor) -> Tensor:
    valid, count = rows[:, None], rows.sum()
    weight = 1 / count.clamp(min=1).double()
    # Sums of distances from a point among the data lose no precision far from zero.
    origin = (data.where(valid, 0).sum(0, dtype=torch.float64) * weight).float()
    distances = (data - origin).where(valid, 0).double()
    offset = distances.sum(0) * weight
    variance = (distances.square().sum(0) * weight - offset**2).clamp(min=0)
    return torch.stack([count.expand_as(offset), origin + offset, variance])


def _tensor_bounds(data: Tensor, rows: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    stride = outliers.sampling_stride(*data.shape)
    # Filler rows become infinite, which sorts them behind the sample.
    ordered = data[::stride].where(rows[::stride, None], math.inf).sort(0).values.double()
    count = rows[::stride].sum()[None]
    low, high = outliers.plausible_range(ordered, count, old)
    return low.where(count > 0, -math.inf).float(), high.where(count > 0, math.inf).float()


@unchecked
@kernel
def _find_suspects(
    batch: Doubles2D, moments: Doubles2D, start: int, is_normalised: Flags, is_suspect: Flags
) -> bool:
    """Flag the features that may have outliers, and return whether there are any."""
    found = False
    for i in range(len(is_suspect)):
        column = start + i
        is_suspect[i] = is_normalised[column] & _may_have_outliers(moments[:, column], batch[:, i])
        found |= is_suspect[i]
    return found


@unchecked
@kernel
def _measure(
    data: Floats2D, rows: RowIndices, start: int, bounds: Doubles2D, batch: Doubles2D
) -> None:
    """Write the moments of these rows into `batch`, with each feature clipped to its bounds."""
    size, lows, highs = batch.shape[1], bounds[0], bounds[1]
    # Sums of distances from one of the rows lose no precision on features far from zero.
    origins, distances, squares = batch[0], batch[1], batch[2]  # as scratch space
    for i in range(size):
        first_value = np.float64(data[rows[0], start + i]) if len(rows) else 0.0
        origins[i] = clip(first_value, lows[i], highs[i])
        distances[i] = squares[i] = 0
    if size < 8:  # too few to vectorise, so keep each feature's sums in registers
        for i in range(size):
            distance_sum = square_sum = 0.0
            origin, low, high = origins[i], lows[i], highs[i]
            is_bounded = high < np.inf
            for row in rows:
                value = np.float64(data[row, start + i])
                distance = (clip(value, low, high) if is_bounded else value) - origin
                distance_sum += distance
                square_sum += distance**2
            distances[i], squares[i] = distance_sum, square_sum
    else:
        for row in rows:
            features = data[row, start:]
            for i in range(size):
                distance = clip(np.float64(features[i]), lows[i], highs[i]) - origins[i]
                distances[i] += distance
                squares[i] += distance**2
    count = max(len(rows), 1)
    for i in range(size):
        offset = distances[i] / count
        mean = origins[i] + offset
        variance = max(squares[i] / count - offset**2, 0.0)
        batch[0, i], batch[1, i], batch[2, i] = len(rows), mean, variance


@unchecked
@kernel
def _absorb(
    batch: Doubles2D,
    moments: Doubles2D,
    mean_scale_limit: Floats2D,
    start: int,
    is_normalised: Flags,
    memory: float,
    limit: float,
    are_observations: bool,
) -> None:
    """Merge the moments of a batch into the running ones."""
    offsets, scales, limits = mean_scale_limit[0], mean_scale_limit[1], mean_scale_limit[2]
    for i in range(start, start + batch.shape[1]):
        if is_normalised[i]:
            count, mean, variance, scale = _updated(
                moments[:, i], scales[i], batch[:, i - start], memory, are_observations
            )
            moments[0, i], moments[1, i], moments[2, i] = count, mean, variance
            offsets[i], scales[i], limits[i] = mean, scale, limit
