"""Finding envs and wrappers by name, and carrying gymnasium's registry to a worker."""

import ast
import importlib.util
import inspect
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import ModuleType

import cloudpickle
import gymnasium as gym
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from vecpg.envs.interface import GymEnv
from vecpg.envs.isolation.imports import import_repeatably, load_entry_point
from vecpg.errors import InputError

# The module that registers the ids with each prefix.
_MODULES_BY_PREFIX = {
    "ALE/": "ale_py",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
    "vecpg/": "vecpg.envs.builtin.tensor_cartpole",
}


def _import(module: str) -> ModuleType:
    """Import a module that is installed, or else one in the current folder."""
    is_known = module in sys.modules or importlib.util.find_spec(module.partition(".")[0])
    if not is_known and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return import_repeatably(module)


def find_wrapper(text: str) -> Callable[[GymEnv], GymEnv]:
    """The wrapper that `module:Class` or `module:Class(literal arguments)` describes."""
    path, bracket, rest = text.partition("(")
    module, _, name = path.strip().replace(":", ".").rpartition(".")
    try:
        wrapper = getattr(_import(module or "gymnasium.wrappers"), name)
    except Exception as error:  # importing runs the module, which can raise anything
        raise InputError(f"cannot find the wrapper {path}: {error}") from error
    try:
        args, kwargs = _literal_arguments(f"({rest}" if bracket else "()")
    except SyntaxError, ValueError, TypeError, MemoryError, RecursionError:
        raise InputError(f"the arguments in {text} must be literals, such as (size=4)") from None
    # A run's config names its wrappers, so anything else would let a file call any function.
    if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)):
        raise InputError(f"{path} is not a subclass of gymnasium.Wrapper")
    try:
        inspect.signature(wrapper).bind(None, *args, **kwargs)
    except TypeError as error:
        raise InputError(f"the arguments in {text} do not fit the wrapper: {error}") from None
    return partial(_wrap, wrapper, args, kwargs)


def _literal_arguments(text: str) -> tuple[list[object], dict[str, object]]:
    """The positional and keyword arguments in a text such as `(1, size=4)`."""
    call = ast.parse(f"_{text}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError("not a single call")
    kwargs = {}
    for keyword in call.keywords:
        if keyword.arg is None:
            raise ValueError("** is not allowed")
        kwargs[keyword.arg] = ast.literal_eval(keyword.value)
    return [ast.literal_eval(argument) for argument in call.args], kwargs


def _wrap(wrapper: type, args: list[object], kwargs: dict[str, object], env: GymEnv) -> GymEnv:
    return wrapper(env, *args, **kwargs)


def find_spec(env_id: str) -> EnvSpec:
    """The spec of `Name-v0` or `module:Name-v0`. Without a version, that of the newest."""
    module, _, name = env_id.rpartition(":")
    if not module and name not in gym.registry:
        for prefix, candidate in _MODULES_BY_PREFIX.items():
            if name.startswith(prefix):
                module = candidate
    try:
        if module:
            _import(module)
        namespace, base, version = registration.parse_env_id(name)
        if version is None and name not in gym.registry:
            version = registration.find_highest_version(namespace, base)
        return _portable(gym.spec(registration.get_env_id(namespace, base, version)))
    except ImportError as error:
        raise InputError(
            f"cannot import {module} for {env_id}: {error}. Install it, or run from its folder."
        ) from error
    except gym.error.Error as error:
        hint = " If a package registers it, write the id as package:Name-v0."
        is_unknown = isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound)
        raise InputError(f"cannot use {env_id}: {error}{hint if is_unknown else ''}") from error


def _portable(spec: EnvSpec) -> EnvSpec:
    """Load an entry point that is in the user's script, which other processes never import."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return replace(spec, entry_point=load_entry_point(spec.entry_point))
    return spec


def packed_registry() -> list[bytes]:
    """The pickled specs. Unpickling one does not yet import its env's module."""
    packed = []
    for spec in gym.registry.values():
        with suppress(Exception):  # most likely an id that this run does not use
            spec = _portable(spec)
            if callable(spec.entry_point):
                deferred = partial(_call_pickled, cloudpickle.dumps(spec.entry_point))
                spec = replace(spec, entry_point=deferred, vector_entry_point=None)
            packed.append(cloudpickle.dumps(spec))
    return packed


def adopt_registry(packed: list[bytes]) -> None:
    """Register the parent's specs in this process."""
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for pickled in packed:
        with suppress(Exception):
            spec = pickle.loads(pickled)
            gym.registry[spec.id] = spec


def _call_pickled(function: bytes, /, **kwargs: object) -> GymEnv:
    return pickle.loads(function)(**kwargs)
