"""Whether another process can stand in for this one.

A fork has this process's exact state, but not its threads. A new interpreter has the same state
only if no code of the user's has run here.
"""

import multiprocessing
import sys
import threading

# Threads that these packages start never serve an env.
_BYSTANDERS = {"vecpg", "tqdm", "ipykernel", "IPython", "debugpy", "pydevd", "_pydevd_bundle"}
_BYSTANDERS |= {"_pydev_bundle", "tensorboard", "wandb", "sentry_sdk", "pytest_timeout"}

is_command = False  # set by the command line, before which no code of the user's has run


def fork_obstacle() -> str | None:
    """Why a fork of this process could hang or crash, if it could."""
    if sys.platform != "linux":
        return "this system cannot fork safely"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return "CUDA is in use"
    for library in {"jax", "tensorflow"} & sys.modules.keys():
        return f"{library} is loaded"
    if getattr(sys.modules.get("numba.np.ufunc.parallel"), "_threading_layer", None) == "omp":
        return "Numba's OpenMP threads are running"
    if multiprocessing.current_process().daemon:
        return "this is a daemon process"
    for thread in filter(_may_serve_envs, threading.enumerate()):
        return f"the thread {thread.name} is running"
    return None


def _may_serve_envs(thread: threading.Thread) -> bool:
    if thread is threading.current_thread() or isinstance(thread, threading._DummyThread):
        return False
    code = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return str(getattr(code, "__module__", "")).partition(".")[0] not in _BYSTANDERS


class Resources:
    """Counts of what this process holds and a fork could not take over."""

    def __init__(self) -> None:
        import psutil

        process = psutil.Process()
        self._files = process.num_fds() if sys.platform == "linux" else 0
        self._children, self._threads = len(process.children()), process.num_threads()

    def gained(self, with_native_threads: bool) -> str | None:
        """What this process has more of now."""
        now = Resources()
        if now._children > self._children:
            return "processes"
        if now._files > self._files:
            return "open files or connections"
        return "threads" if with_native_threads and now._threads > self._threads else None
