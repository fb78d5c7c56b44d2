"""A vector env that the user made, with vecpg's checks on each of its envs.

Gymnasium casts and reshapes what they return without a word, so a check afterwards comes too late.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from vecpg.envs.checks import Misfit, ObservationCheck, checked_reward
from vecpg.envs.global_generators import seed_process
from vecpg.envs.infos import keeping_info_types
from vecpg.envs.spaces import leaves
from vecpg.errors import EnvError

IN_PLACE = (
    "one observation array in place, so in same-step mode its reset overwrites the final "
    "observation. Return a copy from the env, or pass vecpg a function that makes the env."
)


@contextmanager
def checking_each_env(envs: Any, is_same_step: bool) -> Iterator[bool]:
    """Yields whether the envs could be reached. Those in other processes keep the checks."""
    with ExitStack() as stack:
        if isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
            stack.enter_context(keeping_info_types(envs))
        if isinstance(envs, AsyncVectorEnv):
            _run_in_workers(
                envs, _check_workers_env, [(i, is_same_step) for i in range(envs.num_envs)]
            )
            yield True
            return
        singles = getattr(envs, "envs", None)  # as in SyncVectorEnv and SB3's DummyVecEnv
        are_reached = isinstance(singles, list) and all(isinstance(e, gym.Env) for e in singles)
        for index, env in enumerate(singles if singles and are_reached else ()):
            stack.callback(_Checked(env, index, is_same_step).remove)
        yield are_reached


def seed_workers(envs: AsyncVectorEnv, seed: int) -> None:
    """They were forked with one state of the global generators, and would all draw alike."""
    _run_in_workers(envs, seed_process, [(seed + index,) for index in range(envs.num_envs)])


class _Checked:
    """Takes the place of one env's `reset` and `step`."""

    def __init__(self, env: gym.Env[Any, Any], index: int, is_same_step: bool) -> None:
        self._env, self._index, self._is_same_step = env, index, is_same_step
        self._reset, self._step = env.reset, env.step
        self._replaced = {name: vars(env)[name] for name in vars(env).keys() & {"reset", "step"}}
        self._check = ObservationCheck(env.observation_space)
        self._first: Any = None
        self._final: tuple[Any, Any] | None = None  # a timeout's observation, and a copy of it
        vars(env).update(reset=self.reset, step=self.step)

    def remove(self) -> None:
        if vars(self._env).get("step") == self.step:
            del self._env.reset, self._env.step
            vars(self._env).update(self._replaced)

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self._reset(**kwargs)
        final, self._final = self._final, None
        for leaf in leaves(self._env.observation_space) if final else ():
            if final and not np.array_equal(*map(leaf.pick, final), leaf.is_supported):
                raise EnvError(f"env {self._index} rewrites {IN_PLACE}")
        try:
            self._first = self._check(observation)
        except Misfit as misfit:
            raise misfit.in_env(self._index) from None
        return self._first, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._step(action)
        try:
            reward = checked_reward(reward)
            observation = self._checked(observation, terminated)
        except Misfit as misfit:
            raise misfit.in_env(self._index) from None
        if truncated and self._is_same_step and not terminated:
            self._final = observation, deepcopy(observation)
        return observation, reward, terminated, truncated, info

    def _checked(self, observation: Any, is_terminal: bool) -> Any:
        try:
            return self._check(observation)
        except Misfit:
            if is_terminal:  # it is never read
                return self._first
            raise


class _CalledOnArrival:
    """Calls a function in the process that unpickles it."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _run_in_workers(envs: AsyncVectorEnv, function: Any, arguments: list[tuple[Any, ...]]) -> None:
    envs.set_attr("_vecpg", [_CalledOnArrival(function, one) for one in arguments])


def _check_workers_env(index: int, is_same_step: bool) -> None:
    """The env is a local variable of gymnasium's worker loop, which is receiving a message."""
    frame: Any = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("env"), gym.Env):
        frame = frame.f_back
    if frame and not isinstance(getattr(frame.f_locals["env"].step, "__self__", None), _Checked):
        _Checked(frame.f_locals["env"], index, is_same_step)
