"""The outermost wrapper of each env that vecpg makes from code other than gymnasium's own."""

import os
from contextlib import suppress
from copy import copy, deepcopy
from weakref import WeakValueDictionary

import gymnasium as gym

from vecpg.envs.interface import GymEnv, GymReset, GymStep, TransparentWrapper
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.errors import InputError

# An env is watched for draws from the global generators for one episode, within these limits.
_MIN_WATCHED_STEPS = 32
_MAX_WATCHED_STEPS = 256

_in_use: WeakValueDictionary[int, IsolatedEnv] = WeakValueDictionary()  # by the id of the env
if hasattr(os, "register_at_fork"):  # a child has copies of the envs
    os.register_at_fork(after_in_child=_in_use.clear)


class IsolatedEnv(TransparentWrapper):
    """Gives an env its own streams of the global generators, and refuses one that is in use.

    So its draws do not depend on which other envs share its process. An env that does not draw
    from them is stepped directly once that is known. Attributes have a prefix so that `get_attr`
    cannot mistake them for the env's.
    """

    _vecpg_streams: RngStreams  # from the first reset on

    def __init__(self, env: GymEnv, innermost: object) -> None:
        super().__init__(env)
        self._vecpg_key = id(innermost)
        if _in_use.setdefault(self._vecpg_key, self) is not self:
            raise InputError(
                "the env's function returned an env that is already in use, and one env cannot be "
                "stepped as many. Make a new env inside the function, as in lambda: MyEnv()."
            )
        self._vecpg_has_started = False
        self._vecpg_is_watched = True
        self._vecpg_steps = 0
        self._vecpg_has_ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> GymReset:
        if not self._vecpg_has_started:
            self._vecpg_has_started = True
            self._vecpg_streams = RngStreams(seed or 0)
            _seed_spaces(self.unwrapped, seed or 0)
        elif seed is not None and self._vecpg_streams:
            self._vecpg_streams.seed(seed)
        if not self._vecpg_streams:
            return self.env.reset(seed=seed, options=options)
        with self._vecpg_streams:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: object) -> GymStep:
        with self._vecpg_streams:
            result = self.env.step(action)
        if self._vecpg_is_watched:
            self._vecpg_steps += 1
            terminated, truncated = result[2:4]
            self._vecpg_has_ended = self._vecpg_has_ended or terminated or truncated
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


def _seed_spaces(env: GymEnv, seed: int) -> None:
    """Give the env seeded copies of its spaces, which it may sample and may share with others."""
    for offset, name in enumerate(("action_space", "observation_space"), 1):
        if isinstance(space := getattr(env, name, None), gym.Space):
            is_nested = isinstance(space, gym.spaces.Dict | gym.spaces.Tuple)
            space = deepcopy(space) if is_nested else copy(space)
            # The attribute may be a read-only property, and the space may have no seed.
            with suppress(AttributeError, NotImplementedError):
                space.seed(seed + (offset << 32))
                setattr(env, name, space)
