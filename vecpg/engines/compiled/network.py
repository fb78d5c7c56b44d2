"""A stack of layers in one flat vector of weights, and its passes over a block of rows."""

from typing import Annotated, NamedTuple

import numba
import numpy as np

from vecpg import formulas
from vecpg.engines.compiled import layers
from vecpg.engines.compiled.layers import BLOCK, DENSE, HEAD, Layer, padded
from vecpg.kernels.jit import Floats, Floats2D, Ints, helper, inlined, macro
from vecpg.kernels.simd import LANES, Pointer, at

_LAYER_RECORD = np.dtype([(field, np.int64) for field in Layer._fields], align=True)
LayerRecords = Annotated[np.recarray, numba.from_dtype(_LAYER_RECORD)[::1]]

_normalised = inlined(formulas.normalised)


class Network(NamedTuple):
    layers: LayerRecords  # the input first, the head last
    weights: Floats
    scratch: Floats  # one block's activations; each thread has its own
    normaliser: Floats2D  # rows: mean, scale and limit of each column of an observation
    choice_sizes: Ints  # an actor's first outputs are the logits of choices of these sizes
    input_start: int  # the column of an observation where this network's inputs start
    mask_start: int  # the column where the action mask starts, or -1
    is_actor: bool


def mlp_layers(sizes: list[int], activation: str) -> list[Layer]:
    """The layers of an MLP. `sizes` counts its inputs, each hidden layer's units, its outputs."""
    stack = [layers.input_layer(sizes[0])]
    for units in sizes[1:-1]:
        stack.append(layers.dense_layer(stack[-1], units, activation))
    return [*stack, layers.head_layer(stack[-1], sizes[-1])]


def build_network(
    stack: list[Layer],
    normaliser: Floats2D,
    input_start: int = 0,
    choice_sizes: Ints | None = None,
    mask_start: int = -1,
) -> Network:
    """A network of these layers, with weights of zero. With `choice_sizes`, it is an actor."""
    records = np.array(stack, _LAYER_RECORD).view(np.recarray)
    records["scratch_start"][1:] = records.scratch_size[:-1].cumsum()
    records["weights_start"][1:] = records.weights_size[:-1].cumsum()
    records["transposed_start"][1:] = records.transposed_size[:-1].cumsum()
    return Network(
        records,
        weights=aligned_zeros(records.weights_size.sum()),
        scratch=aligned_zeros(records.scratch_size.sum()),
        normaliser=normaliser,
        choice_sizes=np.zeros(0, np.int64) if choice_sizes is None else choice_sizes,
        input_start=input_start,
        mask_start=mask_start,
        is_actor=choice_sizes is not None,
    )


def with_new_scratch(network: Network) -> Network:
    """The same network and weights, for use on another thread."""
    return network._replace(scratch=aligned_zeros(len(network.scratch)))


def layers_of(network: Network) -> list[Layer]:
    return [Layer(*fields) for fields in network.layers.tolist()]


def parameter_views(network: Network, flat: Floats) -> list[Floats]:
    """Views of `flat`, shaped and ordered like the parameters of the torch module."""
    stack, views = layers_of(network), []
    if network.is_actor and (gaussians := stack[-1].out_features - network.choice_sizes.sum()):
        views.append(layers.head_log_std_view(stack[-1], flat, int(gaussians)))
    for layer in stack:
        if layer.weights_size:
            weights = flat[layer.weights_start :][: layer.weights_size]
            views += layers.PARAMETER_VIEWS[layer.kind](layer, weights)
    return views


def aligned_zeros(size: int) -> Floats:
    """Whole vectors of zeros, starting on a cache line."""
    memory = np.zeros(padded(size) + LANES, np.float32)
    start = -memory.ctypes.data % (LANES * memory.itemsize) // memory.itemsize
    return memory[start : start + padded(size)]


@inlined
def set_input(network: Network, row: int, observation: Pointer) -> None:
    """Normalise an observation into one row of the block."""
    layer, columns = network.layers[0], network.normaliser.shape[1]
    inputs = at(network.scratch, layer.scratch_start + row * layer.stride)
    raw, means = at(observation, network.input_start), at(network.normaliser, network.input_start)
    scales, limits = at(means, columns), at(means, 2 * columns)
    for i in range(layer.in_features):
        inputs[i] = _normalised(raw[i], means[i], scales[i], limits[i])


@inlined
def apply_mask(network: Network, row: int, observation: Pointer) -> None:
    """Replace one row's logits of forbidden actions, after `forward`."""
    logits = at(layers.head_outputs(network.layers[-1], network.scratch), row)
    mask, start = at(observation, network.mask_start), 0
    for options in network.choice_sizes:
        for i in range(start, start + options):
            logits[i * BLOCK] = logits[i * BLOCK] if mask[i] > 0 else formulas.MASKED
        start += options


@helper
def forward(network: Network, rows: int) -> None:
    """Compute the head's outputs from the inputs that `set_input` wrote."""
    for index in range(1, len(network.layers)):
        layer, below = network.layers[index], network.layers[index - 1]
        if layer.kind == DENSE:
            layers.dense_forward(layer, below, network.scratch, network.weights, rows)
        elif layer.kind == HEAD:
            layers.head_forward(layer, below, network.scratch, network.weights, rows)


@macro
def transpose_weights(network: Network, transposes: Floats) -> None:
    """Make the transposed copies that `backward` reads. Call it after each change of weights."""
    for index in range(2, len(network.layers)):  # the first layer passes no gradients down
        layer, below = network.layers[index], network.layers[index - 1]
        if layer.kind == DENSE:
            layers.dense_transpose(layer, below, network.weights, transposes)


@helper
def backward(network: Network, transposes: Floats, gradient: Floats, rows: int) -> None:
    """Add to `gradient`, given the loss's gradients in place of the head's outputs."""
    for index in range(len(network.layers) - 1, 0, -1):
        layer, below = network.layers[index], network.layers[index - 1]
        if layer.kind == DENSE:
            layers.dense_backward(layer, below, network.scratch, transposes, gradient, rows)
        elif layer.kind == HEAD:
            layers.head_backward(layer, below, network.scratch, network.weights, gradient, rows)
