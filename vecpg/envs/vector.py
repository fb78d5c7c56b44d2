"""Building gymnasium's vector envs from a source: sync, async and native."""

from functools import partial

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from vecpg.envs.adapters import atari
from vecpg.envs.adapters.async_vector_env import WatchedAsyncVectorEnv
from vecpg.envs.adapters.autoreset import VectorAdapter, adapt
from vecpg.envs.adapters.guard import GuardedEnv
from vecpg.envs.group import EnvGroup
from vecpg.envs.interface import SEED_OFFSET_MAKING, EnvDescription
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.system.machine import usable_cores


def build_sync(source: EnvSource, num_envs: int, autoreset: str) -> VectorAdapter:
    group = EnvGroup.from_source(source, range(num_envs))  # it checks that the spaces agree
    makers = [partial(GuardedEnv, env, i, source.reads_masks) for i, env in enumerate(group.envs)]
    envs = SyncVectorEnv(makers, copy=False, autoreset_mode=_gymnasium_mode(autoreset))
    return _adapted(envs, autoreset, source)


def build_async(
    source: EnvSource, num_envs: int, autoreset: str, description: EnvDescription
) -> VectorAdapter:
    """Make each env in its own process. This one makes none, so it needs their `description`."""
    makers = [partial(_make_in_worker, source, index) for index in range(num_envs)]
    envs = WatchedAsyncVectorEnv(makers, _gymnasium_mode(autoreset), description)
    return _adapted(envs, autoreset, source)


def _adapted(envs: VectorEnv, autoreset: str, source: EnvSource) -> VectorAdapter:
    adapter = adapt(envs, autoreset, envs.close, reads_masks=source.reads_masks)
    adapter.timeout_keys = ()  # each env has turned its own marks into flags
    return adapter


def _make_in_worker(source: EnvSource, index: int) -> GuardedEnv:
    source.enter_process(index)
    return GuardedEnv(source.make(index), index, source.reads_masks)


def build_native(
    source: EnvSource, num_envs: int, autoreset: str | None, cores: int = 0
) -> VectorAdapter:
    """Make the id's own vector env. `cores` limits Atari's threads; 0 allows all."""
    spec = source.maker
    if not (isinstance(spec, EnvSpec) and has_native(source)):
        raise InputError(
            f"{source.name} has no native vector env, or it would leave out the wrappers. "
            "Use --vectorization auto."
        )
    limit, kwargs = source.max_episode_steps, source.kwargs
    if is_atari := atari.is_atari(spec):
        kwargs = atari.vector_kwargs(kwargs, limit, min(cores or usable_cores(), num_envs))
    elif limit:
        kwargs = kwargs | {"max_episode_steps": limit}
    make = partial(gym.make_vec, spec, num_envs, "vector_entry_point", **kwargs)
    with RngStreams(SEED_OFFSET_MAKING + source.first_seed):
        envs = source.call_explaining_errors(make, None)
    adapter = adapt(envs, autoreset, envs.close, source.timeout_key, source.reads_masks)
    if is_atari:
        assert envs.spec
        adapter.description = adapter.description._replace(time_limit=atari.time_limit(envs.spec))
    return adapter


def has_native(source: EnvSource) -> bool:
    has_entry_point = isinstance(source.maker, EnvSpec) and bool(source.maker.vector_entry_point)
    return has_entry_point and not source.has_wrappers


def _gymnasium_mode(autoreset: str) -> AutoresetMode:
    return AutoresetMode[autoreset.upper().replace("-", "_")]
