"""The steps of an update that differ between rollouts of NumPy arrays and of tensors."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vecpg.algorithms.running_statistics import FOREVER, RunningMoments
from vecpg.algorithms.timeout_bias import Scalar, ShiftSquares
from vecpg.engines.interface import Engine
from vecpg.kernels.jit import Flags
from vecpg.policy.networks import Normaliser
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.system.distributed import ProcessGroup

_TARGET_MEMORY = 10.0  # rollouts; returns grow as the policy learns, so old ones must fade


class Variances(NamedTuple):
    """Over a rollout's valid samples on all ranks, in the env's reward units."""

    advantages: Scalar
    targets: Scalar
    num_samples: Scalar


class Backend[ArrayT: (np.ndarray, Tensor)](ABC):
    """Works on one rollout at a time, from `begin_update` to `finish_update`."""

    valid: ArrayT  # selects the valid rows, as `RunningMoments.merge` takes them
    num_valid: float  # over all ranks; infinite where finding out would wait for a device

    def __init__(self, policy: Policy, engine: Engine, process_group: ProcessGroup) -> None:
        self._engine, self._process_group = engine, process_group
        self.observation_moments: RunningMoments[ArrayT] = self._moments_of(
            policy.observation_normaliser, FOREVER, policy.observation_codec.normalised
        )
        self.target_moments: RunningMoments[ArrayT] = self._moments_of(
            policy.value_normaliser, _TARGET_MEMORY
        )
        # With no memory, these describe only what was merged last.
        self.batch_moments: RunningMoments[ArrayT] = self._moments_of(Normaliser(1), 0.0)

    @abstractmethod
    def begin_update(self, buffer: RolloutBuffer) -> RolloutBuffer:
        """Check a rollout, and return it or its copy on the device."""

    @abstractmethod
    def values(self, buffer: RolloutBuffer) -> ArrayT:
        """The critic's output for each row of the flattened observations; 0 for filler rows."""

    @abstractmethod
    def final_values(self, buffer: RolloutBuffer) -> ArrayT:
        """The critic's output for the final observations, as `successor_values` takes it."""

    @abstractmethod
    def sequence_starts(self, buffer: RolloutBuffer, span: int) -> ArrayT:
        """The first row of each sequence of `span` steps to learn from."""

    @abstractmethod
    def finish_update(
        self, totals: ArrayT, shifts: ShiftSquares, variances: Variances
    ) -> tuple[list[float], ShiftSquares, Variances]:
        """End an update: its results as floats, with `totals` and `shifts` summed over ranks."""

    @abstractmethod
    def store_statistics(self) -> None:
        """Bring the policy's normalisers up to date, in an update that ends early."""

    @abstractmethod
    def _moments_of(
        self, normaliser: Normaliser, memory: float, features: Flags | None = None
    ) -> RunningMoments[ArrayT]: ...

    def _sum_over_ranks(self, numbers: list[float]) -> list[float]:
        if self._process_group.size == 1:
            return numbers
        message = np.array(numbers)
        self._process_group.all_reduce(message)
        return message.tolist()
