"""A GRU or an LSTM over sequences, on the CPU, as a torch autograd function.

torch's own cannot reset the state inside a sequence, and its cells, called step by step, spend
nine tenths of their time outside the arithmetic.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecpg.kernels.cells import Step, gru_backward, gru_forward, lstm_backward, lstm_forward
from vecpg.kernels.jit import Floats, Floats2D, inlined, kernel
from vecpg.kernels.matmul import ADD, Matrix, matmul
from vecpg.kernels.simd import LANES, at


class Tape(NamedTuple):
    """The values of all steps, or their gradients: `batch` rows per step. See `cells.Step`."""

    gates: Floats2D
    recurrent: Floats2D
    states: Floats2D
    next_states: Floats2D
    continues: Floats  # 0 where an episode starts, and otherwise 1
    batch: int
    size: int  # units, with padding


def unrolled(cell: nn.RNNCellBase, inputs: Tensor, stored: Tensor, steps: int) -> Tensor:
    """The cell's outputs for `steps` blocks of rows. The arguments are as in `Memory.forward`."""
    size, initial_state = cell.hidden_size, stored[: len(stored) // steps]
    gates = nn.functional.linear(inputs, cell.weight_ih, cell.bias_ih)
    weight = cell.weight_hh.T
    bias: Tensor = cell.bias_hh
    if padding := -size % LANES:  # a padded unit has no weights, so it stays at zero
        weight = nn.functional.pad(weight, (0, 0, 0, padding))
        gates, initial_state, weight, bias = (
            nn.functional.pad(tensor.unflatten(-1, (-1, size)), (0, padding)).flatten(-2)
            for tensor in (gates, initial_state, weight, bias)
        )
    recurrence: Callable[..., Tensor] = _Recurrence.apply
    return recurrence(gates, weight, bias, initial_state, stored.any(1).float())[:, :size]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, weight: Tensor, bias: Tensor, initial: Tensor, continues: Tensor
    ) -> Tensor:
        rows, batch, size = len(gates), len(initial), len(weight)
        states, next_states = np.empty((2, rows, initial.shape[1]), np.float32)
        states[:batch] = initial.numpy()
        gates_copy = gates.numpy(force=True).copy()
        recurrent = np.tile(bias.numpy(force=True), (rows, 1))
        ctx.tape = Tape(gates_copy, recurrent, states, next_states, continues.numpy(), batch, size)
        ctx.weight = weight.numpy(force=True)
        _forward(ctx.tape, np.ascontiguousarray(ctx.weight))
        return torch.from_numpy(next_states[:, :size].copy())

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        tape = ctx.tape
        grads = tape._replace(
            gates=np.empty_like(tape.gates),
            recurrent=np.empty_like(tape.recurrent),
            states=np.empty_like(tape.states[: tape.batch]),  # only one step's at a time
            next_states=np.zeros_like(tape.next_states),
        )
        grads.next_states[:, : tape.size] = output_grads.numpy(force=True)
        _backward(tape, grads, np.ascontiguousarray(ctx.weight.T))
        recurrent_grads = torch.from_numpy(grads.recurrent)
        weight_grad = torch.from_numpy(tape.states[:, : tape.size]).T @ recurrent_grads
        return torch.from_numpy(grads.gates), weight_grad, recurrent_grads.sum(0), None, None


@inlined
def _rows_from(array: Floats2D, row: int) -> Matrix:
    return Matrix(at(array, row * array.shape[1]), array.shape[1], 1)


@inlined
def _step_at(tape: Tape, row: int, state_row: int, unit: int) -> Step:
    return Step(
        at(tape.gates, row * tape.gates.shape[1] + unit),
        at(tape.recurrent, row * tape.recurrent.shape[1] + unit),
        at(tape.states, state_row * tape.states.shape[1] + unit),
        at(tape.next_states, row * tape.next_states.shape[1] + unit),
    )


@kernel
def _forward(tape: Tape, weight: Floats2D) -> None:
    """Fill the tape. `weight` is W_hh transposed, and `tape.recurrent` starts as b_hh."""
    size, batch, rows = tape.size, tape.batch, len(tape.gates)
    is_gru = weight.shape[1] == 3 * size
    for start in range(0, rows, batch):
        states, recurrent = _rows_from(tape.states, start), _rows_from(tape.recurrent, start)
        matmul(states, _rows_from(weight, 0), recurrent, (batch, size, weight.shape[1]), ADD)
        for row in range(start, start + batch):
            for unit in range(0, size, LANES):
                step = _step_at(tape, row, row, unit)
                if is_gru:
                    gru_forward(step, size)
                else:
                    lstm_forward(step, size)
            next_row = row + batch
            if next_row < rows:
                for i in range(tape.states.shape[1]):
                    tape.states[next_row, i] = tape.next_states[row, i] * tape.continues[next_row]


@kernel
def _backward(tape: Tape, grads: Tape, weight: Floats2D) -> None:
    """Fill `grads`, whose `next_states` start as the outputs' gradients. `weight` is W_hh."""
    size, batch = tape.size, tape.batch
    is_gru = len(weight) == 3 * size
    for start in range(len(tape.gates) - batch, -1, -batch):
        for row in range(start, start + batch):
            for unit in range(0, size, LANES):
                step = _step_at(tape, row, row, unit)
                step_grads = _step_at(grads, row, row - start, unit)
                if is_gru:
                    gru_backward(step, step_grads, size)
                else:
                    lstm_backward(step, step_grads, size)
        if start == 0:  # the initial state needs no gradient
            break
        recurrent, states = _rows_from(grads.recurrent, start), _rows_from(grads.states, 0)
        matmul(recurrent, _rows_from(weight, 0), states, (batch, len(weight), size), ADD)
        for row in range(start, start + batch):
            for i in range(tape.states.shape[1]):
                grad = grads.states[row - start, i] * tape.continues[row]
                grads.next_states[row - batch, i] += grad
