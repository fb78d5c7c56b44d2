"""The convolutional network for one image of the observation."""

import math

import torch
from torch import Tensor, nn

from vecpg.envs.observations import ObservationPart

_MIN_SIDE_FOR_ATARI = 48


def as_channels_first(part: ObservationPart, pixels: Tensor) -> Tensor:
    """[B, C, H, W] in [0, 1], from [B, entries]."""
    frames = _frames(part, pixels).permute(0, 1, 4, 2, 3)
    return frames.flatten(1, 2).float() / _brightest(part)


class ImageEncoder(nn.Module):
    """The network of Mnih et al. (2015), or for small images a smaller one of the same kind.

    Its first layer has a kernel of twice its stride. So it equals a 2x2 convolution over patches
    of pixels, which has many channels and thereby suits the hardware far better.
    """

    def __init__(self, part: ObservationPart) -> None:
        super().__init__()
        self._part = part
        _, stack, height, width, colours = _frames(part, torch.zeros(1, part.entries)).shape
        is_large = min(height, width) >= _MIN_SIDE_FOR_ATARI
        self._patch, self.size = (4, 512) if is_large else (2, 128)
        shapes = [(stack * colours * self._patch**2, 32, 2, 1), (32, 64, 4 if is_large else 3, 2)]
        shapes += [(64, 64, 3, 1)] * is_large
        self.convolutions = nn.ModuleList(nn.Conv2d(*s, dtype=torch.float32) for s in shapes)
        sides = [height // self._patch, width // self._patch]
        for *_, kernel, stride in shapes:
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
        scale = 1 / _brightest(self._part)  # on the weights, which are fewer than the pixels
        for layer in self.convolutions:
            assert isinstance(layer, nn.Conv2d)
            hidden = nn.functional.conv2d(hidden, layer.weight * scale, layer.bias, layer.stride)
            hidden, scale = hidden.relu_(), 1.0
        features: Tensor = self.linear(hidden.permute(0, 2, 3, 1).flatten(1))
        return features.relu_()


def min_image_weights(part: ObservationPart) -> int:
    """A lower bound on those of its `ImageEncoder`, most of which are in the last layer."""
    assert part.image_axes
    return 32 * math.prod(part.space.shape[axis] for axis in part.image_axes)


def _frames(part: ObservationPart, pixels: Tensor) -> Tensor:
    """[B, stack, H, W, colours]."""
    assert part.image_axes
    shape, (height, width) = part.space.shape, part.image_axes
    around = math.prod(shape[:height]), math.prod(shape[width + 1 :])
    return pixels.reshape(-1, around[0], shape[height], shape[width], around[1])


def _brightest(part: ObservationPart) -> float:
    bound = max(float(part.space.high.max()), -float(part.space.low.min()))
    return bound if 0 < bound < 1e15 else 1.0
