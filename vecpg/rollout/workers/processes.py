"""Worker processes: starting them, asking them, noticing their deaths and ending them."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import cloudpickle

from vecpg.envs.registry import packed_registry
from vecpg.errors import EnvError, InputError
from vecpg.rollout.workers.shared_memory import SharedMemory
from vecpg.rollout.workers.worker import GRACE_SECONDS, run_forked
from vecpg.system.forking import fork_in_new_thread

Arguments = tuple[object, ...]


class WorkerDied(EnvError):
    def __init__(self, worker: int, exit_code: int) -> None:
        super().__init__(f"worker {worker} died with exit code {exit_code}")
        self.worker, self.exit_code = worker, exit_code


class ResultBeforeRestart(NamedTuple):
    """A task's result from a worker that must be replaced before the next task."""

    result: object


class _Fork:
    """A forked worker, with those methods of `subprocess.Popen` that this module uses."""

    stdin = None

    def __init__(self, *arguments: object) -> None:
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=run_forked, args=arguments, daemon=True)
        fork_in_new_thread(self._process.start)
        self.terminate, self.kill = self._process.terminate, self._process.kill
        self.pid = self._process.pid or 0

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("a worker", timeout or 0)
        return self._process.exitcode


class _Worker(NamedTuple):
    process: subprocess.Popen[bytes] | _Fork
    connection: Connection


class Processes:
    """Forks of this process, or new interpreters that never import the user's `__main__`.

    Each has `payload`: a fork as it is, and a new interpreter as a pickled copy.
    """

    def __init__(self, count: int, payload: object, fork: bool) -> None:
        self._payload, self._forks = payload, fork
        self.memory = SharedMemory()
        self._workers: list[_Worker] = []
        self._busy: dict[_Worker, int] = {}  # with the index of each one's task
        self.close = weakref.finalize(self, _close, self._workers, self._busy, self.memory)
        self._workers.extend(self._start() for _ in range(count))
        self._send_payload(self._workers)

    def ask(self, method: str, arguments: Sequence[Arguments], fatal: bool = True) -> list[Any]:
        """Call a method of the first `len(arguments)` workers, and sleep until all have answered.

        A `fatal` error is raised at once and ends the workers; any other waits for all answers.
        """
        if not self.close.alive:
            raise InputError("these envs are closed")
        messages = [_message(method, task) for task in arguments]
        results: list[object] = [None] * len(messages)
        errors = []
        with self._closing_on_error():
            for index, message in enumerate(messages):
                self._send(self._workers[index], message, index)
            while self._busy:
                for _, index, result, error in self._answers():
                    results[index] = result
                    if error:
                        if fatal:
                            raise error
                        errors.append(error)
        if errors:
            raise errors[0]
        return results

    def map(
        self,
        tasks: Iterable[Arguments],
        watch: Callable[[], None] = lambda: None,
        ahead: int = sys.maxsize,
    ) -> Iterator[Any]:
        """Yield `payload(*task)` for each task in order. `watch` is called a few times a second.

        A task is drawn once the result `ahead` places before it has been yielded, and never
        earlier or later. So a task may depend on results, and no timing changes it.
        """
        numbered = enumerate(tasks)
        drawn = yielded = 0
        waiting: deque[tuple[int, Arguments]] = deque()
        results: dict[int, object] = {}
        free = deque(self._workers)
        with self._closing_on_error():
            while True:
                while drawn - yielded < ahead and (task := next(numbered, None)):
                    waiting.append(task)
                    drawn += 1
                while waiting and free:
                    index, arguments = waiting.popleft()
                    message = _message("call_payload", ("__call__", *arguments))
                    self._send(free.popleft(), message, index)
                if yielded in results:
                    yield results.pop(yielded)
                    yielded += 1
                    continue
                if yielded == drawn:
                    return
                for worker, index, result, error in self._answers():
                    if error:
                        raise error
                    if isinstance(result, ResultBeforeRestart):
                        result, worker = result.result, self._replace(worker)
                    results[index] = result
                    free.append(worker)
                watch()

    def kill(self) -> None:
        """End forks, and any processes that they started, without closing their envs."""
        for worker in self._workers:
            with suppress(ProcessLookupError):
                os.killpg(worker.process.pid, signal.SIGKILL)
        self.close()

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _start(self) -> _Worker:
        parent_end, child_end = Pipe()
        with child_end:
            if self._forks:
                fork = _Fork(child_end, self.memory.handle, os.getpid(), self._payload)
                return _Worker(fork, parent_end)
            return _Worker(_new_interpreter(child_end.fileno(), self.memory.handle), parent_end)

    def _send_payload(self, workers: list[_Worker]) -> None:
        """Send gymnasium's registry and the payload to new interpreters, which do not reply."""
        if not self._forks:
            message = pickle.dumps((packed_registry(), cloudpickle.dumps(self._payload)))
            for worker in workers:
                with suppress(OSError):  # a dead worker is found when it is asked
                    worker.connection.send_bytes(message)

    def _replace(self, worker: _Worker) -> _Worker:
        _stop([worker], {})
        self._workers[self._workers.index(worker)] = fresh = self._start()
        self._send_payload([fresh])
        return fresh

    def _send(self, worker: _Worker, message: bytes, index: int) -> None:
        self._busy[worker] = index
        try:  # noqa: SIM105, as suppress costs a microsecond of each hand-over
            worker.connection.send_bytes(message)
        except OSError:  # a dead worker is found in `_answers`
            pass

    def _answers(self) -> Iterator[tuple[_Worker, int, object, Exception | None]]:
        """The worker, task, result and error of those that answer within a moment."""
        ready = wait([worker.connection for worker in self._busy], timeout=0.25)
        if not ready:  # an env's own child process can hold a dead worker's pipe open
            for worker in self._workers:
                if worker.process.poll() is not None:
                    raise self._death(worker)
        for worker in [worker for worker in self._busy if worker.connection in ready]:
            try:
                message = worker.connection.recv_bytes()
            except EOFError, OSError:
                raise self._death(worker) from None
            index = self._busy.pop(worker)
            result, error = pickle.loads(message)
            yield worker, index, result, error

    def _death(self, worker: _Worker) -> WorkerDied:
        return WorkerDied(self._workers.index(worker), _wait(worker, GRACE_SECONDS + 1))


