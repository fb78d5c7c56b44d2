"""A worker process: it hosts some envs and the actor, and fills their columns of the buffer."""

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
from vecpg.envs.source import EnvSource
from vecpg.errors import EnvError, Terminated, VecpgError, raise_terminated
from vecpg.rollout.workers.shared_memory import SharedMemory
from vecpg.system.forking import set_up_fork
from vecpg.system.machine import GC_THRESHOLD

if TYPE_CHECKING:
    from vecpg.engines.interface import Actor
    from vecpg.rollout.samplers.interface import SamplerOutput

GRACE_SECONDS = 3  # for a worker to close its envs
POSITION_STRIDE = 16  # keeps each worker's position on a cache line of its own

# Shared state is checked after every rollout, unless it is large. Then the checks are spaced to
# take about 2% of the time of a fast env.
_MICROSECONDS_FOR_CHECK = 300
_STEPS_PER_FURTHER_MICROSECOND = 10


class Worker:
    """The methods that the parent can call in a worker process, by name."""

    def __init__(self, memory: SharedMemory, payload: Any) -> None:
        self._memory, self._payload = memory, payload
        self.envs: EnvGroup | None = None
        self._shared_state: SharedState | None = None
        self._steps_until_check = 0.0

    def open_envs(self, indices: range, worker: int, workers: int) -> EnvDescription:
        """Make these envs, or take them over if the parent made them before it forked."""
        # The index of the env being stepped is kept where the parent can read it after a crash.
        position = self._memory.allocate((workers, POSITION_STRIDE), np.int64)[worker].data
        source, made = self._payload
        self._source: EnvSource = source
        self._first_env = indices.start
        source.enter_process(indices.start, branches=not made)
        if made:
            envs = made[indices.start : indices.stop]
            made[indices.start : indices.stop] = [None] * len(envs)  # so that closing frees them
            self.envs = EnvGroup(envs, source.reads_masks, indices.start, position)
        else:
            self.envs = EnvGroup.from_source(source, indices, position)
        return self.envs.description

    def checksums_of_packages(self) -> dict[str, int | None]:
        assert self.envs
        return self._source.shared_state(self.envs.envs, whole_packages=True).checksums

    def snapshot_shared_state(self) -> None:
        assert self.envs
        self._shared_state = self._source.shared_state(self.envs.envs)

    def shared_change(self) -> str | None:
        return self._shared_state.changed() if self._shared_state else None

    def call_group(self, method: str, *arguments: object) -> object:
        return getattr(self.envs, method)(*arguments)

    def call_envs(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        assert self.envs
        return self.envs.call(name, *args, **kwargs)

    def call_payload(self, method: str, *arguments: object) -> object:
        return getattr(self._payload, method)(*arguments)

    def attach(self, actor: Actor, num_steps: int, num_envs: int, whole_episodes: bool) -> None:
        """Map the parent's buffer and weights, in the order in which it allocated them."""
        from vecpg.rollout.buffer import RolloutBuffer  # only now is Numba needed
        from vecpg.rollout.samplers.host import StepSampler

        assert self.envs
        allocate = self._memory.allocate
        buffer = RolloutBuffer.for_policy(actor, num_steps, num_envs, allocate=allocate)
        self._weights = [allocate(array.shape, np.float32) for array in actor.arrays()]
        self._actor = actor
        self._steps_per_fill = num_steps * self.envs.num_envs
        self._sampler = StepSampler(self.envs, actor, buffer, self._first_env, whole_episodes)

    def restart(self, seed: int | None) -> None:
        self._sampler.restart(seed)

    def fill(self) -> tuple[SamplerOutput, str | None]:
        """Play a rollout. Return its output, and the `shared_change` if a check was due."""
        self._actor.load(self._weights)
        output = self._sampler.fill()
        self._steps_until_check -= self._steps_per_fill
        if self._steps_until_check > 0 or not self._shared_state:
            return output, None
        excess = self._shared_state.microseconds - _MICROSECONDS_FOR_CHECK
        self._steps_until_check = excess * _STEPS_PER_FURTHER_MICROSECOND
        return output, self.shared_change()


def _serve(pipe: connection.Connection, worker: Worker) -> None:
    """Answer each call with (result, error) until an empty message comes, then close the envs."""
    try:
        with suppress(EOFError, ConnectionError, Terminated):
            while message := pipe.recv_bytes():
                try:
                    method, arguments = pickle.loads(message)
                    answer = cloudpickle.dumps((getattr(worker, method)(*arguments), None))
                except Exception as error:
                    answer = pickle.dumps((None, _picklable(error)))
                pipe.send_bytes(answer)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if worker.envs:
            worker.envs.close()


def _picklable(error: Exception) -> Exception:
    if isinstance(error, VecpgError) or type(error) is AttributeError:
        return type(error)(str(error))
    return EnvError(f"a worker raised {error!r}\n\n{traceback.format_exc().rstrip()}")


def _exit_after(wait_for_parent: Callable[[], object]) -> None:
    wait_for_parent()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def _set_up_process(wait_for_parent: Callable[[], object]) -> None:
    """`wait_for_parent` returns once the parent is gone, and this process then ends too."""
    gc.set_threshold(GC_THRESHOLD)
    faulthandler.enable(2)  # a crash in an env's native code leaves its Python traceback
    signal.signal(signal.SIGTERM, raise_terminated)
    threading.Thread(target=_exit_after, args=[wait_for_parent], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def run_forked(
    pipe: connection.Connection, memory_handle: int, parent_id: int, payload: object
) -> None:
    """The entry point of a fork."""

    def wait_for_parent() -> None:  # later forks would hold a pipe from the parent open
        while os.getppid() == parent_id:
            time.sleep(1)  # rarely, as each look takes the GIL from the envs

    gc.freeze()  # the parent's garbage and exit handlers are the parent's to deal with
    os.setsid()  # away from the terminal's Ctrl-C: the parent ends its workers
    signal.set_wakeup_fd(-1)  # that of the parent's event loop
    atexit._clear()
    finalizers: Any = weakref.finalize  # it has no public way to forget them
    finalizers._registry.clear()
    finalizers._registered_with_atexit = False
    set_up_fork()
    _set_up_process(wait_for_parent)
    _serve(pipe, Worker(SharedMemory(memory_handle), payload))
    # A fork ends without these, which stop an env's simulator and flush its files.
    atexit._run_exitfuncs()
    gc.collect()


def main(pipe_handle: str, memory_handle: str) -> None:
    """The entry point of a new interpreter."""
    _set_up_process(partial(os.read, os.dup(0), 1))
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
        except Exception as error:  # it becomes the answer to the first call
            pipe.recv_bytes()
            pipe.send_bytes(pickle.dumps((None, _picklable(error))))
            return
        _serve(pipe, Worker(memory, payload))
    gc.freeze()  # the parent is waiting, and a last collection takes a while


if __name__ == "__main__":
    main(*sys.argv[1:])
