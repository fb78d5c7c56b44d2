"""Where envs run: on all cores only if they behave there as in a plain loop in this process."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vecpg.envs.adapters.other_libraries import wrapper_chain
from vecpg.envs.group import EnvGroup
from vecpg.envs.interface import close_env
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.source import EnvSource
from vecpg.errors import VecpgError
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.rollout.workers.processes import Processes, require_portable
from vecpg.system import forking

_FOLLOWS_LOOP = "so that they follow what your loop changes"

Started = TypeVar("Started", WorkerPool, Processes)


class Placed(NamedTuple):
    envs: WorkerPool | EnvGroup
    reason: str | None = None  # why the envs stay in this process
    state: SharedState | None = None  # the workers are right as long as this stays as it is


def named_workers(source: EnvSource, num_envs: int, workers: int) -> WorkerPool:
    """Each worker makes its envs from a copy of the source. This process makes none."""
    state = source.shared_state()
    # A thread that serves the envs shows as a queue or a lock that cannot be copied.
    if not (forking.fork_obstacle(minds_threads=False) or state.uncopyable):
        return WorkerPool(source, num_envs, workers, fork=True)
    return _in_new_interpreters(source, num_envs, workers)


def _in_new_interpreters(source: EnvSource, num_envs: int, workers: int) -> WorkerPool:
    require_portable(source, "use --vectorization sync")
    return WorkerPool(source, num_envs, workers, fork=False)


def place(
    source: EnvSource, num_envs: int, workers: int, in_loop: bool, has_user_modules: bool = False
) -> Placed:
    """Make the envs here and fork, if that is safe. `in_loop`: the caller runs between reports."""
    if in_loop and (has_user_modules or _has_user_code(source)):
        return Placed(EnvGroup.made(source, range(num_envs)), _FOLLOWS_LOOP)
    envs: list[Any] = []
    before = forking.Resources()
    source.make_more(envs, range(1))
    owned, before = before.gained(may_have_imported=True), forking.Resources()
    state = source.shared_state(envs)
    source.make_more(envs, range(1, 2))
    is_counting = state.changed()  # such as a number for each env, which workers would repeat
    if not (obstacle := _obstacle(envs, state, owned or before.gained())):
        source.make_more(envs, range(2, num_envs))
        if not (obstacle := _obstacle(envs, state, before.gained())):
            state = source.shared_state(envs, whole_packages=True) if in_loop else state
            pool = WorkerPool(source, num_envs, workers, fork=True, made=envs)
            pool.snapshot_shared_state()
            return Placed(pool, None, state)

    state = source.shared_state(envs, whole_packages=True)
    is_installed = not (state.has_user_code or has_user_modules)
    if (forking.is_command or is_installed) and not is_counting:
        while envs:
            close_env(envs.pop())
        start = partial(_in_new_interpreters, source, num_envs, workers)
        if fresh := new_interpreters_if_equal(start, WorkerPool.checksums_of_packages, state):
            fresh.snapshot_shared_state()
            return Placed(fresh, None, state)
    source.make_more(envs, range(len(envs), num_envs))
    return Placed(EnvGroup(envs, source.reads_masks), f"as {obstacle}")


def _has_user_code(source: EnvSource) -> bool:
    return source.shared_state(whole_packages=True).has_user_code


def _obstacle(envs: list[Any], state: SharedState, owned: str | None) -> str | None:
    """Why a fork could not take over these envs."""
    if owned:
        return f"the envs own {owned}"
    if state.uncopyable:
        return f"{state.uncopyable} cannot be copied"
    if any(hasattr(type(layer), "__del__") for env in envs for layer in wrapper_chain(env)):
        return "the envs have a __del__ method, which would run twice"
    return forking.fork_obstacle()


def new_interpreters_if_equal(
    start: Callable[[], Started], checksums_of: Callable[[Started], object], state: SharedState
) -> Started | None:
    """None if their shared state differs or they fail. A real fault then recurs in this process."""
    with suppress(VecpgError):
        started = start()
        if forking.is_command or checksums_of(started) == state.checksums:
            return started
        started.close()
    return None