def require_portable(source: object, otherwise: str) -> None:
    """Raise unless `source` can be pickled. `otherwise` ends the message with another remedy."""
    try:
        cloudpickle.dumps(source)
    except Exception as error:
        raise InputError(
            f"the env's function and kwargs cannot be sent to another process ({error}). Create "
            f"such objects inside the function, or {otherwise}."
        ) from error


def _message(method: str, arguments: Arguments) -> bytes:
    # Plain pickle is faster, and enough for the call that is made once per rollout.
    return (cloudpickle if arguments else pickle).dumps((method, arguments))


def _new_interpreter(pipe: int, memory: int | str) -> subprocess.Popen[bytes]:
    variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ}
    variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    # In a group of their own, workers do not get the terminal's Ctrl-C: the parent ends them.
    options: dict[str, Any]
    if sys.platform == "win32":
        os.set_handle_inheritable(pipe, True)
        handles = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [pipe]})
        options = {"startupinfo": handles, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        options = {"pass_fds": [pipe, memory], "start_new_session": True}
    command = [sys.executable, "-P", "-m", "vecpg.rollout.workers.worker", str(pipe), str(memory)]
    # Nothing is written to a worker's standard input: its end tells it that the parent is gone.
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, **options)


def _close(workers: list[_Worker], busy: dict[_Worker, int], memory: SharedMemory) -> None:
    _stop(workers, busy)
    memory.close()


def _stop(workers: list[_Worker], busy: dict[_Worker, int]) -> None:
    """End busy workers by a signal and idle ones by an empty message, and wait for them."""
    for worker in workers:
        if worker in busy:
            worker.process.terminate()
        else:
            with suppress(OSError):
                worker.connection.send_bytes(b"")
    deadline = time.monotonic() + GRACE_SECONDS * (1 if busy else 10)
    for worker in workers:
        _wait(worker, deadline - time.monotonic())
        worker.connection.close()
        if worker.process.stdin:
            worker.process.stdin.close()


def _wait(worker: _Worker, seconds: float) -> int:
    """The worker's exit code. It is killed if it still runs after `seconds`."""
    with suppress(subprocess.TimeoutExpired):
        return worker.process.wait(max(seconds, 0))
    worker.process.kill()
    return worker.process.wait()
