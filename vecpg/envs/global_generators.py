"""Private, seeded streams of the global generators: `random`, `np.random` and torch's.

Code that draws from those runs inside a `GlobalStreams`, so that its draws follow from the run's
seed, and neither depend on nor disturb anyone else's.
"""

import ctypes
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.random import mtrand

_MT19937_BYTES = 625 * 4  # its words, and its position among them
# Envs in two threads may wait for each other, as in self-play. They then go on without the lock.
_SECONDS_FOR_LOCK = 10


class _Generator(Protocol):
    def get_state(self) -> Any: ...
    def set_state(self, state: Any, /) -> Any: ...
    def manual_seed(self, seed: int, /) -> Any: ...


class GlobalStreams:
    """Inside `with`, the global generators draw from these streams, and other threads wait."""

    def __init__(self, seed: int) -> None:
        torch = sys.modules.get("torch")
        self._generators: list[_Generator] = [_PYTHON, _NUMPY]
        self._generators += [torch.default_generator] if torch else []
        self._waits, self._is_locked = True, False
        self.seed(seed)

    def __bool__(self) -> bool:
        return bool(self._generators)

    def __enter__(self) -> None:
        self._lock()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        self._unlock()

    def seed(self, seed: int) -> None:
        self._states = [generator.get_state() for generator in self._generators]
        with self:
            for generator in self._generators:
                generator.manual_seed(seed)
        self._seeded_states = self._states

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        """For a long block, which other threads should not have to wait for."""
        with self._locked():
            self._swap()
            _in_effect.append(self)
        try:
            yield
        finally:
            with self._locked():
                # Blocks in two threads may end in any order. A later one has this one's streams
                # put aside, and must in the end restore what this one put aside.
                later = _in_effect[_in_effect.index(self) + 1 :]
                _in_effect.remove(self)
                if later and len(later[0]._states) == len(self._states):
                    self._states, later[0]._states = later[0]._states, self._states
                else:
                    self._swap()

    def drop_unused(self) -> None:
        """Stop swapping the generators that nothing has drawn from since `seed`."""
        pairs = enumerate(zip(self._states, self._seeded_states, strict=True))
        used = [index for index, (state, seeded) in pairs if not _are_equal(state, seeded)]
        self._generators = [self._generators[index] for index in used]
        self._states = self._seeded_states = [self._states[index] for index in used]

    def _swap(self) -> None:
        outgoing = []
        for generator, state in zip(self._generators, self._states, strict=True):
            outgoing.append(generator.get_state())
            generator.set_state(state)
        self._states = outgoing

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._lock()
        try:
            yield
        finally:
            self._unlock()

    def _lock(self) -> None:
        self._waits = self._is_locked = self._waits and _lock.acquire(True, _SECONDS_FOR_LOCK)

    def _unlock(self) -> None:
        if self._is_locked:
            _lock.release()


def seed_process(seed: int) -> None:
    """Seed the global generators for good, in a process that only steps envs."""
    GlobalStreams(seed)._swap()


def is_global(generator: object) -> bool:
    return generator is _PYTHON.instance or generator is np.random.random.__self__  # type: ignore[attr-defined]


def branch(generator: Any, index: int) -> None:
    """Move a copy of a user's generator onto stream `index`, away from the other copies."""
    if isinstance(generator, random.Random):
        generator.seed(generator.getrandbits(64) + index)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)([generator.random_raw(), index]).state
    else:
        generator.manual_seed((generator.initial_seed() + 0x9E3779B9 * index) % 2**63)


def _are_equal(first: Any, second: Any) -> bool:
    return bool(first == second if isinstance(first, tuple) else first.equal(second))


def _memory_at(address: int, size: int) -> memoryview:
    """The states are copied as bytes: `getstate` alone takes twice as long as a CartPole step."""
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


class _PythonGenerator:
    def __init__(self) -> None:
        self.instance: Any = random.random.__self__  # type: ignore[attr-defined]
        # After its header, the C object holds plain numbers and nothing else.
        header, end = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        self._memory = _memory_at(id(self.instance) + header, end - header)

    def get_state(self) -> tuple[bytes, float | None]:
        return self._memory.tobytes(), self.instance.gauss_next

    def set_state(self, state: tuple[bytes, float | None]) -> None:
        self._memory[:], self.instance.gauss_next = state

    def manual_seed(self, seed: int) -> None:
        self.instance.seed(seed)


class _NumPyGenerator:
    """All streams take turns in one MT19937, the kind that `np.random.seed` expects."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)
        self._memory = _memory_at(self._bits.ctypes.state_address, _MT19937_BYTES)

    def get_state(self) -> tuple[bytes, Any]:
        return self._memory.tobytes(), mtrand.get_bit_generator()

    def set_state(self, state: tuple[bytes, Any]) -> None:
        self._memory[:] = state[0]
        mtrand.set_bit_generator(state[1])

    def manual_seed(self, seed: int) -> None:
        mtrand.set_bit_generator(self._bits)
        np.random.seed((seed ^ 0x9E3779B9) % 2**32)  # torch's stream for `seed` would be the same


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_PYTHON, _NUMPY, _lock = _PythonGenerator(), _NumPyGenerator(), threading.RLock()
_in_effect: list[GlobalStreams] = []
if hasattr(os, "register_at_fork"):  # the thread that holds the lock may not survive a fork
    os.register_at_fork(after_in_child=_renew_lock)
