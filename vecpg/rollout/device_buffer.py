"""A rollout buffer of torch tensors."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from vecpg.engines.torch.placement import on_device, upload
from vecpg.envs.tensors import torch_dtype
from vecpg.errors import EnvError, InputError
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import ARRAYS, Allocate, FinalObservations, RolloutBuffer


class DeviceBuffer(RolloutBuffer):
    """For envs that live on `device`, or as the copy there of a buffer on the host.

    Envs on a device give a final observation for every row, and `finals.rows` is then None:
    picking out those of the timeouts would mean waiting for the device.
    """

    def __init__(self, policy: Policy, num_steps: int, num_envs: int, device: Any) -> None:
        self.device = torch.device(device)
        spaces = policy.observation_space, policy.action_space
        super().__init__(
            num_steps,
            num_envs,
            *spaces,
            allocate=self.zeros,
            observation_codec=policy.observation_codec,
        )

    def _make_arrays(self, num_steps: int, allocate: Allocate) -> None:
        super()._make_arrays(num_steps, allocate)
        self.origin = np.zeros(self.observation_codec.features)  # it changes on the host
        self.finals = FinalObservations(
            self.finals.rows, self.zeros((0, self.observation_codec.size), "f")
        )
        self.fault: EnvError | None = None

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        try:
            return torch.zeros(shape, dtype=torch_dtype(dtype), device=self.device)
        except torch.OutOfMemoryError:
            raise InputError(
                f"the rollout does not fit on {self.device}. Lower --num-steps or --num-envs."
            ) from None

    def copied_from(self, host: RolloutBuffer) -> "DeviceBuffer":
        for name in ARRAYS:
            upload(torch.from_numpy(getattr(host, name)), getattr(self, name))
        self.finals = FinalObservations(
            host.finals.rows, on_device(host.finals.observations, self.device)
        )
        self.fault = host.fault_in_finals(host.truncated > host.terminated)
        return self

    def fault_in_finals(self, timed_out: Any) -> EnvError | None:
        return self.fault

    def _join_finals(self, parts: Sequence[Self], first_rows: list[int]) -> None:
        self.fault = next(filter(None, (part.fault for part in parts)), None)
        shape = self.num_steps * self.num_envs, self.observation_codec.size
        self.finals = FinalObservations(None, self.zeros(shape, np.float32))
        for part, first in zip(parts, first_rows, strict=True):
            observations = part.finals.observations
            self.finals.observations[first : first + len(observations)] = observations

    def _like_rows(self, array: Any) -> Any:
        return on_device(array, self.device)

    def _owns_finals(self) -> bool:
        """In next-step mode they are a view of the observations."""
        return self.finals.observations._base is not self.observations

    def _require_room(self, numbers_per_row: int) -> None:
        if self.device.type == "cpu":
            super()._require_room(numbers_per_row)
