"""The steps of an update that differ between rollouts of NumPy arrays and of tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
from torch import Tensor

from vecpg.algorithms.minibatches import MinibatchPlanner
from vecpg.algorithms.running_statistics import FOREVER, RunningMoments
from vecpg.algorithms.timeout_bias import ScalarT, ShiftSquares
from vecpg.config.options import Config
from vecpg.engines.interface import Engine, MinibatchPlan
from vecpg.kernels.jit import Flags
from vecpg.policy.networks import Normaliser
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.system.distributed import ProcessGroup

_TARGET_MEMORY = 10.0  # rollouts; returns grow as the policy learns, so old ones must fade

type Scalar = float | Tensor


class Variances(NamedTuple, Generic[ScalarT]):  # noqa: UP046
    """Over a rollout's valid samples on all ranks, in the env's reward units."""

    advantages: ScalarT
    targets: ScalarT
    num_samples: ScalarT


class Backend[ArrayT: (np.ndarray, Tensor)](ABC):
    """Works on one rollout at a time, from `begin_update` to `finish_update`."""

    valid: ArrayT  # selects the valid rows, as `RunningMoments.merge` takes them
    num_valid: float  # over all ranks; infinite where finding out would wait for a device

    def __init__(
        self,
        policy: Policy,
        config: Config,
        engine: Engine,
        planner: MinibatchPlanner,
        process_group: ProcessGroup,
    ) -> None:
        self._engine, self._planner, self._process_group = engine, planner, process_group
        self._span = config.memory_steps if policy.observation_codec.state_size else 1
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

    def plans(
        self, buffer: RolloutBuffer, epochs: int, minibatches: int, learning_rate: float
    ) -> Iterator[MinibatchPlan]:
        """Shuffled minibatches of rows or, for a policy with memory, of sequences."""
        span = min(self._span, buffer.num_steps)
        starts = self._sequence_starts(buffer, span)
        for plan in self._planner.plans(starts, epochs, minibatches, learning_rate):
            yield plan._replace(span=span, stride=buffer.num_envs) if span > 1 else plan

    @abstractmethod
    def finish_update(
        self, totals: ArrayT, shifts: ShiftSquares[Scalar], variances: Variances[Scalar]
    ) -> tuple[list[float], ShiftSquares[float], Variances[float]]:
        """End an update: its results as floats, with `totals` and `shifts` summed over ranks."""

    @abstractmethod
    def store_statistics(self) -> None:
        """Bring the policy's normalisers up to date, in an update that ends early."""

    @abstractmethod
    def _moments_of(
        self, normaliser: Normaliser, memory: float, features: Flags | None = None
    ) -> RunningMoments[ArrayT]: ...

    @abstractmethod
    def _sequence_starts(self, buffer: RolloutBuffer, span: int) -> ArrayT:
        """The first row of each sequence of `span` steps to learn from."""

    def _sum_over_ranks(self, count: int) -> int:
        if self._process_group.size == 1:
            return count
        counts = np.array([count])
        self._process_group.all_reduce(counts)
        return int(counts[0])
