"""The backend for a device: static shapes, flags for valid rows, and one read per update."""

import math

import torch
from torch import Tensor

from vecpg.algorithms.backend import Backend, Variances
from vecpg.algorithms.running_statistics import TensorMoments
from vecpg.algorithms.timeout_bias import Scalar, ShiftSquares
from vecpg.engines.interface import TOTALS
from vecpg.engines.torch.engine import TorchEngine
from vecpg.engines.torch.placement import on_device
from vecpg.kernels.jit import Flags
from vecpg.policy.networks import Normaliser
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import RolloutBuffer, flat
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.system.distributed import ProcessGroup


class DeviceBackend(Backend[Tensor]):
    """The normalisers have copies on the device, which are read back as an update finishes."""

    _engine: TorchEngine

    def __init__(self, policy: Policy, engine: TorchEngine, process_group: ProcessGroup) -> None:
        self._policy, self._placement, self._device = policy, engine.placement, engine.device
        self._statistics: list[tuple[Tensor, Tensor]] = []  # each on the host and on the device
        self._mirror: DeviceBuffer | None = None  # for rollouts that were collected on the host
        super().__init__(policy, engine, process_group)

    def begin_update(self, buffer: RolloutBuffer) -> RolloutBuffer:
        if isinstance(buffer, DeviceBuffer):
            self.num_valid = math.inf
        else:
            _, num_valid = buffer.checked_rows()
            (self.num_valid,) = self._sum_over_ranks([num_valid])
            if not self._mirror or self._mirror.valid.shape != buffer.valid.shape:
                steps, envs = buffer.num_steps, buffer.num_envs
                self._mirror = DeviceBuffer(self._policy, steps, envs, self._device)
            buffer = self._mirror.copied_from(buffer)
        self._placement.enter()
        for original, copy in self._statistics:
            copy.copy_(original, non_blocking=True)
        self.valid = buffer.valid.reshape(-1)
        return buffer

    def values(self, buffer: RolloutBuffer) -> Tensor:
        values = self._engine.device_values(flat(buffer.observations))
        is_needed = torch.cat([self.valid, self.valid.new_ones(buffer.num_envs)])
        return values.where(is_needed, 0)

    def final_values(self, buffer: RolloutBuffer) -> Tensor:
        rows, observations = buffer.finals
        values = self._engine.device_values(observations)
        if rows is not None:  # only those of the timeouts, as the host lists them
            for_all_rows = values.new_zeros(len(self.valid))
            values = for_all_rows.index_copy_(0, on_device(rows, self._device), values)
        return values.reshape(buffer.valid.shape)

    def sequence_starts(self, buffer: RolloutBuffer, span: int) -> Tensor:
        rows = torch.arange(len(self.valid), device=self._device)
        return rows.reshape(buffer.valid.shape)[::span].flatten()

    def finish_update(
        self, totals: Tensor, shifts: ShiftSquares, variances: Variances
    ) -> tuple[list[float], ShiftSquares, Variances]:
        sums = torch.cat([totals, *map(self._as_vector, shifts)])
        self._process_group.all_reduce(sums)
        parts = [sums, torch.cat([self._as_vector(variance) for variance in variances])]
        parts += [copy.flatten() for _, copy in self._statistics]
        sums, variance_values, *statistics = torch.cat(parts).cpu().split(list(map(len, parts)))
        for (original, _), updated in zip(self._statistics, statistics, strict=True):
            original.copy_(updated.view_as(original))
        return (
            sums[:TOTALS].tolist(),
            ShiftSquares(*sums[TOTALS:].tolist()),
            Variances(*variance_values.tolist()),
        )

    def store_statistics(self) -> None:
        for original, copy in self._statistics:
            original.copy_(copy)

    def _moments_of(
        self, normaliser: Normaliser, memory: float, features: Flags | None = None
    ) -> TensorMoments:
        moments = normaliser.moments.to(self._device)
        if normaliser is self._policy.observation_normaliser:
            mean_scale_limit = self._placement.mean_scale_limit  # which the networks read
        else:
            mean_scale_limit = normaliser.mean_scale_limit.to(self._device)
        self._statistics.append((normaliser.moments, moments))
        self._statistics.append((normaliser.mean_scale_limit, mean_scale_limit))
        return TensorMoments(moments, mean_scale_limit, memory, features, self._process_group)

    def _as_vector(self, scalar: Scalar) -> Tensor:
        if isinstance(scalar, Tensor):
            return scalar[None]
        # Filled on the device, as an upload would wait for it.
        return torch.full((1,), scalar, dtype=torch.float64, device=self._device)
