"""One step of a GRU or an LSTM, forward and backward, for LANES units of one row.

The gates lie `size` apart, in torch's order. An LSTM's state is its output and then its cell.
"""

from typing import NamedTuple

from vecpg.kernels.jit import inlined
from vecpg.kernels.simd import LANES, Pointer, Vector, load, store, zeros
from vecpg.kernels.vector_math import sigmoid, tanh


class Step(NamedTuple):
    """The values of one step, or their gradients."""

    gates: Pointer  # W_ih @ input + b_ih; the forward pass replaces it with the gates
    recurrent: Pointer  # W_hh @ state + b_hh
    state: Pointer
    next_state: Pointer


@inlined
def _get(pointer: Pointer, index: int) -> Vector:
    return load(zeros(LANES), pointer, index)


@inlined
def _preactivation(step: Step, index: int) -> Vector:
    return _get(step.gates, index) + _get(step.recurrent, index)


@inlined
def _store_preactivation_grad(grad: Vector, grads: Step, index: int) -> None:
    store(grad, grads.gates, index)
    store(grad, grads.recurrent, index)


@inlined
def gru_forward(step: Step, size: int) -> None:
    reset_gate = sigmoid(_preactivation(step, 0))
    update_gate = sigmoid(_preactivation(step, size))
    candidate = tanh(_get(step.gates, 2 * size) + reset_gate * _get(step.recurrent, 2 * size))
    store(candidate + update_gate * (_get(step.state, 0) - candidate), step.next_state, 0)
    store(reset_gate, step.gates, 0)
    store(update_gate, step.gates, size)
    store(candidate, step.gates, 2 * size)


@inlined
def gru_backward(step: Step, grads: Step, size: int) -> None:
    """Fill `grads` from `grads.next_state`. `grads.state` leaves out the path through W_hh."""
    reset_gate, update_gate = _get(step.gates, 0), _get(step.gates, size)
    candidate = _get(step.gates, 2 * size)
    output_grad = _get(grads.next_state, 0)
    candidate_grad = output_grad * (1.0 - update_gate) * (1.0 - candidate * candidate)
    reset_grad = candidate_grad * _get(step.recurrent, 2 * size)
    update_grad = output_grad * (_get(step.state, 0) - candidate)
    _store_preactivation_grad(reset_grad * reset_gate * (1.0 - reset_gate), grads, 0)
    _store_preactivation_grad(update_grad * update_gate * (1.0 - update_gate), grads, size)
    store(candidate_grad, grads.gates, 2 * size)
    store(candidate_grad * reset_gate, grads.recurrent, 2 * size)
    store(output_grad * update_gate, grads.state, 0)


@inlined
def lstm_forward(step: Step, size: int) -> None:
    input_gate = sigmoid(_preactivation(step, 0))
    forget_gate = sigmoid(_preactivation(step, size))
    store(input_gate, step.gates, 0)
    store(forget_gate, step.gates, size)
    candidate = tanh(_preactivation(step, 2 * size))
    output_gate = sigmoid(_preactivation(step, 3 * size))
    store(candidate, step.gates, 2 * size)
    store(output_gate, step.gates, 3 * size)
    cell = forget_gate * _get(step.state, size) + input_gate * candidate
    store(output_gate * tanh(cell), step.next_state, 0)
    store(cell, step.next_state, size)


@inlined
def lstm_backward(step: Step, grads: Step, size: int) -> None:
    """Fill `grads` from `grads.next_state`. `grads.state` leaves out the path through W_hh."""
    input_gate, forget_gate = _get(step.gates, 0), _get(step.gates, size)
    candidate, output_gate = _get(step.gates, 2 * size), _get(step.gates, 3 * size)
    tanh_cell = tanh(_get(step.next_state, size))
    output_grad, cell_grad = _get(grads.next_state, 0), _get(grads.next_state, size)
    cell_grad = cell_grad + output_grad * output_gate * (1.0 - tanh_cell * tanh_cell)
    input_grad = cell_grad * candidate * input_gate * (1.0 - input_gate)
    forget_grad = cell_grad * _get(step.state, size) * forget_gate * (1.0 - forget_gate)
    candidate_grad = cell_grad * input_gate * (1.0 - candidate * candidate)
    output_gate_grad = output_grad * tanh_cell * output_gate * (1.0 - output_gate)
    _store_preactivation_grad(input_grad, grads, 0)
    _store_preactivation_grad(forget_grad, grads, size)
    _store_preactivation_grad(candidate_grad, grads, 2 * size)
    _store_preactivation_grad(output_gate_grad, grads, 3 * size)
    store(zeros(LANES), grads.state, 0)
    store(cell_grad * forget_gate, grads.state, size)
