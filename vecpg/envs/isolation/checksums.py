"""Checksums of arbitrary objects, taken by pickling them into a CRC."""

import itertools
import pickle
import random
import sys
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from vecpg.envs.isolation.global_generators import is_global

CACHED_FUNCTION = type(cache(int))  # what functools.cache and lru_cache return


class Checksum:
    """The checksum of `target`. `on_found` is called with each class, function and generator in it.

    Attributes:
        value: None if the target cannot be pickled, such as a connection.
        microseconds: The time that this took, estimated from sizes so that it is repeatable.
    """

    def __init__(self, target: object, on_found: Callable[[object], None] | None = None) -> None:
        self._crc = 0
        self.microseconds = 3.0
        try:
            _Pickler(self, on_found).dump(target)
            self.value: int | None = self._crc
        except Exception:
            self.value = None

    def write(self, data: bytes) -> None:
        """Take the pickler's output, as a file would."""
        self.microseconds += memoryview(data).nbytes / 100
        self._crc = zlib.crc32(data, self._crc)


class _Pickler(pickle.Pickler):
    """Its pickles are never loaded, so a value can be replaced by whatever identifies it."""

    def __init__(self, checksum: Checksum, on_found: Callable[[object], None] | None) -> None:
        super().__init__(checksum, protocol=5)
        self._checksum, self._on_found = checksum, on_found

    def reducer_override(self, value: object) -> Any:
        if self._on_found and _is_code_or_generator(value):
            self._on_found(value)
        hashed_bytes = value.nbytes if isinstance(value, np.ndarray) and _is_hashed(value) else 0
        self._checksum.microseconds += 1 + hashed_bytes / 1000
        stand_in = None if value is list else _stand_in(value)  # `list` wraps every stand-in
        return NotImplemented if stand_in is None else (list, ([stand_in],))


def _is_code_or_generator(value: object) -> bool:
    if isinstance(value, (type, FunctionType, CACHED_FUNCTION)):
        return True
    torch = sys.modules.get("torch")
    generators = random.Random, np.random.BitGenerator, *([torch.Generator] if torch else [])
    return isinstance(value, generators) and not is_global(value)


def _is_hashed(array: np.ndarray) -> bool:
    """Whether the contents count. A mapped file may be huge, and all processes see its changes."""
    return array.flags.writeable and not isinstance(array, np.memmap)


def _stand_in(value: object) -> object:
    """What to pickle in place of `value`, or None to pickle the value itself."""
    if isinstance(value, FunctionType):
        return f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
    if isinstance(value, type | ModuleType):
        return value.__name__
    if callable(value) and "py_func" in dir(value):  # compiled by Numba
        return getattr(value, "__name__", None)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return value.func
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        contents = zlib.crc32(np.ravel(value).view(np.uint8).data) if _is_hashed(value) else None
        return value.shape, contents
    if isinstance(value, itertools.count):  # which cannot be pickled
        return repr(value)
    if isinstance(value, MappingProxyType):
        return dict(value)
    streams = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    if is_global(value) or any(value is stream for stream in streams):
        return "one in each process"
    if isinstance(value, CACHED_FUNCTION) and _takes_no_arguments(value.__wrapped__):
        return value.__wrapped__, value.cache_info().currsize  # a global that is made on first use
    may_wrap_function = callable(value) or isinstance(value, classmethod)
    return getattr(value, "__wrapped__", None) if may_wrap_function else None


def _takes_no_arguments(function: object) -> bool:
    return isinstance(function, FunctionType) and not function.__code__.co_argcount
