"""The learner's work on a device: static shapes, flags for valid rows, and one read per update."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vecpg import returns
from vecpg.algorithms.host_backend import HostBackend
from vecpg.algorithms.minibatches import MinibatchPlanner
from vecpg.algorithms.running_statistics import TensorMoments
from vecpg.config.options import Config
from vecpg.engines.torch.engine import TorchEngine
from vecpg.engines.torch.placement import on_device
from vecpg.policy.networks import Normaliser
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import RolloutBuffer, flat
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.system.distributed import ProcessGroup


class DeviceBackend(HostBackend):
    """The policy's statistics have copies on the device, which `read` brings back."""

    moments_kind = TensorMoments

    def __init__(
        self,
        policy: Policy,
        config: Config,
        engine: TorchEngine,
        planner: MinibatchPlanner,
        process_group: ProcessGroup,
    ) -> None:
        self._policy, self._placement, self._device = policy, engine.placement, engine.device
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._mirror: DeviceBuffer | None = None
        super().__init__(policy, config, engine, planner, process_group)

    def _held(self, normaliser: Normaliser) -> tuple[Any, Any]:
        is_input = normaliser is self._policy.observation_normaliser
        numbers = (
            self._placement.mean_scale_limit
            if is_input
            else normaliser.mean_scale_limit.to(self._device)
        )
        held = normaliser.moments.to(self._device), numbers
        self._copies += zip((normaliser.moments, normaliser.mean_scale_limit), held, strict=True)
        return held

    def open(self, buffer: RolloutBuffer) -> RolloutBuffer:
        self.count = math.inf  # not known without a read
        if not isinstance(buffer, DeviceBuffer):
            super().open(buffer)
            if not self._mirror or self._mirror.valid.shape != buffer.valid.shape:
                steps, envs = buffer.num_steps, buffer.num_envs
                self._mirror = DeviceBuffer(self._policy, steps, envs, self._device)
            buffer = self._mirror.copied_from(buffer)
        self._placement.enter()
        for own, copy in self._copies:
            copy.copy_(own, non_blocking=True)
        self.valid = buffer.valid.reshape(-1)
        return buffer

    def outputs(self, buffer: RolloutBuffer) -> Any:
        outputs = self._outputs(flat(buffer.observations), None)
        needed = torch.cat([self.valid, self.valid.new_ones(buffer.num_envs)])
        return outputs.where(needed, 0)

    def final_outputs(self, buffer: RolloutBuffer) -> Any:
        rows, observations = buffer.finals
        outputs = self._outputs(observations, None)
        if rows is not None:
            every = outputs.new_zeros(len(self.valid))
            outputs = every.index_copy_(0, on_device(rows, self._device), outputs)
        return outputs.reshape(buffer.valid.shape)

    def _outputs(self, observations: Any, rows: Any) -> Any:
        outputs = observations.new_empty(len(observations))
        self._engine.values(observations, None, outputs)
        return outputs

    def shifts(self, buffer: RolloutBuffer, values: Any, finals: Any) -> Sequence[Any]:
        gamma, timed_out = self._config.gamma, buffer.truncated > buffer.terminated
        stops = buffer.terminated | buffer.truncated | ~buffer.valid
        # A change of a last target reaches the earlier ones as a reward would.
        traces = (
            returns.discounted_returns(
                change, change * 0, stops, stops, gamma * self._config.gae_lambda
            )
            for own in (finals, values[:-1] - finals)
            for change in [(gamma * own).where(timed_out, 0)]
        )
        return [trace.double().square().sum() for trace in traces]

    def _starts(self, buffer: RolloutBuffer, span: int) -> Any:
        rows = torch.arange(len(self.valid), device=self._device)
        return rows.reshape(buffer.valid.shape)[::span].flatten()

    def read(self, sums: Sequence[Any], common: Sequence[Any]) -> list[float]:
        table = torch.stack([self._number(own) for own in (*sums, *common)])
        self._process_group.all_reduce(table[: len(sums)])
        parts = [table, *(copy.flatten() for _, copy in self._copies)]
        figures, *statistics = torch.cat(parts).cpu().split([len(part) for part in parts])
        for (own, _), new in zip(self._copies, statistics, strict=True):
            own.copy_(new.view_as(own))
        return figures.tolist()

    def _number(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.double()
        return torch.full((), value, dtype=torch.float64, device=self._device)
