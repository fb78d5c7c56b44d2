"""The kinds of layer, each with its memory layout, parameter views, forward and backward pass.

A layer owns a piece of three flat vectors: the weights (and the gradient, which is laid out alike),
the scratch, and the transposed weights. Its scratch starts with its outputs for a block of rows.
Rows are padded with zeros to whole vectors; a padded unit has no output and no gradient, so its
weights stay zero.

A forward pass reads the outputs of the layer `below` and writes its own. A backward pass finds
gradients in place of its outputs. It adds to the gradient of its weights, and then overwrites the
outputs of the layer below with their gradients, through that layer's `grad_epilogue`.
"""

from typing import NamedTuple

from vecpg.kernels.jit import Floats, Floats2D, inlined, macro
from vecpg.kernels.matmul import (
    ADD,
    BIAS,
    BIAS_RELU,
    BIAS_TANH,
    RELU_GRAD,
    STORE,
    TANH_GRAD,
    Matrix,
    matmul,
    transposed,
)
from vecpg.kernels.simd import LANES, Pointer, at, lane_sum, load, store, transpose_square, zeros

BLOCK = 64  # rows that go through all layers together, and so stay in cache

INPUT, DENSE, HEAD = range(3)  # the kinds


class Layer(NamedTuple):
    """A layer's shape and its place in memory. Kernels see it as a record with these fields."""

    kind: int
    in_features: int
    out_features: int
    in_width: int  # the inputs that it reads, with any padding
    out_width: int
    stride: int  # between rows of its weights, and of its outputs except in the head
    scratch_size: int
    weights_size: int = 0
    transposed_size: int = 0
    epilogue: int = BIAS  # the activation that is fused into its forward pass
    grad_epilogue: int = STORE  # that activation's gradient, which the layer above applies
    # The network sets these.
    scratch_start: int = 0
    weights_start: int = 0
    transposed_start: int = 0


