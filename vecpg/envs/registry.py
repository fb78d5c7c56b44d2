"""Finding envs and wrappers by name, and carrying gymnasium's registry to a worker."""

import ast
import importlib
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
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.errors import InputError

_PACKAGES = {
    "ALE/": "ale_py",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
    "vecpg/": "vecpg.envs.builtin.tensor_cartpole",
}


def imported(module: str) -> Any:
    """A module that is installed, or else one in the current folder."""
    if module not in sys.modules and not importlib.util.find_spec(module.partition(".")[0]):
        sys.path.extend({os.getcwd()} - {*sys.path})
    return _import_repeatably(module)


def _import_repeatably(module: str) -> Any:
    """What a module draws at random as it loads is then the same in every run and process."""
    if module not in sys.modules:
        with RngStreams(0).in_effect():
            importlib.import_module(module)
    return importlib.import_module(module)


def find_wrapper(text: str) -> Callable[..., Any]:
    """From `module:Class` or `module:Class(arguments)`, whose arguments are only ever literals."""
    path, bracket, rest = text.partition("(")
    module, _, name = path.strip().replace(":", ".").rpartition(".")
    try:
        wrapper = getattr(imported(module or "gymnasium.wrappers"), name)
    except Exception as error:  # importing runs the module, which can raise anything
        raise InputError(f"cannot find the wrapper {path}: {error}") from error
    try:
        call: Any = ast.parse(f"_{bracket}{rest}" if bracket else "_()", mode="eval").body
        if not isinstance(call.func, ast.Name) or not all(word.arg for word in call.keywords):
            raise ValueError
        args = [ast.literal_eval(argument) for argument in call.args]
        kwargs = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError, RecursionError):
        raise InputError(f"the arguments in {text} must be literals, such as (size=4)") from None
    # A run's config names its wrappers, so anything else would let a file call any function.
    if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)):
        raise InputError(f"{path} is not a subclass of gymnasium.Wrapper")
    try:
        inspect.signature(wrapper).bind(None, *args, **kwargs)
    except TypeError as error:
        raise InputError(f"the arguments in {text} do not fit the wrapper: {error}") from None
    return partial(_wrapped, wrapper, args, kwargs)


def _wrapped(wrapper: Any, args: list[Any], kwargs: dict[str, Any], env: Any) -> Any:
    return wrapper(env, *args, **kwargs)


def find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if not module and name not in gym.registry:
        module = next((own for start, own in _PACKAGES.items() if name.startswith(start)), "")
    try:
        if module:
            imported(module)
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
    """Other processes never import the user's script, so its classes must travel by value."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return replace(spec, entry_point=load_entry_point(spec.entry_point))
    return spec


def load_entry_point(entry_point: Any) -> Any:
    if not isinstance(entry_point, str):
        return entry_point
    _import_repeatably(entry_point.partition(":")[0])
    return registration.load_env_creator(entry_point)


def packed_registry() -> list[bytes]:
    """The specs, packed so that reading one does not yet import its env's module."""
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
    """Know the ids that the parent knows, wherever it registered them."""
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for pickled in packed:
        with suppress(Exception):
            spec = pickle.loads(pickled)
            gym.registry[spec.id] = spec


def _call_pickled(function: bytes, /, **kwargs: Any) -> Any:
    return pickle.loads(function)(**kwargs)
