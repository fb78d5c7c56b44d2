"""Ordinary envs stepped in a plain loop, as workers and evaluation do."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from vecpg.envs.adapters.other_libraries import describe
from vecpg.envs.checks import checked_reward
from vecpg.envs.interface import (
    ENV_EXCEPTIONS,
    EnvFlags,
    EpisodeEnds,
    GymEnv,
    PeekableEnvs,
    ResetResult,
    StepResult,
    close_env,
    common_description,
    env_failure,
)
from vecpg.envs.masks import has_mask, late_mask_error, mask_of, mask_source_of, takes_masks
from vecpg.envs.source import EnvSource
from vecpg.envs.spaces import unbatch
from vecpg.errors import InputError


class EnvGroup(PeekableEnvs):
    """Resets an env in the step that ends its episode. Unlike SyncVectorEnv it merges no infos.

    `first` is the index of `envs[0]` among all of a run's envs. `current_env[0]` is kept at the
    position of the env being stepped, or -1, so that a parent can tell which env killed its worker.
    """

    def __init__(
        self, envs: list[GymEnv], reads_masks: bool, first: int = 0, current_env: Any = None
    ) -> None:
        self.envs, self.num_envs, self._first = envs, len(envs), first
        self._current_env = [-1] if current_env is None else current_env
        self._observations: list[object] = [None] * self.num_envs
        self._rewards = [0.0] * self.num_envs
        self._masks: list[object] | None = None
        self._mask_source: str | None = None
        try:
            self.description = common_description([describe(env) for env in envs])
        except BaseException:
            self.close()
            raise
        self._reads_masks = reads_masks and takes_masks(self.description.action_space)

    @classmethod
    def from_source(cls, source: EnvSource, indices: range, current_env: object = None) -> EnvGroup:
        """A group of new envs."""
        envs: list[GymEnv] = []
        source.make_more(envs, indices)
        return cls(envs, source.reads_masks, indices.start, current_env)

    def _reset(self, seed: int | None) -> ResetResult:
        for index, env in enumerate(self.envs):
            try:
                env_seed = None if seed is None else seed + self._first + index
                observation, info = env.reset(seed=env_seed)
                if self._reads_masks and index == 0:
                    self._mask_source = mask_source_of(env, info)
                    self._masks = [None] * self.num_envs if self._mask_source else None
                if self._masks:
                    self._masks[index] = mask_of(env, self._mask_source, observation, info)
                self._observations[index] = observation
            except ENV_EXCEPTIONS as error:
                raise env_failure(self._first + index, error) from error
        return ResetResult(self._observations, self._masks, self._mask_source)

    def step(self, actions: object, playing: EnvFlags | None = None) -> StepResult:
        envs, current_env = self.envs, self._current_env
        observations, masks, rewards = self._observations, self._masks, self._rewards
        expects_no_mask = self._reads_masks and not masks
        rows = actions if isinstance(actions, np.ndarray) else unbatch(actions)
        if playing is not None:
            rewards[:] = [0.0] * len(envs)
        indices = range(len(envs)) if playing is None else playing.nonzero()[0].tolist()
        episode_ends = None
        try:
            for index in indices:
                current_env[0] = index
                observation, reward, terminated, truncated, info = envs[index].step(rows[index])
                rewards[index] = reward if type(reward) is float else checked_reward(reward)
                if info and expects_no_mask and has_mask(info):
                    raise late_mask_error()
                if terminated or truncated:
                    episode_ends = episode_ends or EpisodeEnds.none_of(len(envs))
                    episode_ends.terminated[index] = bool(terminated)
                    episode_ends.truncated[index] = bool(truncated)
                    if not terminated:  # a copy, as the reset may write into the same array
                        episode_ends.final_observations[index] = deepcopy(observation)
                    if info:
                        episode_ends.info_sums.add_episode(info)
                    observation, info = envs[index].reset()
                observations[index] = observation
                if masks:
                    masks[index] = mask_of(envs[index], self._mask_source, observation, info)
        except ENV_EXCEPTIONS as error:
            raise env_failure(self._first + index, error) from error
        current_env[0] = -1
        return StepResult(observations, masks, rewards, playing, episode_ends)

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[object, ...]:
        attributes = [env.get_wrapper_attr(name) for env in self.envs]
        return tuple(attr(*args, **kwargs) if callable(attr) else attr for attr in attributes)

    def get_attr(self, name: str) -> tuple[object, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        for env, value in zip(self.envs, one_per_env(values, self.num_envs), strict=True):
            env.set_wrapper_attr(name, value)

    def close(self) -> None:
        while self.envs:
            close_env(self.envs.pop())


def one_per_env(values: object, num_envs: int) -> Sequence[object]:
    """A value for each env. As in gymnasium's `set_attr`, a list or a tuple already is that."""
    if not isinstance(values, list | tuple):
        return [values] * num_envs
    if len(values) != num_envs:
        raise InputError(f"expected a value for each of {num_envs} envs; got {len(values)}")
    return values
