"""The backend for rollouts of NumPy arrays: lists of valid rows, and compiled loops."""

import numpy as np

from vecpg.algorithms.backend import Backend, Variances
from vecpg.algorithms.running_statistics import ArrayMoments
from vecpg.algorithms.timeout_bias import ShiftSquares
from vecpg.engines.interface import TOTALS
from vecpg.kernels.jit import Doubles, Flags, Floats, Floats2D, RowIndices
from vecpg.policy.networks import Normaliser
from vecpg.rollout.buffer import RolloutBuffer, flat


class HostBackend(Backend[np.ndarray]):
    def begin_update(self, buffer: RolloutBuffer) -> RolloutBuffer:
        self._rows_with_values, num_valid = buffer.checked_rows()
        self.valid = self._rows_with_values[:num_valid]
        (self.num_valid,) = self._sum_over_ranks([num_valid])
        return buffer

    def values(self, buffer: RolloutBuffer) -> Floats:
        return self._critic(flat(buffer.observations), self._rows_with_values)

    def final_values(self, buffer: RolloutBuffer) -> Floats:
        observations = buffer.finals.observations
        if not len(observations):
            return np.empty(0, np.float32)
        return self._critic(observations, np.arange(len(observations), dtype=np.int32))

    def sequence_starts(self, buffer: RolloutBuffer, span: int) -> RowIndices:
        if span == 1:
            return self.valid
        has_valid_rows = np.logical_or.reduceat(buffer.valid, range(0, buffer.num_steps, span))
        sequences, envs = has_valid_rows.nonzero()
        return (sequences * span * buffer.num_envs + envs).astype(np.int32)

    def finish_update(
        self, totals: Doubles, shifts: ShiftSquares, variances: Variances
    ) -> tuple[list[float], ShiftSquares, Variances]:
        sums = self._sum_over_ranks(totals.tolist() + list(shifts))
        return sums[:TOTALS], ShiftSquares(*sums[TOTALS:]), variances

    def store_statistics(self) -> None:
        """They were updated in place."""

    def _moments_of(
        self, normaliser: Normaliser, memory: float, features: Flags | None = None
    ) -> ArrayMoments:
        moments, mean_scale_limit = normaliser.moments.numpy(), normaliser.mean_scale_limit.numpy()
        return ArrayMoments(moments, mean_scale_limit, memory, features, self._process_group)

    def _critic(self, observations: Floats2D, rows: RowIndices) -> Floats:
        values = np.zeros(len(observations), np.float32)
        self._engine.values(observations, rows, values)
        return values
