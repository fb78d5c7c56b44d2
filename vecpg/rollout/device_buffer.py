"""A rollout buffer of torch tensors."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vecpg.engines.torch.placement import on_device, upload
from vecpg.envs.observations import Origin
from vecpg.envs.tensors import torch_dtype
from vecpg.errors import EnvError, InputError
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import ARRAYS, Allocate, FinalObservations, RolloutBuffer


class DeviceBuffer(RolloutBuffer):
    """A `RolloutBuffer` of tensors, for envs that live on a device.

    Envs on a device give a final observation for every row, and `finals.rows` is then None:
    picking out those of the timeouts would mean waiting for the device.

    Args:
        policy: The policy whose spaces, masks, memory and time left the rows have room for.
        num_steps: Steps per env in a rollout.
        num_envs: The number of envs.
        device: Where the tensors are.
    """

    def __init__(
        self, policy: Policy, num_steps: int, num_envs: int, device: torch.device | str
    ) -> None:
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
        self.origin = np.zeros(self.observation_codec.num_features)  # it changes on the host
        no_observations = self.zeros((0, self.observation_codec.size), np.float32)
        self.finals = self.finals._replace(observations=no_observations)
        self.finals_error: EnvError | None = None  # set by whoever fills the buffer

    def zeros(self, shape: tuple[int, ...], dtype: type) -> Tensor:
        try:
            return torch.zeros(shape, dtype=torch_dtype(dtype), device=self.device)
        except torch.OutOfMemoryError:
            raise InputError(
                f"the rollout does not fit on {self.device}. Lower --num-steps or --num-envs."
            ) from None

    def draw_noise(self, rng: np.random.Generator) -> None:
        choices, seed = len(self.action_codec.choice_sizes), int(rng.integers(2**63))
        generator = None
        if self.device.type != "meta":
            generator = torch.Generator(self.device).manual_seed(seed)
        self.actions[..., :choices].uniform_(generator=generator)
        self.actions[..., choices:].normal_(generator=generator)

    def copied_from(self, host: RolloutBuffer) -> DeviceBuffer:
        for name in ARRAYS:
            upload(torch.from_numpy(getattr(host, name)), getattr(self, name))
        self.finals = FinalObservations(
            host.finals.rows, on_device(host.finals.observations, self.device)
        )
        timed_out = host.truncated > host.terminated
        self.finals_error = host.final_observation_error(timed_out)
        return self

    def final_observation_error(self, timed_out: object) -> EnvError | None:
        return self.finals_error

    def _join_finals(self, parts: Sequence[Self], first_rows: list[int]) -> None:
        self.finals_error = next(filter(None, (part.finals_error for part in parts)), None)
        shape = self.num_steps * self.num_envs, self.observation_codec.size
        self.finals = FinalObservations(None, self.zeros(shape, np.float32))
        for part, first in zip(parts, first_rows, strict=True):
            observations = part.finals.observations
            self.finals.observations[first : first + len(observations)] = observations

    def _shift_features(self, shift: Origin) -> None:
        tensor = on_device(shift, self.device)
        self.observations[..., : len(shift)] += tensor
        if self.finals.observations._base is not self.observations:  # a view in next-step mode
            self.finals.observations[:, : len(shift)] += tensor

    def _require_room(self, floats_per_row: int) -> None:
        if self.device.type == "cpu":
            super()._require_room(floats_per_row)
