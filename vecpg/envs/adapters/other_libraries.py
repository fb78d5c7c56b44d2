"""What differs between libraries: gym, Stable-Baselines3, EnvPool, Isaac Lab and gymnasium.

They are recognised by their attributes, so that vecpg imports none of them.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from vecpg.arrays import ArrayT
from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import TIMEOUT_KEYS, Infos, info_entry
from vecpg.envs.interface import (
    EnvDescription,
    GymEnv,
    GymReset,
    GymStep,
    TransparentWrapper,
    common_description,
)
from vecpg.envs.spaces import GymSpace
from vecpg.errors import InputError

_NORMALISING_WRAPPERS = "NormalizeObservation", "NormalizeReward", "VecNormalize"
_ENVPOOL_NO_LIMIT = 2**31 - 1

# Wrappers


def unwrapped_env(env: object) -> Any:
    return getattr(env, "unwrapped", env)


def wrapper_chain(env: object) -> Iterator[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from wrapper_chain(env.env)
    elif isinstance(env, _DuckTypedEnv):
        yield from env.foreign_layers
    elif hasattr(env, "venv"):  # Stable-Baselines3
        yield from wrapper_chain(env.venv)


def check_normalising(wrapper: object, may_refuse: bool = False) -> None:
    """Warn of a wrapper with running statistics, or refuse one that the policy would depend on."""
    name = type(wrapper).__name__
    if name not in _NORMALISING_WRAPPERS or not getattr(wrapper, "update_running_mean", True):
        return
    message = (
        f"the statistics of the {name} wrapper are not saved with the policy. Remove the wrapper: "
        "vecpg normalises observations and rewards itself."
    )
    if may_refuse and name == "NormalizeObservation":
        raise InputError(message)
    warnings.warn(message, stacklevel=1)


# Spaces and time limits


def describe(env: GymEnv) -> EnvDescription:
    """One env's spaces, and the shortest of its time limits."""
    timers = [layer for layer in wrapper_chain(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    time_limit = min((timer._max_episode_steps for timer in timers), default=None)
    return EnvDescription(env.observation_space, env.action_space, time_limit)


def vector_time_limit(envs: object) -> int | None:
    """The time limit that all envs of a vector env share, if it can be found."""
    if isinstance(envs, SyncVectorEnv):
        return common_description([describe(env) for env in envs.envs]).time_limit
    if isinstance(envs, AsyncVectorEnv):
        # Asking a worker for an attribute that it lacks would end it.
        has_limits = all(envs.call("has_wrapper_attr", "_max_episode_steps"))
        limits = set(envs.get_attr("_max_episode_steps")) if has_limits else set()
        return limits.pop() if len(limits) == 1 else None
    limit = getattr(envs, "max_episode_steps", None) or getattr(envs, "max_episode_length", None)
    with suppress(AttributeError, LookupError, TypeError):
        limit = limit or getattr(envs, "config", {})["max_episode_steps"]  # EnvPool
    return int(limit) if limit and 0 < limit < _ENVPOOL_NO_LIMIT else None


def single_spaces(envs: object) -> tuple[GymSpace, GymSpace]:
    """One env's observation space and action space."""

    def find(name: str) -> GymSpace:
        for owner in (envs, unwrapped_env(envs)):
            if hasattr(owner, f"single_{name}"):
                return _gymnasium_space(getattr(owner, f"single_{name}"))
        return _gymnasium_space(getattr(envs, name))

    return find("observation_space"), find("action_space")


def _gymnasium_space(space: Any) -> GymSpace:
    """Convert another library's space, such as gym's, by the name of its class."""
    if isinstance(space, spaces.Space):
        return space
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, np.dtype(space.dtype).type)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict({key: _gymnasium_space(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple(map(_gymnasium_space, space.spaces))
    return space


# Resetting and stepping


def seeded_reset(env: Any, seed: int | None, **options: object) -> GymReset:
    """Reset an env or a vector env, even if its `reset` takes no seed or returns no info."""
    if seed is None:
        result = env.reset(**options)
    elif _takes_seed(env.reset):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
            result = env.reset(seed=seed, **options)
    else:
        if hasattr(env, "seed"):
            env.seed(seed)
        result = env.reset()
    if isinstance(result, tuple) and len(result) == 2:  # which may also be a Tuple observation
        infos = result[1]
        if isinstance(infos[0] if isinstance(infos, list) and infos else infos, Mapping):
            return result
    return result, {}


def _takes_seed(reset: Callable[..., object]) -> bool:
    parameters = inspect.signature(reset).parameters.values()
    return any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)


def with_two_flags(result: object, truncated: bool | None) -> tuple[Any, ...]:
    """The five values of a step. A single `done` flag becomes `terminated`, beside `truncated`."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        got = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise BadEnvOutput(
            f"{got} from step, which must return observation, reward, terminated, truncated and "
            "info."
        )
    if len(result) == 5:
        return tuple(result)
    observation, reward, done, info = result
    return observation, reward, done, truncated, info


def timeout_keys(user_key: str | None) -> tuple[str, ...]:
    return (user_key,) if user_key else TIMEOUT_KEYS


def timeout_marks(infos: Infos, keys: tuple[str, ...]) -> list[Any]:
    """The batches of flags under `keys`, in a vector env's infos and in their `final_info`."""
    if not keys:
        return []
    final_infos = info_entry(infos, "final_info") if isinstance(infos, Mapping) else None
    places = [infos] if final_infos is None else [infos, final_infos]
    entries = (info_entry(place, key) for place in places for key in keys)
    return [marks for marks in entries if marks is not None]


def apply_timeout_marks(
    terminated: ArrayT, truncated: ArrayT, marks: ArrayT
) -> tuple[ArrayT, ArrayT]:
    """Turn marked terminations into truncations. Where both flags are set, both stay."""
    timed_out = terminated & marks & ~truncated
    return terminated & ~timed_out, truncated | timed_out


# Vector envs


def is_batched(env: object) -> bool:
    """Whether `env` is a vector env. Isaac Lab's, mjlab's and SB3's do not subclass `VectorEnv`."""
    is_env = hasattr(env, "step") and not isinstance(env, type)
    return isinstance(env, VectorEnv) or (is_env and hasattr(unwrapped_env(env), "num_envs"))


def batched_method(envs: Any, name: str) -> Callable[[], object] | None:
    """A function that calls the method `name` of every env, or None if they lack it."""
    if isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
        all_have_it = all(envs.call("has_wrapper_attr", name))
        return (lambda: list(envs.call(name))) if all_have_it else None
    if hasattr(envs, "env_method"):  # Stable-Baselines3
        return (lambda: list(envs.env_method(name))) if envs.has_attr(name) else None
    return getattr(envs, name, None)


def infos_after_reset(envs: object, infos: Any) -> Infos:
    """The infos that go with the next observations. SB3 keeps those of its resets apart."""
    if not hasattr(envs, "reset_infos"):
        return infos
    return [
        step_info if step_info and "terminal_observation" not in step_info else reset_info
        for step_info, reset_info in zip_longest(infos or (), envs.reset_infos)
    ]


# Single envs


class GymApiAdapter(TransparentWrapper):
    """Gives any single env gymnasium's API: a seeded reset, and two flags that tell timeouts."""

    def __init__(self, env: object, timeout_key: str | None) -> None:
        super().__init__(env if isinstance(env, gym.Env) else _DuckTypedEnv(env))
        self._timeout_keys = timeout_keys(timeout_key)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> GymReset:
        if options:
            return seeded_reset(self.env, seed, options=options)
        return seeded_reset(self.env, seed)

    def step(self, action: object) -> GymStep:
        result = self.env.step(action)
        if type(result) is not tuple or len(result) != 5:
            result = with_two_flags(result, truncated=False)
        observation, reward, terminated, truncated, info = result
        if terminated and not truncated and self._marks_timeout(info):
            return observation, reward, False, True, info
        return result

    def _marks_timeout(self, info: object) -> bool:
        return isinstance(info, Mapping) and any(map(info.get, self._timeout_keys))


class _DuckTypedEnv(GymEnv):
    """A gymnasium.Env that forwards to an env of another base class, such as gym's."""

    def __init__(self, env: object) -> None:
        self.foreign_layers = [env]  # gym's wrappers also keep the next layer in `env`
        inner = getattr(env, "env", None)
        while hasattr(inner, "step") and not any(inner is layer for layer in self.foreign_layers):
            self.foreign_layers.append(inner)
            inner = getattr(inner, "env", None)
        self.observation_space, self.action_space = single_spaces(env)
        for name in ("reset", "step", "render", "close"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))

    def __getattr__(self, name: str) -> object:
        # Through __dict__, so that it does not recurse while the env is being unpickled.
        return getattr(self.__dict__.get("foreign_layers", [None])[0], name)

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        # Not `hasattr`: gym's wrappers pass on reads, but not writes.
        owners = [layer for layer in self.foreign_layers if name in dir(layer)]
        if owners or force:
            setattr(owners[0] if owners else self.foreign_layers[-1], name, value)
        return bool(owners or force)


def quieten_mujoco() -> None:
    """Make MuJoCo warn through Python and not into a file, and drop HalfCheetah's usual warning."""

    def warn(message: str) -> None:
        if "settotalmass" not in message:
            warnings.warn(f"MuJoCo: {message}", stacklevel=1)

    mujoco = sys.modules.get("mujoco")
    if mujoco and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(warn)
