"""The actor's and the critic's torch modules, and the statistics that scale their numbers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vecpg.errors import InputError

_FAR = 4096  # standard deviations from its origin, where float32 starts to blur a feature


class Network(nn.Module):
    """An actor or a critic. An actor of continuous actions also has their `log_std`."""

    log_std: Tensor | None

    def __init__(self, gaussians: int) -> None:
        super().__init__()
        log_std = nn.Parameter(torch.zeros(gaussians, dtype=torch.float32)) if gaussians else None
        self.register_parameter("log_std", log_std)

    @property
    def head(self) -> nn.Linear:
        raise NotImplementedError

    @property
    def is_new(self) -> bool:
        """Whether it ignores its input."""
        return not self.head.weight.any()

    @torch.no_grad()
    def rescale(self, factor: Any, shift: Any) -> None:
        """Make each output `factor` times what it was, plus `shift`."""
        self.head.weight.mul_(factor)
        self.head.bias.mul_(factor).add_(shift)


class MLP(Network):
    """Orthogonal hidden layers under a head of zeros.

    A new network therefore ignores its input, so the first rollout can set the normaliser's
    statistics and still be on-policy, and a new critic adds no noise of its own to the targets.
    """

    def __init__(
        self, sizes: Sequence[int], activation: str, gaussians: int = 0, initialise: bool = True
    ) -> None:
        super().__init__(gaussians)
        self.sizes = list(sizes)
        self.activation = {"tanh": _tanh, "relu": torch.relu}[activation]
        self._linear = [nn.Linear(*shape, dtype=torch.float32) for shape in pairwise(sizes)]
        self.layers = nn.ModuleList(self._linear)
        if not initialise:
            return
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        for layer in self._linear[:-1]:
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            # Without biases a tanh network is an odd function, and slow to learn an even one.
            nn.init.uniform_(layer.bias, -0.3, 0.3)

    @property
    def head(self) -> nn.Linear:
        return self._linear[-1]

    def forward(self, features: Tensor) -> Tensor:
        *hidden, head = self._linear
        for layer in hidden:
            features = self.activation(nn.functional.linear(features, layer.weight, layer.bias))
        return nn.functional.linear(features, head.weight, head.bias)


def _tanh(sums: Tensor) -> Tensor:
    if not (torch.is_inference_mode_enabled() and sums.is_cpu and sums.numel() > 1024):
        return sums.tanh()
    np.tanh(array := sums.numpy(), out=array)  # several times as fast as torch's
    return sums


class UserNetwork(Network):
    """A user's module. As a critic it gets a last layer, which can follow the targets' scale."""

    def __init__(self, module: nn.Module, role: str, outputs: int, gaussians: int = 0) -> None:
        super().__init__(gaussians)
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

    def forward(self, inputs: Any) -> Tensor:
        outputs: Tensor = self.module(inputs)
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else None
        if not shape or shape[1:] not in [(self._outputs,), *[()] * (self._outputs == 1)]:
            raise InputError(
                f"the {self._role} must return a tensor of shape [batch, {self._outputs}]; got "
                f"{shape or type(outputs).__name__}"
            )
        outputs = outputs.reshape(-1, self._outputs)
        return self.scale(outputs) if self.scale else outputs


class Normaliser(nn.Module):
    """Stores running statistics per feature, and the numbers derived from them.

    `moments` has the rows count, mean and variance; `numbers` has mean, scale and limit, for
    `formulas.normalised`. It starts as the identity.
    """

    moments: Tensor
    numbers: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, size, dtype=torch.float64))
        self.register_buffer(
            "numbers", torch.tensor([[0.0], [1.0], [math.inf]]).float().repeat(1, size)
        )

    @property
    def mean_scale_limit(self) -> Tensor:
        return self.numbers  # its key in stored policies

    @property
    def is_empty(self) -> bool:
        return not self.moments.numpy()[0].any()

    def _apply(self, *_: Any, **__: Any) -> Self:
        """Stay put when the policy is moved or cast: a learner holds NumPy views of these."""
        return self


class ObservationNormaliser(Normaliser):
    """Its statistics are of distances from `origin`, which is subtracted in float64."""

    origin: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("origin", torch.zeros(size, dtype=torch.float64))

    def guess_origin(
        self, features: NDArray[np.float32], high_precision: NDArray[np.bool_]
    ) -> None:
        """From the first observations, so that not even the first rollout is rounded."""
        middle = np.median(np.nan_to_num(features, posinf=0, neginf=0).astype(float), 0)
        self.origin.numpy()[:] = np.where(high_precision & (abs(middle) > _FAR), middle, 0)

    def recentre(self, high_precision: NDArray[np.bool_]) -> None:
        """Move the origin to the mean of each high-precision feature that is far from it."""
        moments = self.moments.numpy()
        is_far = high_precision & (moments[1] ** 2 > _FAR**2 * moments[2] + 1e-12)
        if np.count_nonzero(is_far):
            was_rounded = is_far & (moments[1] ** 2 > 1e12 * moments[2])
            self.origin.numpy()[is_far] += moments[1, is_far]
            moments[1, is_far] = self.mean_scale_limit.numpy()[0, is_far] = 0
            # Statistics of rounded values are dropped. A count of 0 would mean "never normalised".
            moments[0, was_rounded], moments[2, was_rounded] = 1e-30, 0

    def drop_origin(self, features: NDArray[np.bool_]) -> None:
        """Fold it into the mean, for features that are now stored as they are."""
        shift = np.where(features, self.origin.numpy(), 0)
        self.moments.numpy()[1] += shift
        self.mean_scale_limit.numpy()[0] += shift
        self.origin.numpy()[features] = 0


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Hold torch to `count` threads, and give the caller's setting back."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
