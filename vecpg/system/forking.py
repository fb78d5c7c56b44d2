"""Forking safely: when this process can be forked, and how a fork is started and set up.

A fork has this process's exact state, but not its threads. A new interpreter has the same state
only if no code of the user's has run here.
"""

import atexit
import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# Threads that these packages start never serve an env.
_HARMLESS_THREADS = {"vecpg", "tqdm", "ipykernel", "IPython", "debugpy", "pydevd", "_pydevd_bundle"}
_HARMLESS_THREADS |= {"_pydev_bundle", "tensorboard", "wandb", "sentry_sdk", "pytest_timeout"}

_GAP_BYTES_PER_SIZE = 150_000  # more than importing torch leaves free in blocks of any one size
_heap_filler: list[object] = []

is_command = False  # set by the command line, before which no code of the user's has run


def fork_obstacle(check_threads: bool = True) -> str | None:
    """Why a fork could hang or crash, or None. With `check_threads`, running threads count too."""
    if sys.platform != "linux":
        return "this system cannot fork safely"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return "CUDA is in use"
    for library in ("jax", "tensorflow"):
        if library in sys.modules:
            return f"{library} is loaded"
    if getattr(sys.modules.get("numba.np.ufunc.parallel"), "_threading_layer", None) == "omp":
        return "Numba's OpenMP threads are running"
    if multiprocessing.current_process().daemon:
        return "this is a daemon process"
    if check_threads and (threads := list(filter(_may_serve_envs, threading.enumerate()))):
        return f"the thread {threads[0].name} is running"
    return None


def autograd_obstacle() -> str | None:
    """Why a fork on Linux could not train with torch, or None. It could still step envs.

    The first backward pass starts a thread for each device, even for the fake ones of an export.
    """
    if (torch := sys.modules.get("torch")) and torch.cuda.device_count():
        return "torch has a GPU"
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # that thread has ended
            if (task / "comm").read_bytes().startswith(b"pt_autograd"):
                return "autograd's threads are running"
    return None


def _may_serve_envs(thread: threading.Thread) -> bool:
    """Whether an env might depend on this thread, judged by the package that its code is from."""
    if thread is threading.current_thread() or isinstance(thread, threading._DummyThread):
        return False
    code = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return str(getattr(code, "__module__", "")).partition(".")[0] not in _HARMLESS_THREADS


def fork_in_new_thread(fork: Callable[[], object]) -> None:
    """Call `fork` in a new thread, and wait for it.

    In the child, a thread that had used OpenMP would wait for ever for OpenMP's thread pool.
    """
    errors: list[BaseException] = []

    def run() -> None:
        try:
            fork()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=False)
    with warnings.catch_warnings():
        # Python warns of any second thread, such as this one. `fork_obstacle` has judged the rest.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        thread.start()
        thread.join()
    if errors:
        raise errors[0]


def set_up_fork() -> None:
    """Limit a new fork's libraries to one thread, and allow it to start processes."""
    from threadpoolctl import threadpool_limits

    _fill_gaps_in_heap()
    multiprocessing.current_process().daemon = False
    threadpool_limits(1)
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _fill_gaps_in_heap() -> None:
    """Make Python take an env's short-lived objects from empty memory pools.

    The parent's pools have a few free blocks each, so nearly every allocation would fill one and
    every release reopen it. That costs a fast env 3% of its rate.
    """
    _heap_filler.extend(map(float, range(_GAP_BYTES_PER_SIZE // 32)))  # the smallest usual size
    for block_size in range(48, 257, 16):
        length = block_size - sys.getsizeof(b"")
        _heap_filler.extend(bytes(length) for _ in range(_GAP_BYTES_PER_SIZE // block_size))


class Resources:
    """A snapshot of what this process holds that a fork could not take over."""

    def __init__(self) -> None:
        import psutil

        process = psutil.Process()
        self._files = process.num_fds() if sys.platform == "linux" else 0
        self._children, self._threads = len(process.children()), process.num_threads()
        self._exit_handlers = atexit._ncallbacks()

    def gained(self, may_have_imported: bool = False) -> str | None:
        """What this process has more of than at the snapshot, or None.

        With `may_have_imported`, threads and exit handlers are ignored: imports add harmless ones.
        """
        now = Resources()
        if now._children > self._children:
            return "processes"
        if now._files > self._files:
            return "open files or connections"
        if may_have_imported:
            return None
        if now._exit_handlers > self._exit_handlers:
            return "exit handlers"
        return "threads" if now._threads > self._threads else None
