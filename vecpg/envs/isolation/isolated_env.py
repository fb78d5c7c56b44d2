"""The outermost wrapper of each env that vecpg makes from code other than gymnasium's own."""

import os
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym

from vecpg.envs.adapters.other_libraries import TransparentWrapper, innermost
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.errors import InputError

# An env's first steps show which global generators it draws from: at least the first number of
# steps and a whole episode, and at most the second number.
_MIN_WATCHED_STEPS, _MAX_WATCHED_STEPS = 32, 256

_in_use: "WeakValueDictionary[int, IsolatedEnv]" = WeakValueDictionary()  # by the id of the env
if hasattr(os, "register_at_fork"):  # a child has copies of the envs
    os.register_at_fork(after_in_child=_in_use.clear)


class IsolatedEnv(TransparentWrapper):
    """Claims an env object for one column, and gives it its own streams of the global generators.

    So its draws do not depend on which other envs share its process. An env that does not draw
    from them is stepped directly once that is known.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._vecpg_key = id(innermost(env))
        if _in_use.setdefault(self._vecpg_key, self) is not self:
            raise InputError(
                "the env's function returned an env that is already in use, and one env cannot be "
                "stepped as many. Make a new env inside the function, as in lambda: MyEnv()."
            )
        self._vecpg_streams: Any = None  # from the first reset on
        self._vecpg_steps, self._vecpg_has_ended, self._vecpg_is_watched = 0, False, True

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if self._vecpg_streams is None:
            self._vecpg_streams = RngStreams(seed or 0)
            _seed_spaces(self.unwrapped, seed or 0)
        elif seed is not None and self._vecpg_streams:
            self._vecpg_streams.seed(seed)
        if not self._vecpg_streams:
            return self.env.reset(seed=seed, options=options)
        with self._vecpg_streams:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        with self._vecpg_streams:
            result = self.env.step(action)
        if self._vecpg_is_watched:
            self._vecpg_steps += 1
            self._vecpg_has_ended = self._vecpg_has_ended or result[2] or result[3]
            enough = _MIN_WATCHED_STEPS if self._vecpg_has_ended else _MAX_WATCHED_STEPS
            if self._vecpg_steps >= enough:
                self._vecpg_is_watched = False
                self._vecpg_streams.drop_unused()
                if not self._vecpg_streams:
                    self.step = self.env.step  # type: ignore[method-assign]
        return result

    def release(self) -> None:
        """Let go of the env without closing it."""
        if _in_use.get(self._vecpg_key) is self:
            del _in_use[self._vecpg_key]

    def close(self) -> None:
        self.release()
        self.env.close()


def _seed_spaces(env: gym.Env[Any, Any], seed: int) -> None:
    """For an env that samples from them. It gets copies, as a class's spaces are shared."""
    for offset, name in enumerate(("action_space", "observation_space"), 1):
        if isinstance(space := getattr(env, name, None), gym.Space):
            space = (
                deepcopy(space)
                if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple)
                else copy(space)
            )
            with suppress(
                AttributeError, NotImplementedError
            ):  # a property, or a space that has no seed
                space.seed(seed + (offset << 32))
                setattr(env, name, space)
