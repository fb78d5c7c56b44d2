"""Where envs run: on all cores only if they behave there as in a plain loop in this process."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from vecpg.envs.adapters.other_libraries import wrapper_chain
from vecpg.envs.group import EnvGroup
from vecpg.envs.interface import close_env
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.source import EnvSource
from vecpg.errors import VecpgError
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.rollout.workers.processes import Processes, require_portable
from vecpg.system import forking


class Placed(NamedTuple):
    envs: WorkerPool | EnvGroup
    reason: str | None = None  # why the envs stay in this process
    state: SharedState | None = None  # the workers are valid while this is unchanged


def named_workers(source: EnvSource, num_envs: int, workers: int) -> WorkerPool:
    """Start workers that the user asked for. Each makes its envs from a copy of the source."""
    state = source.shared_state()
    # A thread that serves the envs shows as a queue or a lock that cannot be copied.
    if not (forking.fork_obstacle(check_threads=False) or state.uncopyable):
        return WorkerPool(source, num_envs, workers, fork=True)
    return _in_new_interpreters(source, num_envs, workers)


def _in_new_interpreters(source: EnvSource, num_envs: int, workers: int) -> WorkerPool:
    require_portable(source, "use --vectorization sync")
    return WorkerPool(source, num_envs, workers, fork=False)


def place_envs(
    source: EnvSource, num_envs: int, workers: int, in_loop: bool, has_user_modules: bool = False
) -> Placed:
    """Put the envs in the first safe place: forks, new interpreters, or this process.

    `in_loop` says that the caller's code runs between reports, and may change what the envs see.
    """
    if in_loop and (has_user_modules or source.shared_state(whole_packages=True).has_user_code):
        group = EnvGroup.from_source(source, range(num_envs))
        return Placed(group, "so that they follow what your loop changes")

    # Two envs show most obstacles, and are cheap to discard.
    envs: list[Any] = []
    resources = forking.Resources()
    source.make_more(envs, range(1))
    owned_by_first = resources.gained(may_have_imported=True)
    resources = forking.Resources()
    state = source.shared_state(envs)
    source.make_more(envs, range(1, 2))
    making_changes_state = state.changed()  # such as a counter, which workers would repeat
    obstacle = _fork_obstacle(envs, state, owned_by_first or resources.gained())
    if not obstacle:
        source.make_more(envs, range(2, num_envs))
        obstacle = _fork_obstacle(envs, state, resources.gained())
    if not obstacle:
        state = source.shared_state(envs, whole_packages=True) if in_loop else state
        pool = WorkerPool(source, num_envs, workers, fork=True, made=envs)
        pool.snapshot_shared_state()
        return Placed(pool, None, state)

    state = source.shared_state(envs, whole_packages=True)
    is_installed = not (state.has_user_code or has_user_modules)
    if (forking.is_command or is_installed) and not making_changes_state:
        while envs:
            close_env(envs.pop())
        start = partial(_in_new_interpreters, source, num_envs, workers)
        if fresh := new_interpreters_if_equal(start, WorkerPool.checksums_of_packages, state):
            fresh.snapshot_shared_state()
            return Placed(fresh, None, state)
    source.make_more(envs, range(len(envs), num_envs))
    return Placed(EnvGroup(envs, source.reads_masks), f"as {obstacle}")


def _fork_obstacle(envs: Sequence[object], state: SharedState, owned: str | None) -> str | None:
    """Why a fork could not take over these envs."""
    if owned:
        return f"the envs own {owned}"
    if state.uncopyable:
        return f"{state.uncopyable} cannot be copied"
    if any(hasattr(type(layer), "__del__") for env in envs for layer in wrapper_chain(env)):
        return "the envs have a __del__ method, which would run twice"
    return forking.fork_obstacle()


def new_interpreters_if_equal[Started: (WorkerPool, Processes)](
    start: Callable[[], Started], checksums_of: Callable[[Started], object], state: SharedState
) -> Started | None:
    """Start new interpreters, and return them if their shared state equals `state`.

    If they fail the result is None too: a real error will recur in this process.
    """
    with suppress(VecpgError):
        started = start()
        if forking.is_command or checksums_of(started) == state.checksums:
            return started
        started.close()
    return None
