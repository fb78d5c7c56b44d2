"""Gymnasium's AsyncVectorEnv, made to fail promptly, name the cause and leave no process behind."""

import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from vecpg.envs.interface import EnvDescription, GymEnv
from vecpg.envs.spaces import leaves
from vecpg.errors import EnvError, InputError, VecpgError
from vecpg.system.forking import fork_in_new_thread, set_up_fork

FORKS = sys.platform == "linux"  # so that the envs see this process's state
_GRACE_SECONDS = 1.0


class WatchedAsyncVectorEnv(AsyncVectorEnv):
    """A thread watches the workers, and kills them all if one dies in the middle of a call."""

    def __init__(
        self,
        makers: Sequence[Callable[[], GymEnv]],
        mode: AutoresetMode,
        description: EnvDescription,
    ) -> None:
        self._first_to_end: int | None = None
        self._is_stepping = False  # stays true after a step that was cut short
        functions = [partial(_make_in_process, make, os.getpid(), description) for make in makers]
        start = partial(
            super().__init__,
            functions,
            shared_memory=all(leaf.is_supported for leaf in leaves(description.observation_space)),
            context="fork" if FORKS else None,
            autoreset_mode=mode,
        )
        try:
            fork_in_new_thread(start)
        except BaseException as error:
            self._kill()
            if isinstance(error, EOFError | ConnectionError):
                raise EnvError("an env's process died as it started; see above") from error
            if isinstance(error, RuntimeError) and "space" in str(error):
                raise InputError(f"all envs must have the same spaces: {error}") from error
            raise
        sentinels = [process.sentinel for process in self.processes]
        threading.Thread(target=self._watch, args=[sentinels], daemon=True).start()

    def step(self, actions: object) -> Any:
        self._is_stepping = True
        try:
            result = super().step(actions)
        except EOFError, ConnectionError:
            raise self._worker_error() from None
        self._is_stepping = False
        return result

    def close_extras(self, *_: object, **__: object) -> None:
        """Close gracefully only if all is well: after an error gymnasium's close can hang."""
        with suppress(EOFError, ConnectionError):
            if self._is_idle() and all(p.is_alive() for p in self.processes):
                super().close_extras()
        self._kill()

    def _raise_if_errors(self, successes: Iterable[bool]) -> None:
        # Gymnasium's uses the traceback as a format string, and so fails on a "%" in it.
        if not all(successes):
            raise self._worker_error()

    def _worker_error(self) -> Exception:
        with suppress(queue.Empty):
            index, _, error, trace = self.error_queue.get(timeout=_GRACE_SECONDS)
            return error if isinstance(error, VecpgError) else EnvError(f"in env {index}:\n{trace}")
        return process_death_error(self, self._first_to_end)

    def _watch(self, sentinels: list[int]) -> None:
        """Unblock the parent, which reads the envs in turn and may be waiting for a stuck one."""
        self._first_to_end = _wait_for_first(sentinels)
        time.sleep(_GRACE_SECONDS)
        if not self._is_idle():
            for process in self.processes:
                process.kill()

    def _is_idle(self) -> bool:
        return self._state.value == "default" and not self._is_stepping

    def _kill(self) -> None:
        self.closed = True
        for process in getattr(self, "processes", []):
            if process.pid is not None:
                process.kill()
                process.join()


def process_death_error(envs: AsyncVectorEnv, index: int | None = None) -> EnvError:
    """The error for the worker that died: that of env `index`, or else the first that is found."""
    if index is None:
        index = _wait_for_first([process.sentinel for process in envs.processes], _GRACE_SECONDS)
    if index is None:
        return EnvError("the connection to an env's process broke")
    process = envs.processes[index]
    process.join()
    return EnvError(f"the process of env {index} died with exit code {process.exitcode}")


def _wait_for_first(sentinels: list[int], timeout: float | None = None) -> int | None:
    """The index of a process that has ended, or None if none ends in time."""
    ended = wait(sentinels, timeout)
    return next((index for index, sentinel in enumerate(sentinels) if sentinel in ended), None)


def _make_in_process(
    make: Callable[[], GymEnv], parent_id: int, description: EnvDescription
) -> GymEnv:
    if os.getpid() == parent_id:  # gymnasium makes one env in the parent, only for its spaces
        stand_in: GymEnv = gym.Env()
        stand_in.observation_space = description.observation_space
        stand_in.action_space = description.action_space
        stand_in.metadata = {}
        return stand_in
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its children
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    set_up_fork()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return make()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
