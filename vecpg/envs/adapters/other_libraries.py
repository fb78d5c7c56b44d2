"""Envs that keep to other conventions than gymnasium's: older simulators and other libraries."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from vecpg.envs.checks import BadEnvOutput
from vecpg.envs.infos import TIMEOUT_KEYS, info_entry


def base_of(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def wrapper_chain(env: Any) -> Iterator[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from wrapper_chain(env.env)
    elif isinstance(env, _Lookalike):
        yield from env.older_layers
    elif hasattr(env, "venv"):  # Stable-Baselines3's
        yield from wrapper_chain(env.venv)


def innermost(env: Any) -> Any:
    return list(wrapper_chain(env))[-1]


def is_batched(env: Any) -> bool:
    """Isaac Lab's, mjlab's and Stable-Baselines3's batches of envs are no `VectorEnv`."""
    is_env = hasattr(env, "step") and not isinstance(env, type)
    return isinstance(env, VectorEnv) or (is_env and hasattr(base_of(env), "num_envs"))


def single_spaces(envs: Any) -> list[Any]:
    return [
        converted(next(getattr(owner, name) for name, owner in places if hasattr(owner, name)))
        for role in ("observation_space", "action_space")
        for places in [[(f"single_{role}", envs), (f"single_{role}", base_of(envs)), (role, envs)]]
    ]


def converted(space: Any) -> Any:
    """Gymnasium's space for a lookalike, such as one of gym's."""
    match None if isinstance(space, spaces.Space) else type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, np.dtype(space.dtype).type)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict({key: converted(own) for key, own in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple(map(converted, space.spaces))
    return space


def timeout_keys(named: str | None) -> tuple[str, ...]:
    return (named,) if named else TIMEOUT_KEYS


def seeded_reset(env: Any, seed: int | None, **options: Any) -> tuple[Any, Any]:
    """The observation and the info, also where `reset` takes no seed or returns no info."""
    if seed is None:
        result = env.reset(**options)
    elif _takes_seed(env.reset):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
            result = env.reset(seed=seed, **options)
    else:
        getattr(env, "seed", lambda _: None)(seed)
        result = env.reset()
    if isinstance(result, tuple) and len(result) == 2:
        info = result[1][0] if isinstance(result[1], list) and result[1] else result[1]
        if isinstance(info, Mapping):
            return result
    return result, {}


def _takes_seed(reset: Any) -> bool:
    parameters = inspect.signature(reset).parameters.values()
    return any(own.name == "seed" or own.kind is own.VAR_KEYWORD for own in parameters)


def timeout_marks(infos: Any, keys: tuple[str, ...]) -> list[Any]:
    """Each batch of marks that a vector env's infos have."""
    if not keys:
        return []
    places = infos, info_entry(infos, "final_info") if isinstance(infos, Mapping) else None
    found = (info_entry(place, key) for place in places if place is not None for key in keys)
    return [marks for marks in found if marks is not None]


def env_methods(envs: Any, name: str) -> Any:
    """A function that calls this method of each env in a batch; None if they lack it."""
    if isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
        has_it = all(envs.call("has_wrapper_attr", name))
        return (lambda: list(envs.call(name))) if has_it else None
    if hasattr(envs, "env_method"):  # Stable-Baselines3's
        return (lambda: list(envs.env_method(name))) if envs.has_attr(name) else None
    return getattr(envs, name, None)


def infos_after_reset(envs: Any, infos: Any) -> Any:
    """Stable-Baselines3 keeps the infos of resets apart from those that it returns."""
    if not hasattr(envs, "reset_infos"):
        return infos
    pairs = zip(infos or [None] * envs.num_envs, envs.reset_infos, strict=True)
    return [own if own and "terminal_observation" not in own else fresh for own, fresh in pairs]


def with_marks(terminated: Any, truncated: Any, marks: Any) -> tuple[Any, Any]:
    """The flags of an env that gives one `done`, as `terminated`, and marks its timeouts."""
    timed_out = terminated & marks & ~truncated
    return terminated & ~timed_out, truncated | timed_out


class TransparentWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """A wrapper that vecpg adds, and that `set_attr` must therefore never stop at."""

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        is_set = self.env.set_wrapper_attr(name, value, force=False)
        return is_set or (force and self.unwrapped.set_wrapper_attr(name, value))


class GymApiAdapter(TransparentWrapper):
    """Passes gymnasium's envs through, and gives older ones two flags and a seeded reset."""

    def __init__(self, env: Any, timeout_key: str | None) -> None:
        super().__init__(env if isinstance(env, gym.Env) else _Lookalike(env))
        self._timeout_keys = timeout_keys(timeout_key)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return seeded_reset(self.env, seed, **({"options": options} if options else {}))

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if type(result) is not tuple or len(result) != 5:
            result = with_two_flags(result, False)
        if result[2] and isinstance(info := result[4], Mapping):  # noqa: SIM102
            if any(map(info.get, self._timeout_keys)):
                flags = with_marks(np.True_, np.bool_(bool(result[3])), np.True_)
                return *result[:2], *flags, info
        return result


def with_two_flags(result: Any, truncated: Any) -> tuple[Any, ...]:
    """The five values of a step. An env that gives one `done` flag gets this `truncated`."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        got = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise BadEnvOutput(
            f"{got} from step, which must return observation, reward, terminated, truncated and "
            "info."
        )
    return tuple(result) if len(result) == 5 else (*result[:3], truncated, result[3])


class _Lookalike(gym.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self.older_layers = [env]  # gym's wrappers also keep the next layer in `env`
        while hasattr(inner := getattr(self.older_layers[-1], "env", None), "step"):
            if any(inner is layer for layer in self.older_layers):
                break
            self.older_layers.append(inner)
        self.observation_space, self.action_space = single_spaces(env)
        for name in ("reset", "step", "render", "close"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("older_layers", [None])[0], name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        # Not `hasattr`: gym's wrappers pass on reads, but not writes.
        owners = [layer for layer in self.older_layers if name in dir(layer)]
        if owners or force:
            setattr(owners[0] if owners else self.older_layers[-1], name, value)
        return bool(owners or force)
