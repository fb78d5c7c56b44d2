"""A vector env that the user made, with vecpg's checks on each of its envs.

Gymnasium casts and reshapes what they return silently, so a check afterwards comes too late.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from types import FrameType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from vecpg.envs.checks import BadEnvOutput, ObservationCheck, checked_reward
from vecpg.envs.interface import GymEnv, GymReset, GymStep
from vecpg.envs.isolation.global_generators import seed_process
from vecpg.envs.spaces import leaves
from vecpg.errors import EnvError

REWRITES_IN_PLACE = (
    "rewrites one observation array in place, so in same-step mode its reset overwrites the final "
    "observation. Return a copy from the env, or pass vecpg a function that makes the env."
)


@contextmanager
def checking_each_env(envs: object, is_same_step: bool) -> Iterator[bool]:
    """Add the checks for the length of the block, and yield whether the envs could be reached."""
    if merges_infos := isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
        _keep_info_types(envs)
    try:
        yield for_each_env(envs, _start_checking, is_same_step)
    finally:
        if merges_infos:
            vars(envs).pop("_add_info", None)
        # An AsyncVectorEnv keeps the checks, as its workers may be gone on exit.
        if not isinstance(envs, AsyncVectorEnv):
            for_each_env(envs, _stop_checking)


def seed_worker(_: GymEnv, index: int, seed: int) -> None:
    """Seed a worker's global generators. As forks of one process, all would draw alike."""
    seed_process(seed + index)


def for_each_env(envs: object, function: Callable[..., None], *arguments: object) -> bool:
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


def replace_methods(env: object, **methods: object) -> Callable[[], None]:
    """Replace methods on this one object, and return a function that restores them."""
    # Not through `vars`, after which Python reads all of an object's attributes more slowly.
    originals = {name: getattr(env, name) for name in methods}
    for name, method in methods.items():
        setattr(env, name, method)

    def undo() -> None:
        for name, method in originals.items():
            delattr(env, name)
            if getattr(env, name) != method:  # the original was set on the object too
                setattr(env, name, method)

    return undo


def _keep_info_types(envs: Any) -> None:
    """Make a batch of infos hold objects where its entries differ in type or shape.

    Gymnasium casts all envs' entries to the first one's type, so that 0.5 after 0 becomes 0.
    """
    original = envs._add_info

    def add_info(batches: dict[str, object], info: dict[str, object], env: int) -> object:
        for key in batches.keys() & info.keys():
            batch, value = batches[key], info[key]
            if isinstance(batch, np.ndarray) and batch.dtype != object:
                is_numeric = isinstance(value, (int, float, np.generic, np.ndarray))
                array = np.asarray(value if is_numeric else None)
                if (array.dtype, array.shape) != (batch.dtype, batch.shape[1:]):
                    batches[key] = np.fromiter(batch, object, len(batch))
        return original(batches, info, env)

    envs._add_info = add_info


def _start_checking(env: Any, index: int, is_same_step: bool) -> None:
    if not hasattr(env, "_vecpg_stop_checking"):
        checks = _EnvChecks(env, index, is_same_step)
        env._vecpg_stop_checking = replace_methods(env, reset=checks.reset, step=checks.step)


def _stop_checking(env: GymEnv, _: int) -> None:
    if restore := vars(env).pop("_vecpg_stop_checking", None):
        restore()


class _EnvChecks:
    """Checked versions of one env's `reset` and `step`."""

    def __init__(self, env: GymEnv, index: int, is_same_step: bool) -> None:
        self._index, self._is_same_step = index, is_same_step
        self._reset, self._step = env.reset, env.step
        self._check = ObservationCheck(env.observation_space)
        self._leaves = [leaf for leaf in leaves(env.observation_space) if leaf.is_supported]
        self._filler: object = None  # stands in for a terminal observation that fails the check
        self._final: tuple[object, object] | None = None  # a timeout's observation, and its copy

    def reset(self, **kwargs: Any) -> GymReset:
        observation, info = self._reset(**kwargs)
        if self._final:
            final, copy = self._final
            self._final = None
            for leaf in self._leaves:
                if not np.array_equal(leaf.pick(final), leaf.pick(copy), equal_nan=True):
                    raise EnvError(f"env {self._index} {REWRITES_IN_PLACE}")
        try:
            self._filler = self._check(observation)
        except BadEnvOutput as error:
            raise error.in_env(self._index) from None
        return self._filler, info

    def step(self, action: object) -> GymStep:
        observation, reward, terminated, truncated, info = self._step(action)
        try:
            reward = checked_reward(reward)
            try:
                observation = self._check(observation)
            except BadEnvOutput:
                if not terminated:
                    raise
                observation = self._filler  # a terminal observation is never read
        except BadEnvOutput as error:
            raise error.in_env(self._index) from None
        if truncated and self._is_same_step and not terminated:
            self._final = observation, deepcopy(observation)
        return observation, reward, terminated, truncated, info


class _CallInWorker:
    """When a worker of AsyncVectorEnv unpickles this, it calls a function with its env."""

    def __init__(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return _call_with_workers_env, self._call


def _call_with_workers_env(function: Callable[..., None], arguments: tuple[object, ...]) -> None:
    """Find the env among the locals of the worker's loop, which is unpickling a message."""
    frame: FrameType | None = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("env"), gym.Env):
        frame = frame.f_back
    if frame:
        function(frame.f_locals["env"], *arguments)
