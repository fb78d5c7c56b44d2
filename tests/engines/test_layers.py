"""The compiled layers against torch's, forward and backward, in a critic of any stack of them."""

import numpy as np
import pytest
import torch
from helpers import randomised
from torch import nn

from vecpg.engines.compiled import layers
from vecpg.engines.compiled.network import aligned_zeros, build_network, parameter_views
from vecpg.engines.compiled.training import Workspace, compute_gradient, compute_outputs
from vecpg.engines.interface import TOTALS, Batch, Objective

ACTIVATIONS = {None: nn.Identity, "tanh": nn.Tanh, "relu": nn.ReLU}


def dense(units, activation):
    """A function from the layer below to a compiled layer and the same as a torch module."""
    return lambda below: (
        layers.dense_layer(below, units, activation),
        nn.Sequential(nn.Linear(below.out_features, units), ACTIVATIONS[activation]()),
    )


STACKS = {
    "head alone": [],
    "linear": [dense(7, None), dense(40, None)],
    "tanh": [dense(33, "tanh"), dense(16, "tanh")],
    "relu": [dense(20, "relu"), dense(100, "relu")],
    "mixed": [dense(128, "relu"), dense(5, None), dense(256, "tanh"), dense(18, "relu")],
}


def build(features, hidden):
    """A compiled network and a torch module, with the same random weights."""
    stack, module = [layers.input_layer(features)], nn.Sequential()
    for make_layer in hidden:
        layer, torch_layer = make_layer(stack[-1])
        stack.append(layer)
        module.append(torch_layer)
    randomised(module.append(nn.Linear(stack[-1].out_features, 1)))
    identity = np.float32([[0], [1], [np.inf]]).repeat(features, 1)
    network = build_network([*stack, layers.head_layer(stack[-1], 1)], identity)
    views = parameter_views(network, network.weights)
    for view, parameter in zip(views, module.parameters(), strict=True):
        view[...] = parameter.numpy(force=True)
    return network, module


@pytest.mark.parametrize(("features", "size"), [(1, 1), (21, 7), (128, 2 * layers.BLOCK + 3)])
@pytest.mark.parametrize("stack", STACKS)
def test_outputs_and_gradients_equal_torchs(stack, features, size):
    network, module = build(features, STACKS[stack])
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((size, features), np.float32)
    targets = rng.standard_normal(size, np.float32)
    expected = module(torch.from_numpy(inputs))[:, 0]
    (0.5 * (expected - torch.from_numpy(targets)) ** 2).mean().backward()

    rows, outputs = np.arange(size, dtype=np.int32), np.zeros(size, np.float32)
    compute_outputs(network, inputs, rows, outputs[None])
    np.testing.assert_allclose(outputs, expected.detach(), atol=1e-5)

    transposes = aligned_zeros(network.layers.transposed_size.sum())
    gradient = aligned_zeros(len(network.weights))
    workspace = Workspace(
        network, transposes, gradient, np.zeros(TOTALS), np.zeros((2, 0, 0), np.float32)
    )
    unused = np.zeros(size, np.float32)
    batch = Batch(inputs, unused[:, None], unused, unused, targets, np.ones(size, bool))
    compute_gradient(workspace, batch, Objective(0.0, 0.0, 0.0), rows, 1 / size)
    for view, parameter in zip(
        parameter_views(network, gradient), module.parameters(), strict=True
    ):
        np.testing.assert_allclose(view, parameter.grad, rtol=1e-4, atol=2e-5)
        view[...] = 0
    assert not gradient.any(), "padding must get no gradient"
