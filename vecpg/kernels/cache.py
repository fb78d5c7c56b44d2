"""Compiled kernels on disk. A cache that is damaged, full or read-only only costs a compilation.

Numba's own cache raises in each of those cases, and checks only a kernel's own source file, so it
would run stale code after an edit to a callee.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numba
import platformdirs
from numba.core import serialize
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.typing import Signature

from vecpg.system.files import atomic_write

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(NullCache):
    """Takes the place of a Numba dispatcher's cache. A file is a checksum, then the kernel."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        context.refresh()
        with suppress(OSError):
            content = self._file(signature, context.codegen()).read_bytes()
            checksum, kernel = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if hashlib.sha256(kernel).digest() == checksum:
                return CompileResult._rebuild(context, *pickle.loads(kernel))
        _say_once("Compiling kernels, once per installation ...")
        return None

    def save_overload(self, signature: Signature, compiled: CompileResult) -> None:
        file = self._file(signature, compiled.codegen)
        kernel = serialize.dumps(compiled._reduce())
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(file) as stream:
                stream.write(hashlib.sha256(kernel).digest() + kernel)
        except OSError:
            _say_once(
                f"Cannot write to {file.parent}, so the next run will compile again. To keep the "
                "kernels, set NUMBA_CACHE_DIR to a folder with room."
            )

    def _file(self, signature: Signature, codegen: Codegen) -> Path:
        key = repr((str(signature), codegen.magic_tuple(), numba.__version__, sys.version))
        return cache_folder() / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc"


@cache
def cache_folder() -> Path:
    """The folder for this version's kernels, named after a hash of all of vecpg's sources."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    base = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("vecpg")
    return Path(base, f"kernels-{digest.hexdigest()[:16]}").absolute()


@cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
