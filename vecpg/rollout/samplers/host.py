"""The step loop that fills some envs' columns of a buffer, here or in a worker."""

import numpy as np

from vecpg.engines.interface import Actor
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import InfoSums
from vecpg.envs.interface import EnvFlags, Envs, EpisodeEnds
from vecpg.envs.observations import Origin, Rows
from vecpg.errors import time_limit_exceeded
from vecpg.rollout.buffer import FinalObservations, RolloutBuffer
from vecpg.rollout.samplers.checks import (
    bad_action_error,
    restart_countdowns,
    warn_of_early_truncation,
)
from vecpg.rollout.samplers.interface import SamplerOutput


class StepSampler:
    """Acts and steps in turn. The envs have the buffer's columns from `first_env` on."""

    def __init__(
        self, envs: Envs, actor: Actor, buffer: RolloutBuffer, first_env: int, whole_episodes: bool
    ) -> None:
        self._envs, self._buffer, self._whole_episodes = envs, buffer, whole_episodes
        self._columns = slice(first_env, first_env + envs.num_envs)
        rollout = buffer.slice_for(self._columns)
        self._act = actor.bind(rollout)
        self._env_actions = buffer.action_codec.caster(rollout.env_actions)
        self._time_limit = buffer.observation_codec.time_limit or 0
        self._steps_left = np.zeros(envs.num_envs, np.int64)

    def restart(self, seed: int | None) -> None:
        codec, rows = self._buffer.observation_codec, self._buffer.observations[-1, self._columns]
        start = self._envs.reset(seed)
        self._write(start.observations, start.masks, rows, self._buffer.origin)
        self._steps_left[:] = self._time_limit
        codec.write_time(self._steps_left, rows)
        rows[:, codec.state] = 0
        # The envs that are still in their one episode.
        self._playing = np.ones(self._envs.num_envs, bool) if self._whole_episodes else None

    def fill(self) -> SamplerOutput:
        buffer, columns, codec = self._buffer, self._columns, self._buffer.observation_codec
        observations, rewards = buffer.observations[1:, columns], buffer.rewards[:, columns]
        act, env_actions, step_envs = self._act, self._env_actions, self._envs.step
        playing = self._playing
        # Most origins stay at zero, which saves a subtraction at each step.
        origin = buffer.origin if codec.has_high_precision and buffer.origin.any() else None
        finals: list[FinalObservations] = []
        info_sums = InfoSums()
        for step in range(buffer.num_steps):
            if playing is not None and not np.count_nonzero(playing):
                break
            if not act(step):
                raise bad_action_error(buffer, buffer.observations[step, columns], columns.start)
            next_observations, masks, rewards[step], valid, ends = step_envs(env_actions(), playing)
            rows = observations[step]
            self._write(next_observations, masks, rows, origin)
            if codec.time_limit:
                codec.write_time(self._count_down(valid, ends), rows)
            if valid is not None:
                buffer.valid[step, columns] = valid
                if codec.state_size:
                    rows[~valid, codec.state] = 0
            if ends:
                finals += self._record_ends(step, ends, rows)
                if ends.info_sums:
                    info_sums.merge(ends.info_sums)
                if playing is not None:  # `a > b` is `a & ~b` in one call
                    playing = self._playing = playing > (ends.terminated | ends.truncated)
        return SamplerOutput(finals, info_sums)

    def _write(
        self, observations: object, masks: object, rows: Rows, origin: Origin | None
    ) -> None:
        buffer, codec = self._buffer, self._buffer.observation_codec
        try:
            codec.write(observations, rows, origin)
            if codec.unused:
                codec.check_unused(observations, len(rows))
            if codec.mask_size:
                rows[:, codec.mask] = buffer.action_codec.flat_masks(masks, len(rows))
        except BadEnvOutput as error:
            raise error.in_batch_from(self._columns.start) from None

    def _count_down(self, valid: EnvFlags | None, ends: EpisodeEnds | None) -> np.ndarray:
        """The steps that each env has left after this one."""
        steps_left, limit = self._steps_left, self._time_limit
        steps_left -= 1 if valid is None else valid
        if ends and restart_countdowns(steps_left, ends.terminated, ends.truncated, limit).any():
            warn_of_early_truncation(limit)
        if not steps_left.all():
            raise time_limit_exceeded(self._columns.start + int(steps_left.argmin()), limit)
        return steps_left

    def _record_ends(
        self, step: int, ends: EpisodeEnds, next_rows: Rows
    ) -> list[FinalObservations]:
        """Store the flags, clear ended episodes' memory, and encode the final observations."""
        buffer, columns, codec = self._buffer, self._columns, self._buffer.observation_codec
        buffer.terminated[step, columns] = ends.terminated
        buffer.truncated[step, columns] = ends.truncated
        finals = []
        if ends.final_observations:
            envs = np.array(list(ends.final_observations))
            observations = list(ends.final_observations.values())
            rows = np.zeros((len(envs), codec.size), np.float32)
            try:
                codec.write(observations, rows, buffer.origin)
                codec.check_unused(observations, len(envs))
            except BadEnvOutput as error:
                raise error.in_env(columns.start + int(envs[error.env or 0])) from None
            # A final observation is valued with the memory of the episode that it ends.
            rows[:, codec.state] = next_rows[envs, codec.state]
            finals.append(FinalObservations(step * buffer.num_envs + columns.start + envs, rows))
        if codec.state_size:
            next_rows[ends.terminated | ends.truncated, codec.state] = 0
        return finals
