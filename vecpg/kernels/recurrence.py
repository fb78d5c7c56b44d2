"""A GRU or an LSTM over sequences, on the CPU. torch's own cannot start afresh inside one, and
its cells, step by step, spend nine tenths of their time outside the arithmetic."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecpg.kernels.jit import Floats, Floats2D, inlined, kernel
from vecpg.kernels.matmul import ADD, Matrix, matmul
from vecpg.kernels.simd import LANES, Pointer, Vector, at, load, store, zeros
from vecpg.kernels.vector_math import tanh


class Tape(NamedTuple):
    """Blocks of `batch` rows, one block for each step. Gates are in torch's order."""

    gates: Floats2D  # the input's share of each gate, and after `_forward` the gate itself
    recurrent: Floats2D  # the state's share
    before: Floats2D  # the state that a row starts from
    after: Floats2D
    goes_on: Floats  # 0 where an episode starts, and otherwise 1
    batch: int
    size: int


def unrolled(cell: Any, inputs: Tensor, stored: Tensor, steps: int) -> Tensor:
    """The outputs that `Memory` gives step by step."""
    size, first = cell.hidden_size, stored[: len(stored) // steps]
    gates = nn.functional.linear(inputs, cell.weight_ih, cell.bias_ih)
    weight, bias = cell.weight_hh.T, cell.bias_hh
    if extra := -size % LANES:  # a padded unit has no weights, so it stays at zero
        gates, first, weight, bias = (
            nn.functional.pad(own.unflatten(-1, (-1, size)), (0, extra)).flatten(-2)
            for own in (gates, first, nn.functional.pad(weight, (0, 0, 0, extra)), bias)
        )
    recur: Any = _Recurrence.apply
    outputs: Tensor = recur(gates, weight, bias, first, stored.any(1).float())
    return outputs[:, :size]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, gates: Tensor, weight: Tensor, bias: Tensor, first: Tensor, goes_on: Tensor
    ) -> Tensor:
        before, after = np.empty((2, len(gates), first.shape[1]), np.float32)
        before[: len(first)], context.weight = first.numpy(), weight.numpy(force=True)
        shares = gates.numpy(force=True).copy(), np.tile(bias.numpy(force=True), (len(gates), 1))
        context.tape = Tape(*shares, before, after, goes_on.numpy(), len(first), len(weight))
        _forward(context.tape, np.ascontiguousarray(context.weight))
        return torch.from_numpy(after[:, : len(weight)].copy())

    @staticmethod
    def backward(context: Any, output_slopes: Tensor) -> Any:
        tape = context.tape
        gates, recurrent = np.empty((2, *tape.gates.shape), np.float32)
        grads = tape._replace(gates=gates, recurrent=recurrent, after=np.zeros_like(tape.after))
        grads = grads._replace(before=np.empty_like(tape.before[: tape.batch]))
        grads.after[:, : tape.size] = output_slopes.numpy(force=True)
        _backward(tape, grads, np.ascontiguousarray(context.weight.T))
        own, states = torch.from_numpy(recurrent), torch.from_numpy(tape.before[:, : tape.size])
        return torch.from_numpy(gates), states.T @ own, own.sum(0), None, None


@inlined
def _cell(table: Floats2D, row: int, unit: int) -> Pointer:
    return at(table, row * table.shape[1] + unit)


@inlined
def _block(table: Floats2D, row: int) -> Matrix:
    return Matrix(_cell(table, row, 0), table.shape[1], 1)


@inlined
def _get(cell: Pointer, offset: int) -> Vector:
    return load(zeros(LANES), cell, offset)


@inlined
def _sigmoid(x: Vector) -> Vector:
    return 0.5 + 0.5 * tanh(0.5 * x)


