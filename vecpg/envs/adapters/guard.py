"""The wrapper between each env and the SyncVectorEnv or AsyncVectorEnv that vecpg builds."""

from copy import deepcopy

import gymnasium as gym
from numpy import ndarray

from vecpg.envs.actions import ActionCodec
from vecpg.envs.adapters.other_libraries import describe
from vecpg.envs.adapters.user_vector_env import replace_methods
from vecpg.envs.checks import ObservationCheck, checked_reward
from vecpg.envs.infos import MASK_KEY, metrics_in
from vecpg.envs.interface import (
    ENV_EXCEPTIONS,
    GymEnv,
    GymReset,
    GymStep,
    TransparentWrapper,
    close_env,
    env_failure,
)
from vecpg.envs.masks import (
    IN_INFO,
    has_mask,
    late_mask_error,
    mask_of,
    mask_source_of,
    takes_masks,
)


class GuardedEnv(TransparentWrapper):
    """Checks what the env returns before gymnasium casts and merges it, and names it in errors.

    Of the infos it passes on only what vecpg reads, in one type for all envs.
    """

    def __init__(self, env: GymEnv, index: int, reads_masks: bool) -> None:
        super().__init__(env)
        self._max_episode_steps = describe(env).time_limit  # for `vector_time_limit`
        guard = _Guard(env, index, reads_masks)
        replace_methods(self, reset=guard.reset, step=guard.step)

    def close(self) -> None:
        close_env(self.env)


class _Guard:
    """The wrapper's state, kept apart so that `get_attr` cannot mistake it for the env's."""

    def __init__(self, env: GymEnv, index: int, reads_masks: bool) -> None:
        self._env, self._index, self._space = env, index, env.observation_space
        self._check = ObservationCheck(self._space).__call__  # quicker to call than the object
        self._reads_masks = reads_masks and takes_masks(env.action_space)
        self._action_codec = ActionCodec(env.action_space) if self._reads_masks else None
        self._mask_source: str | None = None
        self._has_started = False
        self._fast_path_dtype: object = None  # None if no step can take the fast path
        self._shape = self._space.shape

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> GymReset:
        try:
            observation, info = self._env.reset(seed=seed, options=options)
            if not self._has_started:
                self._has_started = True
                if self._reads_masks:
                    self._mask_source = mask_source_of(self._env, info)
                if isinstance(self._space, gym.spaces.Box) and self._mask_source != IN_INFO:
                    self._fast_path_dtype = self._space.dtype
            self._filler = self._check(observation)
            return self._filler, self._mask_info(info)
        except ENV_EXCEPTIONS as error:
            raise env_failure(self._index, error) from error

    def step(self, action: object) -> GymStep:
        try:
            observation, reward, terminated, truncated, info = self._env.step(action)
            if (  # a fast path for the usual step
                type(observation) is ndarray
                and observation.dtype is self._fast_path_dtype
                and observation.shape == self._shape
                and type(reward) is float
                and not (terminated or truncated or info)
            ):
                return observation, reward, False, False, {}
            reward = checked_reward(reward)
            if info and self._reads_masks and not self._mask_source and has_mask(info):
                raise late_mask_error()
            if not (terminated or truncated):
                return self._check(observation), reward, False, False, self._mask_info(info)
            # A terminal observation is never read, and may be anything. A timeout's is copied, as
            # the reset may write into the same array.
            final = self._filler if terminated else deepcopy(self._check(observation))
            return final, reward, bool(terminated), bool(truncated), metrics_in(info)
        except ENV_EXCEPTIONS as error:
            raise env_failure(self._index, error) from error

    def _mask_info(self, info: object) -> dict[str, object]:
        if self._mask_source != IN_INFO:
            return {}
        assert self._action_codec
        mask = mask_of(self._env, IN_INFO, None, info)
        return {MASK_KEY: self._action_codec.flat_masks([mask], 1)[0]}
