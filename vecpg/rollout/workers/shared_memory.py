"""Arrays that a parent shares with its workers.

The memory has no name in any file system, so it goes with its last user however that ends, and
a small /dev/shm does not limit it.
"""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import uuid

import numpy as np


class SharedMemory:
    """Parent and workers get the same arrays by the same calls of `allocate`, the parent first."""

    def __init__(self, handle: int | str | None = None) -> None:
        self.handle = _new_handle() if handle is None else handle
        self._used = 0

    def allocate(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        count, page = math.prod(shape), mmap.ALLOCATIONGRANULARITY
        size = (count * np.dtype(dtype).itemsize // page + 1) * page
        offset = self._used
        self._used += size
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size, tagname=f"{self.handle}-{offset}")
        else:
            if os.fstat(int(self.handle)).st_size < self._used:
                os.ftruncate(int(self.handle), self._used)
            memory = mmap.mmap(int(self.handle), size, offset=offset)
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def close(self) -> None:
        """Release the handle. Arrays that were allocated stay valid."""
        if isinstance(self.handle, int):
            os.close(self.handle)


def _new_handle() -> int | str:
    if sys.platform == "win32":
        return f"vecpg-{uuid.uuid4().hex}"
    # From the C library, because portable builds of Python lack `os.memfd_create`.
    if sys.platform == "linux" and (handle := ctypes.CDLL(None).memfd_create(b"vecpg", 0)) >= 0:
        os.set_inheritable(handle, False)
        return handle
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
