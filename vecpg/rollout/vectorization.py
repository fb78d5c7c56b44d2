"""Choosing how a run's envs are stepped, and opening them that way."""

from contextlib import closing
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from vecpg.config.options import Config, flag
from vecpg.envs import vector
from vecpg.envs.adapters.async_vector_env import FORKS
from vecpg.envs.adapters.autoreset import adapt
from vecpg.envs.adapters.other_libraries import unwrapped_env
from vecpg.envs.builtin import twins
from vecpg.envs.group import EnvGroup
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.observations import image_axes
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.rollout.samplers.interface import SelfSamplingEnvs
from vecpg.rollout.workers.placement import named_workers, place_envs
from vecpg.rollout.workers.pool import WorkerPool

# Below these, a worker's start or its hand-overs cost more than it saves. Above them even one
# worker beats SyncVectorEnv, which spends some 8 microseconds a step on its own bookkeeping.
_MIN_STEPS_FOR_WORKERS = 50_000
_MIN_ROLLOUT_FOR_WORKERS = 32
# A native env's step has a fixed cost of about this many single steps.
_MIN_NATIVE_ENVS_PER_CORE = 8
_MAX_PROCESSES = 256  # of --vectorization async


class Opened(NamedTuple):
    """A run's envs, and what was chosen about them."""

    envs: Any  # a VectorAdapter, EnvGroup, WorkerPool or CompiledEnvs
    config: Config  # with each choice about the envs made
    reason: str | None = None  # why they stay in this process, though workers would be faster
    state: SharedState | None = None  # workers or a twin are valid while this is unchanged


def open_envs(env: object, config: Config, in_loop: bool, has_user_modules: bool) -> Opened:
    """Open the envs of an `EnvSource`, or adapt the user's vector env.

    `in_loop` says that the caller's code runs between reports, and may change what the envs see.
    """
    if not isinstance(env, EnvSource):
        envs = adapt(env, config.autoreset, None, config.timeout_key, config.action_masks)
        config = replace(config, vectorization=vectorization_of(env), autoreset=envs.mode)
        return Opened(envs, config)
    config = _with_path(env, config)
    path = config.vectorization
    if path == "workers" and config.engine == "compiled":  # once here, and not in each fork
        for module in ("vecpg.engines.compiled.actor", "vecpg.rollout.samplers.host"):
            import_module(module)
    if path == "workers" and config.auto_sampling:
        workers = _worker_count(config)
        if workers == 1:  # one worker would only take turns with this process
            return _open(env, replace(config, num_workers=0))
        placed = place_envs(env, config.num_envs, workers, in_loop, has_user_modules)
        config = replace(config, num_workers=0 if placed.reason else workers)
        return Opened(placed.envs, config, placed.reason, placed.state)
    may_be_twin = path == "compiled" or (path == "native" and config.auto_sampling)
    state = None
    if in_loop and may_be_twin and twins.has_twin(env):
        state = twins.shared_state_of_twin(env)
    return _open(env, config)._replace(state=state)


def _worker_count(config: Config) -> int:
    return min(config.num_workers or config.cores, config.num_envs)


def _with_path(source: EnvSource, config: Config) -> Config:
    """The config with a `vectorization` other than "auto"."""
    if config.vectorization == "auto" and config.num_workers is not None:
        return replace(config, vectorization="workers")
    auto_chose_twin = config.auto_sampling and config.vectorization in ("compiled", "native")
    if auto_chose_twin and twins.is_patched(source):  # the twin no longer matches the env
        config = replace(config, vectorization="auto", autoreset=None)
    if config.vectorization != "auto":
        return config
    return replace(config, vectorization=_fastest_path(source, config))


def vectorization_of(envs: object) -> str:
    """The `vectorization` that describes a vector env that the user made."""
    if isinstance(unwrapped_env(envs), SyncVectorEnv):
        return "sync"
    return "async" if isinstance(unwrapped_env(envs), AsyncVectorEnv) else "native"


def _fastest_path(source: EnvSource, config: Config) -> str:
    """Choose by rule and never by timing, so that the same command gives the same weights."""
    if source.prefers_native:
        return "native"
    if config.autoreset:
        return "sync"
    definition = config.engine == "compiled" and (source.definition or twins.twin_of(source))
    if definition and not image_axes(definition.observation_space):
        return "compiled"
    min_steps = _MIN_STEPS_FOR_WORKERS * (1 if config.engine == "compiled" else 4)
    workers_pay = (
        config.total_timesteps >= min_steps
        and config.num_envs * config.num_steps >= _MIN_ROLLOUT_FOR_WORKERS
    )
    min_native_envs = _MIN_NATIVE_ENVS_PER_CORE * (min(config.cores, 4) if workers_pay else 1)
    is_as_registered = not (source.is_changed or twins.is_patched(source))
    if vector.has_native(source) and is_as_registered and config.num_envs >= min_native_envs:
        return "native"
    return "workers" if workers_pay else "sync"


def _open(source: EnvSource, config: Config) -> Opened:
    path, num_envs = config.vectorization, config.num_envs
    _refuse_ignored(config, "autoreset", "sync", "async", "native")
    _refuse_ignored(config, "num_workers", "workers")
    if path == "workers" and config.num_workers == 0:
        return Opened(EnvGroup.from_source(source, range(num_envs)), config)
    if path == "workers":
        workers = _worker_count(config)
        pool = named_workers(source, num_envs, workers)
        return Opened(pool, replace(config, num_workers=workers))
    if path == "compiled":
        return Opened(_open_compiled(source, config), config)
    if path == "native":
        envs = vector.build_native(source, num_envs, config.autoreset, config.cores)
        return Opened(envs, replace(config, autoreset=envs.mode))
    mode = config.autoreset or "same-step"
    config = replace(config, autoreset=mode)
    if path == "sync":
        return Opened(vector.build_sync(source, num_envs, mode), config)
    if num_envs > _MAX_PROCESSES:
        raise InputError(
            f"--vectorization async starts a process per env, and takes at most {_MAX_PROCESSES}. "
            "Use --vectorization workers."
        )
    # The spaces come from a short-lived worker, as a simulator may start only once per process.
    with closing(WorkerPool(source, 1, 1, FORKS)) as pool:
        description = pool.description
    return Opened(vector.build_async(source, num_envs, mode, description), config)


def _open_compiled(source: EnvSource, config: Config) -> SelfSamplingEnvs:
    if config.engine != "compiled":
        raise InputError("--vectorization compiled needs --engine compiled: a plain MLP on the CPU")
    definition = source.definition or twins.twin_of(source)
    if not definition:
        raise InputError(
            f"{source.name} has no compiled form. That takes a vecpg.CompiledEnv, or one of "
            "gymnasium's classic control envs without kwargs, wrappers or changes. "
            "Use --vectorization auto."
        )
    from vecpg.rollout.samplers.compiled import CompiledEnvs

    return CompiledEnvs(definition, config.num_envs, config.cores)


def _refuse_ignored(config: Config, name: str, *paths: str) -> None:
    """Raise if the option `name` is set, though only other `paths` use it."""
    if getattr(config, name) is not None and config.vectorization not in paths:
        raise InputError(
            f"--vectorization {config.vectorization} would ignore {flag(name)}. Leave it out, or "
            f"use --vectorization {' or '.join(paths)}."
        )
