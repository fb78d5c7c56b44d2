"""A vector env that the user made, with vecpg's checks on each of its envs.

Gymnasium casts and reshapes what they return without a word, so a check afterwards comes too late.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from vecpg.envs.checks import BadEnvOutput, ObservationCheck, checked_reward
from vecpg.envs.infos import keeping_info_types
from vecpg.envs.isolation.global_generators import seed_process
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
        if not isinstance(envs, AsyncVectorEnv):  # whose workers may be gone by then
            stack.callback(for_each_env, envs, _stop_checking)
        yield for_each_env(envs, _start_checking, is_same_step)


def seed_workers(envs: AsyncVectorEnv, seed: int) -> None:
    """They were forked with one state of the global generators, and would all draw alike."""
    for_each_env(envs, _seed_worker, seed)


def for_each_env(envs: Any, function: Callable[..., None], *arguments: Any) -> bool:
    """Call `function(env, index, *arguments)` where each env is. False if they are out of reach."""
    if isinstance(envs, AsyncVectorEnv):
        calls = [_CallInWorker(function, (index, *arguments)) for index in range(envs.num_envs)]
        envs.set_attr("_vecpg_call", calls)
        return True
    singles = getattr(envs, "envs", None)  # as in SyncVectorEnv and SB3's DummyVecEnv
    if not (hasattr(envs, "num_envs") and isinstance(singles, list)):
        return False
    if not all(isinstance(env, gym.Env) for env in singles):
        return False
    for index, env in enumerate(singles):
        function(env, index, *arguments)
    return True


def replace_methods(env: Any, **methods: Any) -> Callable[[], None]:
    """On this one object. The result undoes it."""
    # Not through `vars`, after which Python reads all of an object's attributes more slowly.
    before = {name: getattr(env, name) for name in methods}
    for name, method in methods.items():
        setattr(env, name, method)

    def undo() -> None:
        for name, method in before.items():
            delattr(env, name)
            if getattr(env, name) != method:  # it was the object's own too
                setattr(env, name, method)

    return undo


def _seed_worker(_: Any, index: int, seed: int) -> None:
    seed_process(seed + index)


def _start_checking(env: Any, index: int, is_same_step: bool) -> None:
    if not hasattr(env, "_vecpg_stop_checking"):
        checked = _Checked(env, index, is_same_step)
        env._vecpg_stop_checking = replace_methods(env, reset=checked.reset, step=checked.step)


def _stop_checking(env: Any, _: int) -> None:
    vars(env).pop("_vecpg_stop_checking", lambda: None)()


class _Checked:
    """Takes the place of one env's `reset` and `step`."""

    def __init__(self, env: gym.Env[Any, Any], index: int, is_same_step: bool) -> None:
        self._index, self._is_same_step = index, is_same_step
        self._reset, self._step = env.reset, env.step
        self._check = ObservationCheck(env.observation_space)
        self._leaves = [leaf for leaf in leaves(env.observation_space) if leaf.is_supported]
        self._first: Any = None
        self._final: tuple[Any, Any] | None = None  # a timeout's observation, and a copy of it

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self._reset(**kwargs)
        if self._final:
            (final, copy), self._final = self._final, None
            for leaf in self._leaves:
                if not np.array_equal(leaf.pick(final), leaf.pick(copy), equal_nan=True):
                    raise EnvError(f"env {self._index} rewrites {IN_PLACE}")
        try:
            self._first = self._check(observation)
        except BadEnvOutput as misfit:
            raise misfit.in_env(self._index) from None
        return self._first, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._step(action)
        try:
            reward = checked_reward(reward)
            observation = self._checked(observation, terminated)
        except BadEnvOutput as misfit:
            raise misfit.in_env(self._index) from None
        if truncated and self._is_same_step and not terminated:
            self._final = observation, deepcopy(observation)
        return observation, reward, terminated, truncated, info

    def _checked(self, observation: Any, is_terminal: bool) -> Any:
        try:
            return self._check(observation)
        except BadEnvOutput:
            if is_terminal:  # it is never read
                return self._first
            raise


class _CallInWorker:
    """AsyncVectorEnv cannot pass a worker's env to a function. Unpickling this there does."""

    def __init__(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _call_with_workers_env, self._call


def _call_with_workers_env(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """The env is a local variable of the worker's loop, which is receiving a message."""
    frame: Any = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("env"), gym.Env):
        frame = frame.f_back
    if frame:
        function(frame.f_locals["env"], *arguments)
