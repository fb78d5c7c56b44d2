"""What a run's own timeouts are worth: how far the inexact treatments would move its targets."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from vecpg.kernels.jit import Doubles, Flags2D, Floats, Floats2D, Ints, kernel
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.system.files import are_numbers, require


class TargetShifts(NamedTuple):
    """Root mean square changes of the targets from those of `bootstrap`, over all samples, in
    standard deviations of the advantages."""

    terminal: float
    last_value: float


class TimeoutBias:
    def __init__(self) -> None:
        # Sums of squares: the two shifts, and the advantages about their mean.
        self._squares, self._reported = np.zeros(3), np.zeros(3)
        self._is_blind = False

    def add(self, shifts: tuple[float, float] | None, spread: float) -> None:
        """`shifts` is None where there were no final observations to measure them by."""
        self._is_blind |= shifts is None
        self._squares += (*(shifts or (0, 0)), spread)

    def state(self) -> list[Any]:
        return [self._is_blind, self._squares.tolist(), self._reported.tolist()]

    def restore(self, state: list[Any]) -> None:
        is_blind, squares, reported = state
        require(are_numbers(*squares, *reported, least=0), "the timeout report")
        require(all(map(operator.ge, squares, reported)), "the timeout report")
        self._is_blind, self._squares[:], self._reported[:] = bool(is_blind), squares, reported

    def overall(self) -> TargetShifts | None:
        return self._shifts(self._squares)

    def take_recent(self) -> TargetShifts | None:
        """Since the last call."""
        recent, self._reported = self._squares - self._reported, self._squares.copy()
        return self._shifts(recent)

    def _shifts(self, squares: Doubles) -> TargetShifts | None:
        terminal, last_value, spread = squares.tolist()
        if self._is_blind or spread <= 0:
            return None
        return TargetShifts(math.sqrt(terminal / spread), math.sqrt(last_value / spread))


def shift_squares(
    buffer: RolloutBuffer, values: Floats2D, finals: Floats, gamma: float, gae_lambda: float
) -> list[float]:
    """The sums over a rollout of both shifts' squares. `finals` are the final values."""
    if not len(finals):
        return [0.0, 0.0]
    flags, squares = (buffer.terminated, buffer.truncated, buffer.valid), np.zeros(2)
    _add_shifts(buffer.finals.rows, finals, values, *flags, gamma, gamma * gae_lambda, squares)
    return list(squares)


@kernel
def _add_shifts(
    rows: Ints,
    finals: Floats,
    values: Floats2D,
    terminated: Flags2D,
    truncated: Flags2D,
    valid: Flags2D,
    gamma: float,
    decay: float,
    squares: Doubles,
) -> None:
    # A change of the last target reaches the target k steps earlier times decay**k.
    for i in range(len(rows)):
        last, env = divmod(rows[i], valid.shape[1])
        reach = weight = 1.0
        for step in range(last - 1, -1, -1):
            if terminated[step, env] or truncated[step, env] or not valid[step, env]:
                break
            weight *= decay * decay
            reach += weight
            if weight < 1e-9:
                break
        squares[0] += reach * (gamma * finals[i]) ** 2
        squares[1] += reach * (gamma * (values[last, env] - finals[i])) ** 2
