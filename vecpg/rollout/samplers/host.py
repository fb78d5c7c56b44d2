"""The step loop that fills some envs' columns of a buffer, here or in a worker."""

import warnings
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from vecpg.engines.interface import Actor
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import Envs, EpisodeEnds
from vecpg.errors import diverged, no_action_allowed, not_finite, time_limit_exceeded
from vecpg.rollout.buffer import FinalObservations, RolloutBuffer


class SamplerOutput(NamedTuple):
    """What a rollout gives beside the buffer's rows."""

    finals: list[FinalObservations] | None  # None from a sampler that has set them itself
    info_sums: InfoSums
    totals: Any = None  # for `EpisodeStatistics`, from a sampler that counts its own episodes
    unfinished: int | None = None  # from such a sampler: an env whose whole episode goes on


class Sampler(Protocol):
    def restart(self, seed: int | None) -> None:
        """Reset the envs, and write their observations into the buffer's last row."""

    def fill(self) -> SamplerOutput:
        """Play from the buffer's first row, whose flags the collector has cleared."""


class StepSampler:
    def __init__(
        self, envs: Envs, actor: Actor, buffer: RolloutBuffer, first: int, whole_episodes: bool
    ) -> None:
        self._envs, self._buffer, self._whole_episodes = envs, buffer, whole_episodes
        self._columns = slice(first, first + envs.num_envs)
        rollout = buffer.slice_for(self._columns)
        self._act, self._actions = actor.bind(rollout), rollout.env_actions
        self._steps_left = np.zeros(envs.num_envs, np.int64)

    def restart(self, seed: int | None) -> None:
        codec, rows = self._buffer.observation_codec, self._buffer.observations[-1, self._columns]
        start = self._envs.reset(seed)
        self._write(start.observations, start.masks, rows)
        self._steps_left[:] = codec.time_limit or 0
        codec.write_time(self._steps_left, rows)
        rows[:, codec.state] = 0
        self._playing = np.ones(self._envs.num_envs, bool) if self._whole_episodes else None

    def fill(self) -> SamplerOutput:
        buffer, columns, codec = self._buffer, self._columns, self._buffer.observation_codec
        observations, rewards = buffer.observations[1:, columns], buffer.rewards[:, columns]
        act, cast, step_envs = self._act, buffer.action_codec.cast, self._envs.step
        playing = self._playing
        finals: list[FinalObservations] = []
        info_sums = InfoSums()
        for step in range(buffer.num_steps):
            if playing is not None and not np.count_nonzero(playing):
                break
            if not act(step):
                explain_bad_action(buffer, step, columns)
            seen, masks, rewards[step], valid, episode_ends = step_envs(
                cast(self._actions), playing
            )
            rows = observations[step]
            self._write(seen, masks, rows)
            if codec.time_limit:
                codec.write_time(self._count_down(valid, episode_ends), rows)
            if valid is not None:
                buffer.valid[step, columns] = valid
                if codec.state_size:
                    rows[~valid, codec.state] = 0
            if episode_ends:
                finals += self._record(step, episode_ends, rows)
                if episode_ends.info_sums:
                    info_sums.merge(episode_ends.info_sums)
                if playing is not None:
                    playing = self._playing = playing > (
                        episode_ends.terminated | episode_ends.truncated
                    )
        return SamplerOutput(finals, info_sums)

    def _write(self, observations: Any, masks: Any, rows: Any) -> None:
        buffer, codec = self._buffer, self._buffer.observation_codec
        try:
            codec.write(observations, rows, buffer.origin)
            if codec.unused:
                codec.check_unused(observations, len(rows))
            if codec.mask_size:
                rows[:, codec.mask] = buffer.action_codec.flat_masks(masks, len(rows))
        except BadEnvOutput as misfit:
            raise misfit.in_batch_from(self._columns.start) from None

    def _count_down(self, valid: Any, episode_ends: EpisodeEnds | None) -> Any:
        self._steps_left -= 1 if valid is None else valid
        limit = self._buffer.observation_codec.time_limit or 0
        if episode_ends:
            if self._steps_left[episode_ends.truncated > episode_ends.terminated].any():
                warn_of_early_truncation(limit)
            self._steps_left[episode_ends.terminated | episode_ends.truncated] = limit
        if not self._steps_left.all():
            raise time_limit_exceeded(self._columns.start + int(self._steps_left.argmin()), limit)
        return self._steps_left

    def _record(
        self, step: int, episode_ends: EpisodeEnds, following: Any
    ) -> list[FinalObservations]:
        buffer, columns, given = self._buffer, self._columns, episode_ends.final_observations
        codec, finals = buffer.observation_codec, []
        buffer.terminated[step, columns] = episode_ends.terminated
        buffer.truncated[step, columns] = episode_ends.truncated
        if given:
            envs = np.array(list(given))
            rows = np.zeros((len(envs), codec.size), np.float32)
            try:
                codec.write(list(given.values()), rows, buffer.origin)
                codec.check_unused(list(given.values()), len(envs))
            except BadEnvOutput as misfit:
                raise misfit.in_env(columns.start + int(envs[misfit.env or 0])) from None
            # A final observation is valued with the memory of the episode that it ends.
            rows[:, codec.state] = following[envs, codec.state]
            finals.append(FinalObservations(step * buffer.num_envs + columns.start + envs, rows))
        if codec.state_size:
            following[episode_ends.terminated | episode_ends.truncated, codec.state] = 0
        return finals


def warn_of_early_truncation(limit: int) -> None:
    warnings.warn(
        f"an episode was truncated before the time limit of {limit} steps, so the time left that "
        "the policy observes is wrong. Apply TimeLimit as the last wrapper.",
        stacklevel=1,
    )


def explain_bad_action(buffer: RolloutBuffer, step: int, columns: slice) -> NoReturn:
    """Raise for an action that is not finite, before any env is given it."""
    codec, rows = buffer.observation_codec, buffer.observations[step, columns].copy()
    rows[:, codec.state] = 0
    if not (finite := codec.are_finite(rows)).all():
        raise not_finite(columns.start + int(finite.argmin()), "an observation")
    if (
        codec.mask_size
        and not (free := buffer.action_codec.allows_something(rows[:, codec.mask])).all()
    ):
        raise no_action_allowed(columns.start + int(free.argmin()))
    raise diverged("the actor's output")
