"""Private, seeded streams of the global generators: `random`, `np.random` and torch's.

Code that draws from those runs inside a `RngStreams`, so that its draws follow from the run's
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
    def swap(self, state: Any) -> Any:
        """Take on `state`, and return the state before."""

    def seeded_state(self, seed: int) -> Any: ...


class RngStreams:
    """Inside `with`, the global generators draw from these streams, and other threads wait."""

    def __init__(self, seed: int) -> None:
        torch = sys.modules.get("torch")
        self._generators: list[_Generator] = [_PYTHON, _NUMPY]
        self._generators += [_TorchGenerator(torch)] if torch else []
        self._waits = True
        self.seed(seed)

    def __bool__(self) -> bool:
        return bool(self._generators)

    def __enter__(self) -> None:
        self._is_locked = _lock.acquire(False) or self._wait_for_lock()
        self._swap()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._swap()
        if self._is_locked:
            _lock.release()

    def seed(self, seed: int) -> None:
        with self._locked():
            self._seeded_states = [generator.seeded_state(seed) for generator in self._generators]
        self._states = list(self._seeded_states)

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
        self._states = [self._states[index] for index in used]
        self._seeded_states = [None] * len(used)

    def _swap(self) -> None:
        states, index = self._states, 0
        for generator in self._generators:  # twice for each step of an env, so without enumerate
            states[index] = generator.swap(states[index])
            index += 1  # noqa: SIM113

    @contextmanager
    def _locked(self) -> Iterator[None]:
        is_locked = _lock.acquire(False) or self._wait_for_lock()
        try:
            yield
        finally:
            if is_locked:
                _lock.release()

    def _wait_for_lock(self) -> bool:
        self._waits = self._waits and _lock.acquire(timeout=_SECONDS_FOR_LOCK)
        return self._waits


def seed_process(seed: int) -> None:
    """Seed the global generators for good, in a process that only steps envs."""
    RngStreams(seed)._swap()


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

    def swap(self, state: tuple[bytes, float | None]) -> tuple[bytes, float | None]:
        before = self._memory.tobytes(), self.instance.gauss_next
        self._memory[:], self.instance.gauss_next = state
        return before

    def seeded_state(self, seed: int) -> tuple[bytes, float | None]:
        before = self._memory.tobytes(), self.instance.gauss_next
        self.instance.seed(seed)
        return self.swap(before)


class _NumPyGenerator:
    """All streams take turns in one MT19937, the kind that `np.random.seed` expects."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)
        self._memory = _memory_at(self._bits.ctypes.state_address, _MT19937_BYTES)

    def swap(self, state: tuple[bytes, Any]) -> tuple[bytes, Any]:
        before = self._memory.tobytes(), mtrand.get_bit_generator()
        self._memory[:] = state[0]
        mtrand.set_bit_generator(state[1])
        return before

    def seeded_state(self, seed: int) -> tuple[bytes, Any]:
        before = self.swap((self._memory.tobytes(), self._bits))
        np.random.seed((seed ^ 0x9E3779B9) % 2**32)  # torch's stream for `seed` would be the same
        return self.swap(before)


class _TorchGenerator:
    def __init__(self, torch: Any) -> None:
        self._generator, self._kind = torch.default_generator, torch.Generator

    def swap(self, state: Any) -> Any:
        before = self._generator.get_state()
        self._generator.set_state(state)
        return before

    def seeded_state(self, seed: int) -> Any:
        return self._kind().manual_seed(seed).get_state()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_PYTHON, _NUMPY, _lock = _PythonGenerator(), _NumPyGenerator(), threading.RLock()
_in_effect: list[RngStreams] = []
if hasattr(os, "register_at_fork"):  # the thread that holds the lock may not survive a fork
    os.register_at_fork(after_in_child=_renew_lock)
