"""Episode returns and lengths, read from the buffer and so the same in every autoreset mode."""

from typing import NamedTuple

import numpy as np

from vecpg.envs.infos import InfoSums
from vecpg.kernels.jit import Doubles, Doubles2D, Flags2D, Floats2D, kernel
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.rollout.samplers.host import SamplerOutput
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup

_STEPS, _TERMINATED, _TRUNCATED, _RETURNS, _LENGTHS = range(5)


class EpisodeSummary(NamedTuple):
    """What happened over some rollouts. The means are None if no episode ended."""

    steps: int
    terminated: int
    truncated: int
    mean_return: float | None
    mean_length: float | None
    infos: dict[str, float]  # the means of the numbers that envs reported as episodes ended


class EpisodeStatistics:
    def __init__(self, num_envs: int) -> None:
        self._running = np.zeros((num_envs, 2))  # the return and the length so far
        self._totals, self._info_sums = np.zeros(5), InfoSums()

    @property
    def steps(self) -> int:
        """Transitions since the last `take`."""
        return int(self._totals[_STEPS])

    def record(self, buffer: RolloutBuffer, output: SamplerOutput) -> None:
        self._info_sums.merge(output.info_sums)
        if output.totals is None:
            flags = buffer.terminated, buffer.truncated, buffer.valid
            _record(buffer.rewards, *flags, self._running, self._totals)
        else:
            self._totals += output.totals

    def drop_running(self) -> None:
        self._running[...] = 0

    def state(self, process_group: ProcessGroup) -> tuple[list[float], InfoSums]:
        totals, info_sums = np.zeros(5), InfoSums()
        for own_totals, own_tally in process_group.all_gather((self._totals, self._info_sums)):
            totals += own_totals
            info_sums.merge(own_tally)
        return totals.tolist(), info_sums

    def mark(self) -> tuple[list[float], InfoSums]:
        """This rank's `state`."""
        return self._totals.tolist(), InfoSums(self._info_sums)

    def restore(self, state: tuple[list[float], InfoSums]) -> None:
        self._totals[:], self._info_sums = state[0], InfoSums(state[1])

    def take(self, process_group: ProcessGroup = SINGLE_PROCESS) -> EpisodeSummary:
        """Summarise all that the team's ranks recorded since the last call."""
        totals, info_sums = self.state(process_group)
        self._totals[:], self._info_sums = 0, InfoSums()
        steps, terminated, truncated, returns, lengths = totals
        count = terminated + truncated
        means = (returns / count, lengths / count) if count else (None, None)
        return EpisodeSummary._make(
            [int(steps), int(terminated), int(truncated), *means, info_sums.means()]
        )


@kernel
def _record(
    rewards: Floats2D,
    terminated: Flags2D,
    truncated: Flags2D,
    valid: Flags2D,
    running: Doubles2D,
    totals: Doubles,
) -> None:
    steps = 0
    for step in range(rewards.shape[0]):
        for env in range(rewards.shape[1]):
            if not valid[step, env]:
                continue
            steps += 1
            running[env, 0] += rewards[step, env]
            running[env, 1] += 1
            if terminated[step, env] or truncated[step, env]:
                totals[_TERMINATED if terminated[step, env] else _TRUNCATED] += 1
                totals[_RETURNS] += running[env, 0]
                totals[_LENGTHS] += running[env, 1]
                running[env, 0] = running[env, 1] = 0
    totals[_STEPS] += steps
