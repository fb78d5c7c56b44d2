"""The cores and memory that this process may use, inside a container too."""

import math
import os
from pathlib import Path

from vecpg.errors import InputError

# For vecpg's own processes. At Python's default, collecting garbage while torch and Numba load
# takes most of a second.
GC_THRESHOLD = 50_000


def usable_cores() -> int:
    cores = os.process_cpu_count() or 1
    if limit := _container_limit("cpu.max"):
        quota, period = limit
        return min(cores, math.ceil(quota / period))
    return cores


def require_memory(size: int, what: str, remedy: str) -> None:
    """Check that `size` bytes are free for `what`. `remedy` names the options to lower."""
    import psutil

    available = min([psutil.virtual_memory().available, *_container_limit("memory.max")])
    if size > available:
        raise InputError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, and {available / 2**30:,.1f} GiB is "
            f"available. Lower {remedy}."
        )


def _container_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except OSError, ValueError:  # no such file, or the limit is "max"
        return []
