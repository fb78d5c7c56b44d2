"""The learner's work on a rollout of NumPy arrays: lists of valid rows, and compiled loops."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vecpg.algorithms.minibatches import MinibatchPlanner
from vecpg.algorithms.running_statistics import FOREVER, RunningMoments
from vecpg.algorithms.timeout_bias import shift_squares
from vecpg.config.options import Config
from vecpg.engines.interface import Engine, MinibatchPlan
from vecpg.policy.networks import Normaliser
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import RolloutBuffer, flat
from vecpg.system.distributed import ProcessGroup

_TARGET_MEMORY = 10.0  # rollouts; returns grow as the policy learns, so old ones must fade


class HostBackend:
    """After `open`, `valid` selects the rows for a merge, and `count` is their number in all."""

    moments_kind = RunningMoments

    def __init__(
        self,
        policy: Policy,
        config: Config,
        engine: Engine,
        planner: MinibatchPlanner,
        process_group: ProcessGroup,
    ) -> None:
        self._config, self._engine, self._planner, self._process_group = (
            config,
            engine,
            planner,
            process_group,
        )
        self._span = config.memory_steps if policy.observation_codec.state_size else 1
        kind, chosen = self.moments_kind, policy.observation_codec.normalised
        self.observations = kind(
            *self._held(policy.observation_normaliser), FOREVER, chosen, process_group
        )
        self.targets = kind(
            *self._held(policy.value_normaliser), _TARGET_MEMORY, None, process_group
        )
        self.batch = kind(*self._held(Normaliser(1)), 0.0, None, process_group)

    def _held(self, normaliser: Normaliser) -> tuple[Any, Any]:
        return normaliser.moments.numpy(), normaliser.mean_scale_limit.numpy()

    def open(self, buffer: RolloutBuffer) -> RolloutBuffer:
        """Check a rollout, and return the one to work on."""
        self._rows, count = buffer.checked_rows()
        self.valid: Any = self._rows[:count]
        self.count: float = count
        if self._process_group.size > 1:
            self._process_group.all_reduce(counts := np.array([count]))
            self.count = int(counts[0])
        return buffer

    def outputs(self, buffer: RolloutBuffer) -> Any:
        """The critic's, for each row of the flattened observations that needs one."""
        return self._outputs(flat(buffer.observations), self._rows)

    def final_outputs(self, buffer: RolloutBuffer) -> Any:
        """The critic's for the final observations, as `returns.successor_values` takes them."""
        observations = buffer.finals.observations
        if not len(observations):
            return observations[:, 0]
        return self._outputs(observations, np.arange(len(observations), dtype=np.int32))

    def _outputs(self, observations: Any, rows: Any) -> Any:
        outputs = np.zeros(len(observations), np.float32)
        self._engine.values(observations, rows, outputs)
        return outputs

    def shifts(self, buffer: RolloutBuffer, values: Any, finals: Any) -> Sequence[Any]:
        return shift_squares(buffer, values, finals, self._config.gamma, self._config.gae_lambda)

    def plans(
        self, buffer: RolloutBuffer, epochs: int, minibatches: int, rate: float
    ) -> Iterator[MinibatchPlan]:
        span = min(self._span, buffer.num_steps)
        rows = self._starts(buffer, span)
        for plan in self._planner.plans(rows, epochs, minibatches, rate):
            yield plan._replace(span=span, stride=buffer.num_envs) if span > 1 else plan

    def _starts(self, buffer: RolloutBuffer, span: int) -> Any:
        """The first rows of the sequences of `span` steps that have anything to learn from."""
        if span == 1:
            return self.valid
        blocks, envs = np.logical_or.reduceat(
            buffer.valid, range(0, buffer.num_steps, span)
        ).nonzero()
        return (blocks * span * buffer.num_envs + envs).astype(np.int32)

    def read(self, sums: Sequence[Any], common: Sequence[Any]) -> list[float]:
        """An update's figures: `sums` over the ranks, and then those that they have in common."""
        figures = np.array([*sums, *common])
        self._process_group.all_reduce(figures[: len(sums)])
        read: list[float] = figures.tolist()
        return read
