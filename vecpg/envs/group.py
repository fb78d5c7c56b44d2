"""Ordinary envs stepped in a plain loop, as workers and evaluation do."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from vecpg.envs.checks import checked_reward
from vecpg.envs.infos import MASK_METHOD, has_mask, late_mask, mask_of, mask_source, takes_masks
from vecpg.envs.interface import (
    ENV_FAULTS,
    EnvDescription,
    EnvFlags,
    EpisodeEnds,
    Peeking,
    ResetResult,
    StepResult,
    close_env,
    env_failure,
)
from vecpg.envs.source import EnvSource, describe
from vecpg.envs.spaces import unbatch
from vecpg.errors import InputError


class EnvGroup(Peeking):
    """Resets an env in the step that ends its episode. Unlike SyncVectorEnv it merges no infos."""

    def __init__(
        self, envs: list[gym.Env[Any, Any]], reads_masks: bool, first: int = 0, at: Any = None
    ) -> None:
        """`at[0]` follows the env that is being stepped, for whoever outlives this process."""
        self.envs, self.num_envs, self._first = envs, len(envs), first
        self._at = [-1] if at is None else at
        self._observations: list[Any] = [None] * self.num_envs
        self._rewards = [0.0] * self.num_envs
        self._masks: list[Any] | None = None
        self._mask_source: str | None = None
        try:
            self.description = common_description([describe(env) for env in envs])
        except BaseException:
            self.close()
            raise
        self._reads_masks = reads_masks and takes_masks(self.description.action_space)

    @classmethod
    def made(cls, source: EnvSource, indices: range, at: Any = None) -> "EnvGroup":
        envs: list[gym.Env[Any, Any]] = []
        source.make_more(envs, indices)
        return cls(envs, source.reads_masks, indices.start, at)

    def _reset(self, seed: int | None) -> ResetResult:
        for index, env in enumerate(self.envs):
            try:
                own_seed = None if seed is None else seed + self._first + index
                observation, info = env.reset(seed=own_seed)
                if self._reads_masks and not index:
                    has_method = env.has_wrapper_attr(MASK_METHOD)
                    self._mask_source = mask_source(env.observation_space, info, has_method)
                    self._masks = [None] * self.num_envs if self._mask_source else None
                if self._masks:
                    self._masks[index] = mask_of(env, self._mask_source, observation, info)
                self._observations[index] = observation
            except ENV_FAULTS as error:
                raise env_failure(self._first + index, error) from error
        return ResetResult(self._observations, self._masks, self._mask_source)

    def step(self, actions: Any, playing: EnvFlags | None = None) -> StepResult:
        envs, observations, rewards, episode_ends = (
            self.envs,
            self._observations,
            self._rewards,
            None,
        )
        at, masks = self._at, self._masks
        expects_no_mask = self._reads_masks and not masks
        if not isinstance(actions, np.ndarray):
            actions = unbatch(actions)
        if playing is not None:
            rewards[:] = [0.0] * len(envs)
        try:
            for index in range(len(envs)) if playing is None else playing.nonzero()[0].tolist():
                at[0] = index
                observation, reward, terminated, truncated, info = envs[index].step(actions[index])
                rewards[index] = reward if type(reward) is float else checked_reward(reward)
                if info and expects_no_mask and has_mask(info):
                    raise late_mask()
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
        except ENV_FAULTS as error:
            raise env_failure(self._first + index, error) from error
        at[0] = -1
        return StepResult(observations, masks, rewards, playing, episode_ends)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        attributes = [env.get_wrapper_attr(name) for env in self.envs]
        return tuple(found(*args, **kwargs) if callable(found) else found for found in attributes)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        for env, value in zip(self.envs, one_each(values, self.num_envs), strict=True):
            env.set_wrapper_attr(name, value)

    def close(self) -> None:
        while self.envs:
            close_env(self.envs.pop())


def one_each(values: Any, num_envs: int) -> Sequence[Any]:
    """As gymnasium's `set_attr` reads it: a list or a tuple has a value per env."""
    if not isinstance(values, list | tuple):
        return [values] * num_envs
    if len(values) != num_envs:
        raise InputError(f"expected a value for each of {num_envs} envs; got {len(values)}")
    return values


def common_description(descriptions: list[EnvDescription]) -> EnvDescription:
    """The spaces that all envs share, and their time limit if they share that too."""
    first = descriptions[0]
    for other in descriptions[1:]:
        if other[:2] != first[:2]:
            raise InputError(f"all envs must have the same spaces; got {first[:2]} and {other[:2]}")
    limits = {description.time_limit for description in descriptions}
    return first if len(limits) == 1 else first._replace(time_limit=None)
