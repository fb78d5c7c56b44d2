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
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.random import mtrand

if TYPE_CHECKING:
    from torch import Tensor

_PythonState = tuple[bytes, float | None]  # the C state, and the spare value of `gauss`
_NumPyState = tuple[bytes, np.random.BitGenerator]  # the MT19937's state, and the one in use

_MT19937_BYTES = 625 * 4  # its words, and its position among them
# Envs in two threads may wait for each other, as in self-play. They then go on without the lock.
_LOCK_TIMEOUT_SECONDS = 10
_instance_behind = attrgetter("__self__")  # functions such as `random.random` are bound methods


class _Generator[State](Protocol):
    def swap(self, state: State) -> State:
        """Take on `state`, and return the state before."""

    def seeded_state(self, seed: int) -> State: ...


class RngStreams:
    """Inside `with`, the global generators draw from these streams, and other threads wait."""

    def __init__(self, seed: int) -> None:
        self._generators: list[_Generator[Any]] = [_PYTHON, _NUMPY]
        if torch := sys.modules.get("torch"):
            self._generators.append(_TorchGenerator(torch))
        self._waits_for_lock = True  # until it has timed out once
        self.seed(seed)

    def __bool__(self) -> bool:
        """False once `drop_unused` has left nothing to swap."""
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
        """Like `with self`, but other threads do not wait. For long blocks."""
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
        states, index = self._states, 0  # this runs twice per env step, and enumerate is slower
        for generator in self._generators:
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
        self._waits_for_lock = self._waits_for_lock and _lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        return self._waits_for_lock


def seed_process(seed: int) -> None:
    """Seed the global generators for good, in a process that only steps envs."""
    RngStreams(seed)._swap()


def is_global(generator: object) -> bool:
    return generator is _PYTHON.instance or generator is _instance_behind(np.random.random)


def branch(generator: Any, index: int) -> None:
    """Move a copy of a user's generator onto stream `index`, away from the other copies."""
    if isinstance(generator, random.Random):
        generator.seed(generator.getrandbits(64) + index)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)([generator.random_raw(), index]).state
    else:  # torch's
        generator.manual_seed((generator.initial_seed() + 0x9E3779B9 * index) % 2**63)


def _are_equal(first: Any, second: object) -> bool:
    return bool(first == second if isinstance(first, tuple) else first.equal(second))


def _memory_at(address: int, size: int) -> memoryview:
    """A view of a generator's state. `getstate` would take twice as long as a CartPole step."""
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


class _PythonGenerator:
    def __init__(self) -> None:
        self.instance = _instance_behind(random.random)
        # After its header, the C object holds plain numbers and nothing else.
        header, end = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        self._memory = _memory_at(id(self.instance) + header, end - header)

    def swap(self, state: _PythonState) -> _PythonState:
        before = self._memory.tobytes(), self.instance.gauss_next
        self._memory[:], self.instance.gauss_next = state
        return before

    def seeded_state(self, seed: int) -> _PythonState:
        before = self._memory.tobytes(), self.instance.gauss_next
        self.instance.seed(seed)
        return self.swap(before)


class _NumPyGenerator:
    """All streams take turns in one MT19937, the kind that `np.random.seed` expects."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)
        self._memory = _memory_at(self._bits.ctypes.state_address, _MT19937_BYTES)

    def swap(self, state: _NumPyState) -> _NumPyState:
        before = self._memory.tobytes(), mtrand.get_bit_generator()
        self._memory[:], bit_generator = state
        mtrand.set_bit_generator(bit_generator)
        return before

    def seeded_state(self, seed: int) -> _NumPyState:
        before = self.swap((self._memory.tobytes(), self._bits))
        np.random.seed((seed ^ 0x9E3779B9) % 2**32)  # torch's stream for `seed` would be the same
        return self.swap(before)


class _TorchGenerator:
    def __init__(self, torch: ModuleType) -> None:
        self._generator, self._generator_class = torch.default_generator, torch.Generator

    def swap(self, state: Tensor) -> Tensor:
        before = self._generator.get_state()
        self._generator.set_state(state)
        return before

    def seeded_state(self, seed: int) -> Tensor:
        return self._generator_class().manual_seed(seed).get_state()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_PYTHON, _NUMPY = _PythonGenerator(), _NumPyGenerator()
_lock = threading.RLock()
_in_effect: list[RngStreams] = []
if hasattr(os, "register_at_fork"):  # the thread that holds the lock may not survive a fork
    os.register_at_fork(after_in_child=_renew_lock)
