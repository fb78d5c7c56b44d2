"""Keeping a policy on its device, and copying arrays there."""

import torch
from torch import Tensor

from vecpg.arrays import Array
from vecpg.policy.policy import Policy
from vecpg.policy.trunk import Inputs

_PINNED_ELEMENTS = 1 << 23  # at a time, so that a large rollout is not held twice on the host


class Placement:
    """Keeps a policy's weights on `device`, in torch's usual layout.

    `mean_scale_limit` is the observation normaliser's, or off the CPU a copy of it. `version`
    changes whenever the weights move in memory, which makes recorded graphs stale.
    """

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy, self.device = policy, device
        self.version = 0
        self.mean_scale_limit = policy.observation_normaliser.mean_scale_limit.to(device)
        self.normaliser_rows = tuple(self.mean_scale_limit)  # unpacked once, not at every step
        self._addresses: list[int] = []
        self.enter()

    def enter(self) -> None:
        """Bring the policy to the device. A user or another learner may have moved it."""
        self._move(self.device)
        if self.device.type != "cpu":
            normaliser = self.policy.observation_normaliser
            self.mean_scale_limit.copy_(normaliser.mean_scale_limit, non_blocking=True)

    def inputs(self, observations: Tensor, rows: Tensor | None = None) -> Inputs:
        """The networks' inputs for observations on the device, or for some rows of them."""
        if rows is not None:
            observations = observations.index_select(0, rows)
        return self.policy.inputs(observations, self.normaliser_rows)

    def leave(self) -> None:
        """Put the policy back on the CPU."""
        self.policy.zero_grad()
        self._move(torch.device("cpu"))

    def _move(self, device: torch.device) -> None:
        policy = self.policy
        if policy.device.type != device.type:
            policy.zero_grad()
            policy.to(device)
        for parameter in policy.parameters():
            if not parameter.is_contiguous():
                parameter.grad, parameter.data = None, parameter.data.contiguous()
        addresses = list(map(Tensor.data_ptr, policy.parameters()))
        if addresses != self._addresses:
            self.version += 1
        self._addresses = addresses


def on_device(array: Array, device: torch.device) -> Tensor:
    """An array or a tensor as a tensor on `device`, without a copy if it is there already."""
    tensor = torch.as_tensor(array)
    if tensor.device.type == device.type:
        return tensor
    return upload(tensor, torch.empty_like(tensor, device=device))


def upload(source: Tensor, target: Tensor) -> Tensor:
    """Copy into `target` through pinned memory, so that the host need not wait for the copy."""
    sources = source.reshape(-1).split(_PINNED_ELEMENTS)
    targets = target.reshape(-1).split(_PINNED_ELEMENTS)
    for piece, destination in zip(sources, targets, strict=True):
        destination.copy_(piece.pin_memory() if target.is_cuda else piece, non_blocking=True)
    return target
