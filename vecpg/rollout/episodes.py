"""Episode returns and lengths, read from the buffer and so the same in every autoreset mode."""

from typing import NamedTuple

import numpy as np

from vecpg.envs.infos import InfoSums
from vecpg.kernels.jit import Doubles, Doubles2D, Flags2D, Floats2D, kernel
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.rollout.samplers.interface import Outcomes
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup
from vecpg.system.files import are_finite_numbers, require_valid

# The entries of the totals, and the columns for running episodes.
_STEPS, _TERMINATED, _TRUNCATED, _RETURNS, _LENGTHS = range(5)
_RETURN, _LENGTH = range(2)

EpisodeSums = tuple[list[float], InfoSums]  # the totals and the infos, as a checkpoint has them


class EpisodeSummary(NamedTuple):
    """What happened over some rollouts. The means are None if no episode ended."""

    steps: int
    terminated: int
    truncated: int
    mean_return: float | None
    mean_length: float | None
    infos: dict[str, float]  # the means of the numbers that envs reported as episodes ended


class EpisodeStatistics:
    """Counts the steps and the episodes of the rollouts that a collector fills."""

    def __init__(self, num_envs: int) -> None:
        self._running = np.zeros((num_envs, 2))
        self._totals = np.zeros(5)
        self._info_sums = InfoSums()

    @property
    def steps(self) -> int:
        """Transitions since the last `take`."""
        return int(self._totals[_STEPS])

    def record(self, rollout: RolloutBuffer | Outcomes, info_sums: InfoSums) -> None:
        self._info_sums.merge(info_sums)
        flags = rollout.terminated, rollout.truncated, rollout.valid
        _count_episodes(rollout.rewards, *flags, self._running, self._totals)

    def drop_running(self) -> None:
        self._running[...] = 0

    def state(self, process_group: ProcessGroup = SINGLE_PROCESS) -> EpisodeSums:
        """The sums since the last `take`, over the group's ranks."""
        totals, info_sums = np.zeros(5), InfoSums()
        for rank_totals, rank_infos in process_group.all_gather((self._totals, self._info_sums)):
            totals += rank_totals
            info_sums.merge(rank_infos)
        return totals.tolist(), info_sums

    def mark(self) -> EpisodeSums:
        """This rank's `state`, quickly enough to be taken before every rollout."""
        return self._totals.tolist(), InfoSums(self._info_sums)

    def restore(self, state: EpisodeSums) -> None:
        totals, info_sums = state
        self._totals[:] = totals
        self._info_sums = InfoSums(info_sums)

    def take(self, process_group: ProcessGroup = SINGLE_PROCESS) -> EpisodeSummary:
        """Summarise the rollouts since the last call, and start counting afresh.

        Args:
            process_group: The ranks to sum over; by default this process alone.

        Returns:
            The numbers of steps and of ended episodes, and those episodes' means.
        """
        (steps, terminated, truncated, returns, lengths), info_sums = self.state(process_group)
        self._totals[:] = 0
        self._info_sums = InfoSums()
        episodes = terminated + truncated
        return EpisodeSummary(
            int(steps),
            int(terminated),
            int(truncated),
            returns / episodes if episodes else None,
            lengths / episodes if episodes else None,
            info_sums.means(),
        )


def check_episode_sums(state: EpisodeSums) -> None:
    """Check sums that were read from a file."""
    totals, info_sums = state
    require_valid(len(totals) == 5 and are_finite_numbers(*totals), "the episode counts")
    require_valid(are_finite_numbers(*totals[:_RETURNS], minimum=0), "the episode counts")
    # A larger float would not count single steps, and the run would never end.
    require_valid(max(totals[:_RETURNS]) < 2**52, "the episode counts")
    for total, count in info_sums.values():
        require_valid(
            are_finite_numbers(total) and are_finite_numbers(count, minimum=1), "the sums of infos"
        )


@kernel
def _count_episodes(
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
            running[env, _RETURN] += rewards[step, env]
            running[env, _LENGTH] += 1
            if terminated[step, env] or truncated[step, env]:
                totals[_TERMINATED if terminated[step, env] else _TRUNCATED] += 1
                totals[_RETURNS] += running[env, _RETURN]
                totals[_LENGTHS] += running[env, _LENGTH]
                running[env, _RETURN] = running[env, _LENGTH] = 0
    totals[_STEPS] += steps
