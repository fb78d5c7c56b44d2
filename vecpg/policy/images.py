"""The convolutional network for one image of the observation."""

import math

import torch
from torch import Tensor, nn

from vecpg.envs.observations import ObservationPart

_MIN_SIDE_FOR_NATURE_CNN = 48


def as_channels_first(part: ObservationPart, pixels: Tensor) -> Tensor:
    """Flat pixels as [B, C, H, W], scaled to at most 1."""
    frames = _frames(part, pixels).permute(0, 1, 4, 2, 3)
    return frames.flatten(1, 2).float() / _max_pixel_value(part)


class ImageEncoder(nn.Module):
    """The network of Mnih et al. (2015), or for small images a smaller one of the same kind.

    The first layer's kernel is twice its stride, so it is computed as a 2x2 convolution over
    patches of pixels. That has many input channels, which suits the hardware far better.
    """

    def __init__(self, part: ObservationPart) -> None:
        super().__init__()
        self._part = part
        _, stack, height, width, colours = _frames(part, torch.zeros(1, part.entries)).shape
        # Each layer is (input channels, output channels, kernel, stride).
        if min(height, width) >= _MIN_SIDE_FOR_NATURE_CNN:
            self._patch, self.size = 4, 512
            later_layers = [(32, 64, 4, 2), (64, 64, 3, 1)]
        else:
            self._patch, self.size = 2, 128
            later_layers = [(32, 64, 3, 2)]
        layers = [(stack * colours * self._patch**2, 32, 2, 1), *later_layers]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(*layer, dtype=torch.float32) for layer in layers
        )
        sides = [height // self._patch, width // self._patch]
        for *_, kernel, stride in layers:
            sides = [(side - kernel) // stride + 1 for side in sides]
        self.linear = nn.Linear(64 * math.prod(sides), self.size, dtype=torch.float32)
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.orthogonal_(parameter, math.sqrt(2))
            else:
                nn.init.zeros_(parameter)

    def forward(self, pixels: Tensor) -> Tensor:
        frames, patch = _frames(self._part, pixels), self._patch
        _, stack, height, width, colours = frames.shape
        rows, columns = height // patch, width // patch
        frames = frames[:, :, : rows * patch, : columns * patch]
        patches = frames.reshape(-1, stack, rows, patch, columns, patch * colours)
        patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3)
        hidden = patches.float().permute(0, 3, 1, 2)  # channels stay last in memory
        scale = 1 / _max_pixel_value(self._part)  # applied to the weights, which are fewer
        for layer in self.convolutions:
            assert isinstance(layer, nn.Conv2d)
            hidden = nn.functional.conv2d(hidden, layer.weight * scale, layer.bias, layer.stride)
            hidden, scale = hidden.relu_(), 1.0
        return self.linear(hidden.permute(0, 2, 3, 1).flatten(1)).relu_()


def min_image_weights(part: ObservationPart) -> int:
    """A lower bound on the number of weights in this part's `ImageEncoder`."""
    assert part.image_axes
    return 32 * math.prod(part.space.shape[axis] for axis in part.image_axes)


def _frames(part: ObservationPart, pixels: Tensor) -> Tensor:
    """Flat pixels as [B, stack, H, W, colours]."""
    assert part.image_axes
    shape = part.space.shape
    height_axis, width_axis = part.image_axes
    stack, colours = math.prod(shape[:height_axis]), math.prod(shape[width_axis + 1 :])
    return pixels.reshape(-1, stack, shape[height_axis], shape[width_axis], colours)


def _max_pixel_value(part: ObservationPart) -> float:
    """The largest magnitude in the space, or 1 if it is unbounded."""
    bound = max(float(part.space.high.max()), -float(part.space.low.min()))
    return bound if 0 < bound < 1e15 else 1.0
