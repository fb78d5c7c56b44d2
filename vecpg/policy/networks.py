"""The actor's and the critic's torch modules, and the normalisers of observations and values."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from vecpg.errors import InputError

# Beyond this many standard deviations from its origin, float32 starts to blur a feature.
_MAX_DISTANCE = 4096
_COUNT, _MEAN, _VARIANCE = range(3)  # the rows of a normaliser's moments


class Network(nn.Module):
    """An actor or a critic. An actor of continuous actions also has their `log_std`."""

    log_std: Tensor | None

    def __init__(self, num_continuous: int) -> None:
        super().__init__()
        log_std = nn.Parameter(torch.zeros(num_continuous, dtype=torch.float32))
        self.register_parameter("log_std", log_std if num_continuous else None)

    @property
    def head(self) -> nn.Linear:
        raise NotImplementedError

    @property
    def is_new(self) -> bool:
        """Whether its head is still all zeros, so that it ignores its input."""
        return not self.head.weight.any()

    @torch.no_grad()
    def rescale(self, factor: Tensor | float, shift: Tensor | float) -> None:
        """Make each output `factor` times what it was, plus `shift`."""
        self.head.weight.mul_(factor)
        self.head.bias.mul_(factor).add_(shift)


class MLP(Network):
    """Orthogonal hidden layers under a head of zeros.

    A new network therefore ignores its input, so the first rollout can set the normaliser's
    statistics and still be on-policy, and a new critic adds no noise to the targets.
    """

    def __init__(
        self, sizes: list[int], activation: str, num_continuous: int, initialise: bool
    ) -> None:
        super().__init__(num_continuous)
        self.sizes = sizes
        self.activation = {"tanh": _tanh, "relu": torch.relu}[activation]
        # A plain list is faster to index than a ModuleList, and has a type.
        self.linear_layers = [nn.Linear(*shape, dtype=torch.float32) for shape in pairwise(sizes)]
        self.layers = nn.ModuleList(self.linear_layers)
        if not initialise:
            return
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        for layer in self.linear_layers[:-1]:
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            # Without biases a tanh network is an odd function, and slow to learn an even one.
            nn.init.uniform_(layer.bias, -0.3, 0.3)

    @property
    def head(self) -> nn.Linear:
        return self.linear_layers[-1]

    def forward(self, features: Tensor) -> Tensor:
        *hidden, head = self.linear_layers
        for layer in hidden:
            features = self.activation(nn.functional.linear(features, layer.weight, layer.bias))
        return nn.functional.linear(features, head.weight, head.bias)

    def trace(self, features: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """A forward pass that returns each layer's input, and its output before the activation."""
        inputs, outputs = [features], [self.linear_layers[0](features)]
        for layer in self.linear_layers[1:]:
            inputs.append(self.activation(outputs[-1]))
            outputs.append(layer(inputs[-1]))
        return inputs, outputs


def _tanh(x: Tensor) -> Tensor:
    """For large batches without gradients this uses NumPy's, which is several times as fast."""
    if torch.is_inference_mode_enabled() and x.is_cpu and x.numel() > 1024:
        array = x.numpy()
        np.tanh(array, out=array)
        return x
    return x.tanh()


class UserNetwork(Network):
    """A user's actor or critic. A critic gets a 1x1 linear head, for `rescale` to change."""

    def __init__(self, module: nn.Module, role: str, outputs: int, num_continuous: int) -> None:
        super().__init__(num_continuous)
        self.module, self._role, self._outputs = module, role, outputs
        self.scale = nn.Linear(1, 1, dtype=torch.float32) if role == "critic" else None
        if self.scale:
            nn.init.ones_(self.scale.weight)
            nn.init.zeros_(self.scale.bias)

    @property
    def head(self) -> nn.Linear:
        assert self.scale
        return self.scale

    @property
    def is_new(self) -> bool:
        return False

    def forward(self, inputs: object) -> Tensor:
        outputs: Tensor = self.module(inputs)
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else None
        row_shapes = [(1,), ()] if self._outputs == 1 else [(self._outputs,)]
        if not shape or shape[1:] not in row_shapes:
            raise InputError(
                f"the {self._role} must return a tensor of shape [batch, {self._outputs}]; got "
                f"{shape or type(outputs).__name__}"
            )
        outputs = outputs.reshape(-1, self._outputs)
        return self.scale(outputs) if self.scale else outputs


class Normaliser(nn.Module):
    """Stores each feature's running statistics, and the transform derived from them.

    The rows of `moments` are count, mean and variance. Those of `mean_scale_limit` are the
    arguments of `formulas.normalised`, which start as the identity. The learner updates both.
    """

    moments: Tensor
    numbers: Tensor  # the key of `mean_scale_limit` in stored policies

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, size, dtype=torch.float64))
        identity = torch.tensor([[0.0], [1.0], [math.inf]], dtype=torch.float32)
        self.register_buffer("numbers", identity.repeat(1, size))

    @property
    def mean_scale_limit(self) -> Tensor:
        return self.numbers

    @property
    def is_empty(self) -> bool:
        return not self.moments.numpy()[_COUNT].any()

    def _apply(self, *_: object, **__: object) -> Self:
        """Ignore `.to()` and its like, because a learner holds NumPy views of the buffers."""
        return self


class ObservationNormaliser(Normaliser):
    """A normaliser whose features are measured from an `origin`.

    The origin is subtracted in float64, before an observation is stored as float32. That keeps the
    precision of a feature that is far from zero, such as a timestamp.
    """

    origin: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("origin", torch.zeros(size, dtype=torch.float64))

    def guess_origin(self, features: np.ndarray, high_precision: np.ndarray) -> None:
        """Set the origin from the first observations, so that the first rollout is not rounded."""
        median = np.median(np.nan_to_num(features, posinf=0, neginf=0).astype(float), 0)
        self.origin.numpy()[:] = np.where(high_precision & (abs(median) > _MAX_DISTANCE), median, 0)

    def recentre(self, high_precision: np.ndarray) -> None:
        """Move the origin to the mean of each high-precision feature that is far from it."""
        moments = self.moments.numpy()
        mean, variance = moments[_MEAN], moments[_VARIANCE]
        is_far = high_precision & (mean**2 > _MAX_DISTANCE**2 * variance + 1e-12)
        if np.count_nonzero(is_far):
            was_rounded = is_far & (mean**2 > 1e12 * variance)
            self.origin.numpy()[is_far] += mean[is_far]
            mean[is_far] = self.mean_scale_limit.numpy()[0, is_far] = 0
            # Statistics of rounded values are dropped. A count of 0 would mean "never normalised".
            moments[_COUNT, was_rounded] = 1e-30
            variance[was_rounded] = 0

    def drop_origin(self, selected: np.ndarray) -> None:
        """Set the origin of the selected features to zero, and add it to their mean instead."""
        shift = np.where(selected, self.origin.numpy(), 0)
        self.moments.numpy()[_MEAN] += shift
        self.mean_scale_limit.numpy()[0] += shift
        self.origin.numpy()[selected] = 0


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Limit torch to `count` threads inside the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
