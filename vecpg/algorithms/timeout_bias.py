"""How far the inexact treatments of timeouts would move a run's value targets."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vecpg.arrays import ArrayT, NumericT
from vecpg.kernels.jit import Doubles, Flags2D, Floats, Floats2D, Ints, inlined, kernel
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.system.files import are_finite_numbers, require_valid

type Scalar = float | Tensor  # on a device, a tensor until the update reads its results


class ShiftSquares(NamedTuple):
    """Sums over a rollout of the squared changes of its targets from those of `bootstrap`."""

    terminal: Scalar
    last_value: Scalar
    unmeasured: float = 0.0  # the number of ranks that had no final observations to measure with


_NO_SHIFTS, UNMEASURED = ShiftSquares(0.0, 0.0), ShiftSquares(0.0, 0.0, unmeasured=1.0)


class TargetShifts(NamedTuple):
    """Root mean square changes of the targets, in standard deviations of the advantages."""

    terminal: float
    last_value: float


class TimeoutBias:
    """Adds up a run's `ShiftSquares`. It reports None once a rollout could not be measured."""

    def __init__(self) -> None:
        # Sums of squares: the two shifts, and the advantages about their mean.
        self._squares, self._reported = np.zeros(3), np.zeros(3)
        self._is_unmeasured = False

    def add(self, shifts: ShiftSquares, advantage_squares: Scalar) -> None:
        self._is_unmeasured |= shifts.unmeasured > 0
        self._squares += np.array([shifts.terminal, shifts.last_value, advantage_squares])

    def overall(self) -> TargetShifts | None:
        """The shifts over all samples so far."""
        return self._shifts(self._squares)

    def take_recent(self) -> TargetShifts | None:
        """The shifts over the samples since the last call."""
        recent = self._squares - self._reported
        self._reported = self._squares.copy()
        return self._shifts(recent)

    def state(self) -> list[object]:
        return [self._is_unmeasured, self._squares.tolist(), self._reported.tolist()]

    def restore(self, state: list[Any]) -> None:
        is_unmeasured, squares, reported = state
        require_valid(are_finite_numbers(*squares, *reported, minimum=0), "the timeout report")
        require_valid(all(map(operator.ge, squares, reported, strict=True)), "the timeout report")
        self._is_unmeasured = bool(is_unmeasured)
        self._squares[:], self._reported[:] = squares, reported

    def _shifts(self, squares: Doubles) -> TargetShifts | None:
        terminal, last_value, advantages = squares.tolist()
        if self._is_unmeasured or advantages <= 0:
            return None
        return TargetShifts(math.sqrt(terminal / advantages), math.sqrt(last_value / advantages))


def squared_shifts(
    value: NumericT, final_value: NumericT, steps: NumericT, gamma: float, gae_lambda: float
) -> tuple[NumericT, NumericT]:
    """What one timeout adds to `ShiftSquares`, if its episode has `steps` rows in the rollout.

    `terminal` puts 0 in the place of `final_value`, and `last-value` puts the last row's `value`.
    That moves the target k steps earlier by gamma * difference * (gamma * gae_lambda) ** k.
    """
    decay = (gamma * gae_lambda) ** 2
    sum_of_decays = steps if decay == 1 else (1 - decay**steps) / (1 - decay)
    terminal, last_value = gamma * final_value, gamma * (value - final_value)
    return sum_of_decays * terminal**2, sum_of_decays * last_value**2


_squared_shifts = inlined(squared_shifts)


def timeout_shifts(
    buffer: RolloutBuffer, values: ArrayT, final_values: ArrayT, gamma: float, gae_lambda: float
) -> ShiftSquares:
    """`squared_shifts` summed over a rollout, whose `values` are [T, N].

    An array of `final_values` has an entry for each timeout. A tensor is [T, N], a static shape.
    """
    if not isinstance(values, np.ndarray):
        return _shifts_of_tensors(buffer, values, final_values, gamma, gae_lambda)
    if not len(final_values):
        return _NO_SHIFTS
    sums = np.zeros(2)
    flags = buffer.terminated, buffer.truncated, buffer.valid
    _add_shifts(buffer.finals.rows, values, final_values, *flags, gamma, gae_lambda, sums)
    return ShiftSquares(*sums.tolist())


def _shifts_of_tensors(
    buffer: RolloutBuffer, values: Tensor, final_values: Tensor, gamma: float, gae_lambda: float
) -> ShiftSquares:
    step = torch.arange(buffer.num_steps, device=values.device)[:, None]
    starts_episode = (buffer.terminated | buffer.truncated | ~buffer.valid).roll(1, 0)
    steps = step + 1 - step.where(starts_episode, 0).cummax(0).values
    terminal, last_value = squared_shifts(
        values.double(), final_values.double(), steps.double(), gamma, gae_lambda
    )
    timed_out = buffer.truncated & ~buffer.terminated
    return ShiftSquares(terminal.where(timed_out, 0).sum(), last_value.where(timed_out, 0).sum())


@kernel
def _add_shifts(
    rows: Ints,
    values: Floats2D,
    final_values: Floats,
    terminated: Flags2D,
    truncated: Flags2D,
    valid: Flags2D,
    gamma: float,
    gae_lambda: float,
    sums: Doubles,
) -> None:
    for i in range(len(rows)):
        last, env = divmod(rows[i], valid.shape[1])
        steps = 1
        for step in range(last - 1, -1, -1):
            if terminated[step, env] or truncated[step, env] or not valid[step, env]:
                break
            steps += 1
        terminal, last_value = _squared_shifts(
            values[last, env], final_values[i], steps, gamma, gae_lambda
        )
        sums[0] += terminal
        sums[1] += last_value
