"""A policy on its device, and the way there for arrays."""

from typing import Any

import torch
from torch import Tensor

from vecpg.policy.policy import Policy

_PINNED_NUMBERS = 1 << 23  # at a time, so that a large rollout is not held twice on the host


class Placement:
    """`numbers` is the device's copy of the observation normaliser's, and on the CPU those very
    numbers. `version` changes whenever the weights move, which makes recorded graphs stale."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy, self.device, self.version = policy, device, 0
        self.mean_scale_limit = policy.observation_normaliser.mean_scale_limit.to(device)
        self.rows_of_numbers = tuple(self.mean_scale_limit)
        self._addresses: list[int] = []
        self.enter()

    def enter(self) -> None:
        """Catch up with the policy, which a user or another learner may have moved."""
        self._move(self.device)
        if self.device.type != "cpu":
            self.mean_scale_limit.copy_(
                self.policy.observation_normaliser.mean_scale_limit, non_blocking=True
            )

    def leave(self) -> None:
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
        self.version += addresses != self._addresses
        self._addresses = addresses


def on_device(numbers: Any, device: torch.device) -> Tensor:
    """An array or a tensor as a tensor there, without a copy if it is there already."""
    tensor = torch.as_tensor(numbers)
    if tensor.device.type == device.type:
        return tensor
    return upload(tensor, torch.empty_like(tensor, device=device))


def upload(source: Tensor, target: Tensor) -> Tensor:
    """Through pinned memory, so that the host goes on while the copy is under way."""
    pairs = (own.reshape(-1).split(_PINNED_NUMBERS) for own in (source, target))
    for piece, place in zip(*pairs, strict=True):
        place.copy_(piece.pin_memory() if target.is_cuda else piece, non_blocking=True)
    return target
