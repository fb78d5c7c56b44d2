"""The wrapper between each env and the SyncVectorEnv or AsyncVectorEnv that vecpg builds."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
from numpy import ndarray

from vecpg.envs.actions import ActionCodec
from vecpg.envs.adapters.other_libraries import TransparentWrapper
from vecpg.envs.checks import ObservationCheck, checked_reward
from vecpg.envs.infos import (
    IN_INFO,
    MASK_KEY,
    MASK_METHOD,
    has_mask,
    late_mask,
    mask_of,
    mask_source,
    numbers_in,
    takes_masks,
)
from vecpg.envs.interface import ENV_FAULTS, close_env, env_failure
from vecpg.envs.source import describe


class GuardedEnv(TransparentWrapper):
    """Checks what the env returns before gymnasium casts and merges it, and names it in errors.

    Of the infos it passes on only what vecpg reads, in one type for all envs.
    """

    def __init__(self, env: gym.Env[Any, Any], index: int, reads_masks: bool) -> None:
        super().__init__(env)
        self._max_episode_steps = describe(env).time_limit  # the tightest, for the parent
        self._vecpg_guard = guard = _Guard(env, index, reads_masks)
        self.reset, self.step = guard.reset, guard.step  # type: ignore[method-assign]

    def close(self) -> None:
        close_env(self.env)


class _Guard:
    """Apart from the wrapper, whose attributes `get_attr` would find before the env's own."""

    def __init__(self, env: gym.Env[Any, Any], index: int, reads_masks: bool) -> None:
        self._env, self._index, self._space = env, index, env.observation_space
        self._checked = ObservationCheck(self._space).__call__
        self._reads_masks = reads_masks and takes_masks(env.action_space)
        self._actions = ActionCodec(env.action_space) if self._reads_masks else None
        self._mask_source: str | None = None
        self._has_started = False
        self._usual_dtype: Any = None
        self._shape = self._space.shape

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        try:
            observation, info = self._env.reset(seed=seed, options=options)
            if self._reads_masks and not self._has_started:
                has_method = self._env.has_wrapper_attr(MASK_METHOD)
                self._mask_source = mask_source(self._space, info, has_method)
            if not self._has_started and self._mask_source != IN_INFO:
                self._usual_dtype = isinstance(self._space, gym.spaces.Box) and self._space.dtype
            self._has_started, self._first = True, self._checked(observation)
            return self._first, self._mask_info(info)
        except ENV_FAULTS as error:
            raise env_failure(self._index, error) from error

    def step(self, action: Any) -> Any:
        try:
            observation, reward, terminated, truncated, info = self._env.step(action)
            if (  # the usual step, which needs no further look
                type(observation) is ndarray
                and observation.dtype is self._usual_dtype
                and observation.shape == self._shape
                and type(reward) is float
                and not (terminated or truncated or info)
            ):
                return observation, reward, False, False, {}
            reward = checked_reward(reward)
            if info and self._reads_masks and not self._mask_source and has_mask(info):
                raise late_mask()
            if not (terminated or truncated):
                return self._checked(observation), reward, False, False, self._mask_info(info)
            # A terminal observation is never read, and may be anything. A timeout's is copied, as
            # the reset may write into the same array.
            final = self._first if terminated else deepcopy(self._checked(observation))
            return final, reward, bool(terminated), bool(truncated), numbers_in(info)
        except ENV_FAULTS as error:
            raise env_failure(self._index, error) from error

    def _mask_info(self, info: Any) -> dict[str, Any]:
        if self._mask_source != IN_INFO:
            return {}
        assert self._actions
        mask = mask_of(self._env, IN_INFO, None, info)
        return {MASK_KEY: self._actions.flat_masks([mask], 1)[0]}