def padded(size: int) -> int:
    """`size` rounded up to whole vectors."""
    return -(-size // LANES) * LANES


def _row_stride(width: int) -> int:
    # Rows that lie a large power of two apart would compete for the same cache sets.
    return width + LANES if width % 128 == 0 else width


@inlined
def output_rows(layer: Layer, scratch: Floats) -> Matrix:
    return Matrix(at(scratch, layer.scratch_start), layer.stride, 1)


# Input: only holds the normalised observations, which `network.set_input` writes.


def input_layer(features: int) -> Layer:
    width = padded(features)
    stride = _row_stride(width)
    return Layer(INPUT, features, features, features, width, stride, scratch_size=BLOCK * stride)


# Dense: a linear layer and its activation. The weights are [in_width + 1, stride], and the last
# row is the bias.

_EPILOGUES = {None: (BIAS, STORE), "tanh": (BIAS_TANH, TANH_GRAD), "relu": (BIAS_RELU, RELU_GRAD)}


def dense_layer(below: Layer, units: int, activation: str | None) -> Layer:
    # The first layer passes no gradients down, so it needs no padded inputs and no transpose.
    is_first = below.kind == INPUT
    in_width = below.out_features if is_first else below.out_width
    stride = _row_stride(padded(units))
    epilogue, grad_epilogue = _EPILOGUES[activation]
    return Layer(
        DENSE,
        in_features=below.out_features,
        out_features=units,
        in_width=in_width,
        out_width=padded(units),
        stride=stride,
        scratch_size=BLOCK * stride,
        weights_size=(in_width + 1) * stride,
        transposed_size=0 if is_first else padded(units) * below.stride,
        epilogue=epilogue,
        grad_epilogue=grad_epilogue,
    )


def _dense_views(layer: Layer, weights: Floats) -> list[Floats]:
    matrix = weights.reshape(-1, layer.stride)[:, : layer.out_features]
    return [matrix[: layer.in_features].T, matrix[-1]]


@macro
def dense_forward(layer: Layer, below: Layer, scratch: Floats, weights: Floats, rows: int) -> None:
    matrix = Matrix(at(weights, layer.weights_start), layer.stride, 1)
    shape = rows, layer.in_width, layer.out_width
    matmul(output_rows(below, scratch), matrix, output_rows(layer, scratch), shape, layer.epilogue)


@inlined
def dense_transpose(layer: Layer, below: Layer, weights: Floats, transposes: Floats) -> None:
    source, source_stride = at(weights, layer.weights_start), layer.stride
    target, target_stride = at(transposes, layer.transposed_start), below.stride
    for row in range(0, layer.in_width, LANES):
        for column in range(0, layer.out_width, LANES):
            source_square = at(source, row * source_stride + column)
            target_square = at(target, column * target_stride + row)
            transpose_square(source_square, source_stride, target_square, target_stride)


@macro
def dense_backward(
    layer: Layer, below: Layer, scratch: Floats, transposes: Floats, gradient: Floats, rows: int
) -> None:
    inputs, grads = output_rows(below, scratch), output_rows(layer, scratch)
    in_width, out_width = layer.in_width, layer.out_width
    weight_grads = Matrix(at(gradient, layer.weights_start), layer.stride, 1)
    matmul(transposed(inputs), grads, weight_grads, (in_width, rows, out_width), ADD)
    _add_rows(grads, rows, out_width, at(weight_grads.data, in_width * layer.stride))
    if below.kind != INPUT:
        matrix = Matrix(at(transposes, layer.transposed_start), below.stride, 1)
        matmul(grads, matrix, inputs, (rows, out_width, in_width), below.grad_epilogue)


@inlined
def _add_rows(matrix: Matrix, rows: int, width: int, target: Pointer) -> None:
    for i in range(width // LANES):
        sums = load(zeros(LANES), target, i * LANES)
        for row in range(rows):
            sums = sums + load(sums, matrix.data, row * matrix.row_stride + i * LANES)
        store(sums, target, i * LANES)


# Head: the last linear layer. It has few outputs, so both its weights, [outputs, stride], and its
# outputs, [outputs, BLOCK], have a row per output. The bias follows the weights, and is followed
# by room for a log standard deviation per output.


def head_layer(below: Layer, outputs: int) -> Layer:
    return Layer(
        HEAD,
        in_features=below.out_features,
        out_features=outputs,
        in_width=below.out_width,
        out_width=outputs,
        stride=below.stride,
        scratch_size=BLOCK * (3 * outputs + 2),  # the outputs, then `head_temporaries`
        weights_size=outputs * (below.stride + 2),
    )


def _head_views(layer: Layer, weights: Floats) -> list[Floats]:
    rows, bias_start = layer.out_features, layer.out_features * layer.stride
    matrix = weights[:bias_start].reshape(rows, layer.stride)
    return [matrix[:, : layer.in_features], weights[bias_start:][:rows]]


def head_log_std_view(layer: Layer, flat: Floats, gaussians: int) -> Floats:
    return flat[layer.weights_start + layer.out_features * (layer.stride + 1) :][:gaussians]


@inlined
def head_log_std(layer: Layer, flat: Floats) -> Pointer:
    return at(flat, layer.weights_start + layer.out_features * (layer.stride + 1))


@inlined
def head_outputs(layer: Layer, scratch: Floats) -> Pointer:
    return at(scratch, layer.scratch_start)


@inlined
def head_temporaries(layer: Layer, scratch: Floats) -> Pointer:
    """Room for sampling and for the losses: [2 * outputs + 2, BLOCK]."""
    return at(scratch, layer.scratch_start + layer.out_features * BLOCK)


@inlined
def head_forward(layer: Layer, below: Layer, scratch: Floats, weights: Floats, rows: int) -> None:
    inputs, outputs = output_rows(below, scratch), head_outputs(layer, scratch)
    matrix, stride = at(weights, layer.weights_start), layer.stride
    vectors = layer.in_width // LANES
    bias = at(matrix, layer.out_features * stride)
    for output in range(layer.out_features):
        unit = at(matrix, output * stride)
        for row in range(rows):
            features, sums = at(inputs.data, row * inputs.row_stride), zeros(LANES)
            for i in range(vectors):
                sums = sums + load(sums, features, i * LANES) * load(sums, unit, i * LANES)
            outputs[output * BLOCK + row] = lane_sum(sums) + bias[output]


@macro
def head_backward(
    layer: Layer, below: Layer, scratch: Floats, weights: Floats, gradient: Floats, rows: int
) -> None:
    """The outputs' gradients must be zero from `rows` to the end of their vector."""
    inputs, grads = output_rows(below, scratch), Matrix(head_outputs(layer, scratch), BLOCK, 1)
    in_width, outputs = layer.in_width, layer.out_features
    weight_grads = Matrix(at(gradient, layer.weights_start), layer.stride, 1)
    matmul(grads, inputs, weight_grads, (outputs, rows, in_width), ADD)
    bias_grads = at(weight_grads.data, outputs * layer.stride)
    for output in range(outputs):
        sums = zeros(LANES)
        for row in range(0, rows, LANES):
            sums = sums + load(sums, grads.data, output * BLOCK + row)
        bias_grads[output] += lane_sum(sums)
    if below.kind != INPUT:
        matrix = Matrix(at(weights, layer.weights_start), layer.stride, 1)
        matmul(transposed(grads), matrix, inputs, (rows, outputs, in_width), below.grad_epilogue)


def traced_outputs(layer: Layer, scratches: Floats2D) -> Floats2D:
    """A layer's outputs, or their gradients, as [samples, features] from blocks' scratch."""
    blocks, features = len(scratches), layer.out_features
    piece = scratches[:, layer.scratch_start :]
    if layer.kind == HEAD:
        table = piece[:, : features * BLOCK].reshape(blocks, features, BLOCK).swapaxes(1, 2)
    else:
        table = piece[:, : BLOCK * layer.stride].reshape(blocks, BLOCK, layer.stride)
    return table[..., :features].reshape(blocks * BLOCK, features)


# For each kind with parameters: views of a layer's weights, shaped and ordered like torch's.
PARAMETER_VIEWS = {DENSE: _dense_views, HEAD: _head_views}
