"""A worker process: it hosts some envs and the actor, and fills their share of the buffer."""

import atexit
import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import connection
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from vecpg.envs.group import EnvGroup
from vecpg.envs.interface import EnvDescription
from vecpg.envs.isolation.global_generators import RngStreams
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.registry import adopt_registry
from vecpg.errors import EnvError, Terminated, VecpgError, raise_terminated
from vecpg.rollout.workers.processes import GRACE_SECONDS, POSITION_STRIDE
from vecpg.rollout.workers.shared_memory import SharedMemory
from vecpg.system.forking import settle_in_fork
from vecpg.system.machine import GC_THRESHOLD

if TYPE_CHECKING:
    from vecpg.engines.interface import Actor
    from vecpg.rollout.samplers.host import SamplerOutput

# Shared state is checked after every rollout, unless it is large. Then the checks are spaced to
# take about 2% of the time of a fast env.
_MICROSECONDS_FOR_CHECK, _STEPS_PER_FURTHER_MICROSECOND = 300, 10


class Host:
    """What the parent can ask of a worker."""

    def __init__(self, memory: SharedMemory, payload: Any) -> None:
        self._memory, self._payload = memory, payload
        self.envs: EnvGroup | None = None
        self._shared_state: SharedState | None = None
        self._steps_until_check = 0.0

    def share_position(self, workers: int, index: int) -> None:
        self._at = self._memory.allocate((workers, POSITION_STRIDE), np.int64)[index].data

    def host(self, indices: range) -> EnvDescription:
        """The payload is a source, and all of its envs if the parent made them before it forked."""
        self._source, made = self._payload
        self._source.enter_process(indices.start, branches=not made)
        if made:
            envs = made[indices.start : indices.stop]
            made[indices.start : indices.stop] = [None] * len(envs)  # so that closing frees them
            self.envs = EnvGroup(envs, self._source.reads_masks, indices.start, self._at)
        else:
            self.envs = EnvGroup.made(self._source, indices, self._at)
        self._first = indices.start
        return self.envs.description

    def checksums_of_packages(self) -> dict[str, int | None]:
        assert self.envs
        return self._source.shared_state(self.envs.envs, whole_packages=True).checksums

    def snapshot_shared_state(self) -> None:
        assert self.envs
        self._shared_state = self._source.shared_state(self.envs.envs)

    def shared_change(self) -> str | None:
        return self._shared_state.changed() if self._shared_state else None

    def on_envs(self, method: str, *arguments: Any) -> Any:
        return getattr(self.envs, method)(*arguments)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.envs
        return self.envs.call(name, *args, **kwargs)

    def call_payload(self, method: str, *arguments: Any) -> Any:
        return getattr(self._payload, method)(*arguments)

    def attach(
        self, actor: "Actor", buffer_arguments: dict[str, Any], whole_episodes: bool
    ) -> None:
        from vecpg.rollout.buffer import RolloutBuffer  # only now is Numba needed
        from vecpg.rollout.samplers.host import StepSampler

        assert self.envs
        buffer = RolloutBuffer(**buffer_arguments, allocate=self._memory.allocate)
        self._weights = [self._memory.allocate(own.shape, np.float32) for own in actor.arrays()]
        self._actor, self._steps_per_fill = actor, buffer.num_steps * self.envs.num_envs
        self._sampler = StepSampler(self.envs, actor, buffer, self._first, whole_episodes)

    def restart(self, seed: int | None) -> None:
        self._sampler.restart(seed)

    def fill(self) -> "tuple[SamplerOutput, str | None]":
        """Also the `shared_change`, as often as that is cheap."""
        self._actor.load(self._weights)
        output = self._sampler.fill()
        self._steps_until_check -= self._steps_per_fill
        if self._steps_until_check > 0 or not self._shared_state:
            return output, None
        excess = self._shared_state.microseconds - _MICROSECONDS_FOR_CHECK
        self._steps_until_check = excess * _STEPS_PER_FURTHER_MICROSECOND
        return output, self.shared_change()

    def close(self) -> None:
        if self.envs:
            self.envs.close()


def serve(pipe: Any, host: Host) -> None:
    while message := pipe.recv_bytes():
        try:
            method, arguments = pickle.loads(message)
            answer = cloudpickle.dumps((getattr(host, method)(*arguments), None))
        except Exception as error:
            answer = pickle.dumps((None, _portable(error)))
        pipe.send_bytes(answer)


def _portable(error: Exception) -> Exception:
    if isinstance(error, VecpgError) or type(error) is AttributeError:
        return type(error)(str(error))
    return EnvError(f"a worker raised {error!r}\n\n{traceback.format_exc().rstrip()}")


def _exit_after(wait_for_parent: Callable[[], Any]) -> None:
    wait_for_parent()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def _begin(wait_for_parent: Callable[[], Any]) -> None:
    gc.set_threshold(GC_THRESHOLD)
    faulthandler.enable(2)  # a crash in an env's native code leaves its Python traceback
    signal.signal(signal.SIGTERM, raise_terminated)
    threading.Thread(target=_exit_after, args=[wait_for_parent], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _work(pipe: Any, host: Host) -> None:
    try:
        with suppress(EOFError, ConnectionError, Terminated):
            serve(pipe, host)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        host.close()


def run_forked(pipe: Any, memory_handle: int, parent_id: int, payload: Any) -> None:
    def wait_for_parent() -> None:  # later forks would hold a pipe from the parent open
        while os.getppid() == parent_id:
            time.sleep(1)  # rarely, as each look takes the GIL from the envs

    gc.freeze()  # the parent's garbage and exit handlers are the parent's to deal with
    os.setsid()  # away from the terminal's Ctrl-C: the parent ends its workers
    signal.set_wakeup_fd(-1)  # that of the parent's event loop
    atexit._clear()
    weakref.finalize._registry.clear()  # type: ignore[attr-defined]
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    settle_in_fork()
    _begin(wait_for_parent)
    _work(pipe, Host(SharedMemory(memory_handle), payload))
    # A fork ends without these, which stop an env's simulator and flush its files.
    atexit._run_exitfuncs()
    gc.collect()


def main(pipe_handle: str, memory_handle: str) -> None:
    _begin(partial(os.read, os.dup(0), 1))
    if sys.platform == "win32":
        pipe, memory = connection.PipeConnection(int(pipe_handle)), SharedMemory(memory_handle)
    else:
        pipe, memory = connection.Connection(int(pipe_handle)), SharedMemory(int(memory_handle))
    with suppress(EOFError, ConnectionError, Terminated):
        registry, pickled = pickle.loads(pipe.recv_bytes())
        adopt_registry(registry)
        try:
            with RngStreams(0).in_effect():  # for what the user's modules draw as they load
                payload = pickle.loads(pickled)
        except Exception as error:
            pipe.recv_bytes()
            pipe.send_bytes(pickle.dumps((None, _portable(error))))
            return
        _work(pipe, Host(memory, payload))
    gc.freeze()  # the parent is waiting, and a last collection takes a while


if __name__ == "__main__":
    main(*sys.argv[1:])
