"""An MLP in one flat vector, and its forward and backward passes over a block of rows.

A hidden layer is stored [inputs + 1, units], with the bias as its last row. Units are padded with
zeros to whole vectors; a padded unit has no output and no gradient, so it stays zero. The head is
stored [outputs, inputs], which suits its few outputs, and is followed by its bias and the log
standard deviations of any Gaussian outputs.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vecpg import formulas
from vecpg.kernels.jit import Floats, Floats2D, Ints, Ints2D, helper, inlined
from vecpg.kernels.matmul import ADD, RELU, SLOPE, TANH, Matrix, matmul, transposed
from vecpg.kernels.simd import (
    LANES,
    Pointer,
    at,
    load,
    store,
    total,
    transpose_square,
    zeros,
)

BLOCK = 64  # rows that go through all layers together, and so stay in cache

# The columns of `Network.levels`, whose rows are the input, each hidden layer and the head.
_WIDTH, _STRIDE, _WEIGHTS, _ACTIVATIONS, _DEPTH = range(5)

_normalised = inlined(formulas.normalised)


class Network(NamedTuple):
    weights: Floats
    levels: Ints2D
    normaliser: Floats2D  # rows: mean, scale and limit of each feature
    scratch: Floats  # one block's activations; each thread has its own
    groups: Ints  # an actor's first outputs are the logits of choices of these sizes
    activation: int
    first: int  # the column of a row where its inputs start
    mask: int  # the column where the mask starts, or -1
    is_actor: bool


def build_network(
    sizes: list[int],
    activation: str,
    normaliser: Floats2D,
    first: int = 0,
    groups: Ints | None = None,
    mask: int = -1,
) -> Network:
    """A network of zeros; with `groups`, an actor.

    `sizes` counts the inputs, each hidden layer's units and the outputs.
    """
    levels = np.zeros((len(sizes), 5), np.int64)
    weights = activations = 0
    for index, size in enumerate(sizes):
        is_head = index == len(sizes) - 1
        width = size if is_head else _padded(size)
        # Rows that lie a large power of two apart would compete for the same cache sets.
        stride = width + LANES * (width % 128 == 0 and not is_head)
        depth = sizes[0] if index == 1 else levels[index - 1, _WIDTH]
        levels[index] = width, stride, weights, activations, depth
        activations += BLOCK * stride
        if is_head:
            weights += size * (levels[index - 1, _STRIDE] + 2)
        elif index:
            weights += (depth + 1) * stride
    finish = {"tanh": TANH, "relu": RELU}[activation]
    scratch = aligned_zeros(activations + BLOCK * (2 * sizes[-1] + 2))  # with room for `spare_of`
    arrays = aligned_zeros(weights), levels, normaliser, scratch
    choices = np.zeros(0, np.int64) if groups is None else groups
    return Network(*arrays, choices, finish, first, mask, groups is not None)


def with_own_scratch(network: Network) -> Network:
    return network._replace(scratch=aligned_zeros(len(network.scratch)))


def parameter_views(network: Network, sizes: list[int], flat: Floats) -> list[Floats]:
    """Views of `flat`, shaped and ordered like the parameters of the torch module."""
    views = []
    for level, (inputs, units) in zip(network.levels[1:-1], pairwise(sizes), strict=False):
        layer = flat[level[_WEIGHTS] :][: (level[_DEPTH] + 1) * level[_STRIDE]]
        layer = layer.reshape(-1, level[_STRIDE])
        views += [layer[:inputs, :units].T, layer[-1, :units]]
    outputs, stride = sizes[-1], network.levels[-2, _STRIDE]
    head, tail = np.split(flat[network.levels[-1, _WEIGHTS] :], [outputs * stride])
    views += [head.reshape(outputs, stride)[:, : sizes[-2]], tail[:outputs]]
    gaussians = (outputs - network.groups.sum()) * network.is_actor
    return [tail[outputs:][:gaussians], *views] if gaussians else views


def aligned_zeros(size: int) -> Floats:
    """Whole vectors of zeros, starting on a cache line."""
    memory = np.zeros(_padded(size) + LANES, np.float32)
    start = -memory.ctypes.data % (LANES * memory.itemsize) // memory.itemsize
    return memory[start : start + _padded(size)]


def _padded(size: int) -> int:
    return -(-size // LANES) * LANES


@inlined
def activations(network: Network, level: int) -> Matrix:
    start, stride = network.levels[level, _ACTIVATIONS], network.levels[level, _STRIDE]
    return Matrix(at(network.scratch, start), stride, 1)


@inlined
def outputs_of(network: Network) -> tuple[Pointer, int]:
    """A line of BLOCK numbers for each output, and how many outputs there are."""
    head = len(network.levels) - 1
    return activations(network, head).data, network.levels[head, _WIDTH]


@inlined
def spare_of(network: Network) -> Pointer:
    """Room for twice as many lines as there are outputs, and two more."""
    outputs, count = outputs_of(network)
    return at(outputs, count * BLOCK)


@inlined
def log_std_of(network: Network, flat: Floats) -> Pointer:
    return at(_head_bias(network, flat), outputs_of(network)[1])


@inlined
def _layer(network: Network, flat: Floats, level: int) -> Matrix:
    stride_level = level - 1 if level == len(network.levels) - 1 else level
    start, stride = network.levels[level, _WEIGHTS], network.levels[stride_level, _STRIDE]
    return Matrix(at(flat, start), stride, 1)


@inlined
def _head_bias(network: Network, flat: Floats) -> Pointer:
    head = _layer(network, flat, len(network.levels) - 1)
    return at(head.data, outputs_of(network)[1] * head.row_stride)


@inlined
def set_input(network: Network, row: int, observation: Pointer) -> None:
    inputs, numbers = activations(network, 0), network.normaliser
    target = at(inputs.data, row * inputs.row_stride)
    means, raw = at(numbers, network.first), at(observation, network.first)
    scales, limits = at(means, numbers.shape[1]), at(means, 2 * numbers.shape[1])
    for i in range(network.levels[1, _DEPTH]):
        target[i] = _normalised(raw[i], means[i], scales[i], limits[i])


@inlined
def apply_mask(network: Network, row: int, observation: Pointer) -> None:
    """After `forward`."""
    logits, mask = at(outputs_of(network)[0], row), at(observation, network.mask)
    line = 0
    for count in network.groups:
        for i in range(line, line + count):
            logits[i * BLOCK] = logits[i * BLOCK] if mask[i] > 0 else formulas.MASKED
        line += count


@helper
def forward(network: Network, rows: int) -> None:
    """From the inputs that `set_input` wrote to `outputs_of`."""
    head = len(network.levels) - 1
    for level in range(1, head):
        shape = (rows, network.levels[level, _DEPTH], network.levels[level, _WIDTH])
        inputs, weights = activations(network, level - 1), _layer(network, network.weights, level)
        matmul(inputs, weights, activations(network, level), shape, network.activation)

    inputs, width = activations(network, head - 1), network.levels[head - 1, _WIDTH]
    weights, bias = _layer(network, network.weights, head), _head_bias(network, network.weights)
    outputs, count = outputs_of(network)
    for output in range(count):
        unit = at(weights.data, output * weights.row_stride)
        for row in range(rows):
            features, sums = at(inputs.data, row * inputs.row_stride), zeros(LANES)
            for i in range(width // LANES):
                sums = sums + load(sums, features, i * LANES) * load(sums, unit, i * LANES)
            outputs[output * BLOCK + row] = total(sums) + bias[output]


@helper
def backward(network: Network, flipped: Floats, gradient: Floats, rows: int) -> None:
    """Add to `gradient`, given the loss's slope in place of each output, and zeros after the rows.

    Each layer's slopes overwrite its activations once the layer above has no more use for them.
    """
    head, finish = len(network.levels) - 1, network.activation + SLOPE
    outputs, count = outputs_of(network)
    grads = Matrix(outputs, 1, BLOCK)
    inputs, width = activations(network, head - 1), network.levels[head - 1, _WIDTH]
    matmul(transposed(grads), inputs, _layer(network, gradient, head), (count, rows, width), ADD)
    bias = _head_bias(network, gradient)
    for output in range(count):
        sums = zeros(LANES)
        for row in range(0, rows, LANES):
            sums = sums + load(sums, outputs, output * BLOCK + row)
        bias[output] += total(sums)
    if head > 1:
        matmul(grads, _layer(network, network.weights, head), inputs, (rows, count, width), finish)

    for level in range(head - 1, 0, -1):
        grads, inputs = activations(network, level), activations(network, level - 1)
        depth, width = network.levels[level, _DEPTH], network.levels[level, _WIDTH]
        layer = _layer(network, gradient, level)
        matmul(transposed(inputs), grads, layer, (depth, rows, width), ADD)
        _add_rows(grads, rows, width, at(layer.data, depth * layer.row_stride))
        if level > 1:
            matmul(grads, _flipped(network, flipped, level), inputs, (rows, width, depth), finish)


@inlined
def _add_rows(matrix: Matrix, rows: int, width: int, target: Pointer) -> None:
    for i in range(width // LANES):
        sums = load(zeros(LANES), target, i * LANES)
        for row in range(rows):
            sums = sums + load(sums, matrix.data, row * matrix.row_stride + i * LANES)
        store(sums, target, i * LANES)


def flipped_size(network: Network) -> int:
    return int(network.levels[2:-1, _WIDTH] @ network.levels[1:-2, _STRIDE])


@inlined
def _flipped(network: Network, flipped: Floats, level: int) -> Matrix:
    start = 0
    for earlier in range(2, level):
        start += network.levels[earlier, _WIDTH] * network.levels[earlier - 1, _STRIDE]
    return Matrix(at(flipped, start), network.levels[level - 1, _STRIDE], 1)


@helper
def flip(network: Network, flipped: Floats) -> None:
    """Copy the inner layers transposed, as `backward` reads them."""
    for level in range(2, len(network.levels) - 1):
        source, target = _layer(network, network.weights, level), _flipped(network, flipped, level)
        for row in range(0, network.levels[level, _DEPTH], LANES):
            for column in range(0, network.levels[level, _WIDTH], LANES):
                transpose_square(
                    at(source.data, row * source.row_stride + column),
                    source.row_stride,
                    at(target.data, column * target.row_stride + row),
                    target.row_stride,
                )
