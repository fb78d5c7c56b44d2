"""The convolutional encoder."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import vecpg
from vecpg.policy.images import as_channels_first


# Each entry is a space and two of its members: the cues, or the right answers to them.
@pytest.mark.parametrize("shape", [(4, 84, 84), (50, 61, 3), (17, 16)])
def test_the_first_layer_is_a_plain_strided_convolution(shape):
    policy = vecpg.Policy(Box(0, 255, shape, np.uint8), Discrete(2))
    (encoder,), (part,) = policy.trunk.images, policy.observation_codec.images
    pixels = torch.randint(256, (3, part.entries), dtype=torch.uint8)
    image, (first, *others) = as_channels_first(part, pixels), encoder.convolutions
    stride = 4 if min(image.shape[2:]) >= 48 else 2
    order = "oyxcij->ociyjx" if shape[-1] == 3 else "ocyxij->ociyjx"
    sizes = [image.shape[1] if axis == "c" else stride for axis in order[1:4]]
    kernel = torch.einsum(order, first.weight.reshape(32, *sizes, 2, 2))
    kernel = kernel.reshape(32, -1, 2 * stride, 2 * stride)
    hidden = nn.functional.conv2d(image, kernel, first.bias, stride).relu()
    for layer in others:
        hidden = layer(hidden).relu()
    expected = encoder.linear(hidden.permute(0, 2, 3, 1).flatten(1)).relu()
    assert expected.max() > 0.01
    torch.testing.assert_close(encoder(pixels), expected, atol=1e-4, rtol=1e-4)