@kernel
def _forward(tape: Tape, weight: Floats2D) -> None:
    size, batch, rows = tape.size, tape.batch, len(tape.gates)
    shape = batch, size, weight.shape[1]
    for first in range(0, rows, batch):
        matmul(
            _block(tape.before, first), _block(weight, 0), _block(tape.recurrent, first), shape, ADD
        )
        for row in range(first, first + batch):
            for unit in range(0, size, LANES):
                gates, own = _cell(tape.gates, row, unit), _cell(tape.recurrent, row, unit)
                before, after = _cell(tape.before, row, unit), _cell(tape.after, row, unit)
                for gate in range(0, 2 * size, size):
                    store(_sigmoid(_get(gates, gate) + _get(own, gate)), gates, gate)
                # A GRU's first two gates are reset and update; an LSTM's are input and forget.
                opened, kept = _get(gates, 0), _get(gates, size)
                if weight.shape[1] == 3 * size:
                    new = tanh(_get(gates, 2 * size) + opened * _get(own, 2 * size))
                    store(new + kept * (_get(before, 0) - new), after, 0)
                else:
                    new = tanh(_get(gates, 2 * size) + _get(own, 2 * size))
                    shown = _sigmoid(_get(gates, 3 * size) + _get(own, 3 * size))
                    held = kept * _get(before, size) + opened * new
                    store(shown, gates, 3 * size)
                    store(held, after, size)
                    store(shown * tanh(held), after, 0)
                store(new, gates, 2 * size)
            for i in range(tape.after.shape[1] if row + batch < rows else 0):
                tape.before[row + batch, i] = tape.after[row, i] * tape.goes_on[row + batch]


@inlined
def _gate_slopes(tape: Tape, grads: Tape, row: int, unit: int) -> None:
    size, gates, before = tape.size, _cell(tape.gates, row, unit), _cell(tape.before, row, unit)
    own, recurrent = _cell(grads.gates, row, unit), _cell(grads.recurrent, row, unit)
    later, earlier = _cell(grads.after, row, unit), _cell(grads.before, row % tape.batch, unit)
    opened, kept, new, grad = (
        _get(gates, 0),
        _get(gates, size),
        _get(gates, 2 * size),
        _get(later, 0),
    )
    if tape.gates.shape[1] == 3 * size:
        of_new = grad * (1.0 - kept) * (1.0 - new * new)
        of_opened = of_new * _get(_cell(tape.recurrent, row, unit), 2 * size)
        of_kept = grad * (_get(before, 0) - new)
        store(of_new * opened, recurrent, 2 * size)
        store(grad * kept, earlier, 0)
    else:
        shown, squashed = _get(gates, 3 * size), tanh(_get(_cell(tape.after, row, unit), size))
        of_held = _get(later, size) + grad * shown * (1.0 - squashed * squashed)
        of_new = of_held * opened * (1.0 - new * new)
        of_opened, of_kept = of_held * new, of_held * _get(before, size)
        store(of_new, recurrent, 2 * size)
        for target in (own, recurrent):
            store(grad * squashed * shown * (1.0 - shown), target, 3 * size)
        store(zeros(LANES), earlier, 0)
        store(of_held * kept, earlier, size)
    store(of_new, own, 2 * size)
    for target in (own, recurrent):
        store(of_opened * opened * (1.0 - opened), target, 0)
        store(of_kept * kept * (1.0 - kept), target, size)


@kernel
def _backward(tape: Tape, grads: Tape, weight: Floats2D) -> None:
    """`grads.after` starts with those of the outputs. `grads.before` is room for one block."""
    size, batch = tape.size, tape.batch
    for first in range(len(tape.gates) - batch, -1, -batch):
        for row in range(first, first + batch):
            for unit in range(0, size, LANES):
                _gate_slopes(tape, grads, row, unit)
        shape = batch, len(weight), size
        matmul(
            _block(grads.recurrent, first), _block(weight, 0), _block(grads.before, 0), shape, ADD
        )
        for row in range(first, first + batch if first else 0):
            for i in range(tape.after.shape[1]):
                grads.after[row - batch, i] += grads.before[row - first, i] * tape.goes_on[row]
