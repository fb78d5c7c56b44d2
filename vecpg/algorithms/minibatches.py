"""Which rows each gradient step uses."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from vecpg.engines.interface import MinibatchPlan
from vecpg.kernels.jit import Ints, RowIndices, kernel
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup

_MAX_ROWS = 1 << 20  # in a plan of several epochs, so that memory does not grow with the epochs


class MinibatchPlanner:
    def __init__(self, seed: int, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self._state, self._process_group = (
            np.random.default_rng([seed, 2]).integers(2**62, size=1),
            process_group,
        )
        self.restore(self.state())

    def state(self) -> int:
        return int(self._state[0])

    def restore(self, state: int) -> None:
        """From rank 0's state. The other ranks' follow from it."""
        self._state[0] = state ^ self._process_group.rank

    def plans(
        self, rows: Any, epochs: int, minibatches: int, rate: float
    ) -> Iterator[MinibatchPlan]:
        """Use every row once per epoch, in minibatches whose sizes differ by at most one.

        Ranks must take the same number of steps, so theirs may be empty.
        """
        size = len(rows)
        if self._process_group.size == 1:
            minibatches = min(minibatches, size)
        if epochs == minibatches == 1:
            yield MinibatchPlan(rows, _bounds(size, 1, 1), rate)
            return
        at_once = max(_MAX_ROWS // max(size, 1), 1)
        for done in range(0, epochs, at_once):
            count = min(at_once, epochs - done)
            yield MinibatchPlan(
                self._shuffled(rows, count), _bounds(size, count, minibatches), rate
            )

    def _shuffled(self, rows: Any, times: int) -> Any:
        if isinstance(rows, np.ndarray):
            order = np.empty(times * len(rows), np.int32)
            if len(rows):
                _shuffle(rows, order, self._state)
            return order
        import torch

        self._state[:] = np.random.default_rng(self._state.view(np.uint64)).integers(2**62)
        own = {"device": rows.device}
        if rows.device.type != "meta":
            own["generator"] = torch.Generator(rows.device).manual_seed(self.state())
        return torch.cat([rows[torch.randperm(len(rows), **own)] for _ in range(times)])


@lru_cache(maxsize=8)
def _bounds(size: int, epochs: int, minibatches: int) -> Ints:
    return np.arange(epochs * minibatches + 1, dtype=np.int64) * size // minibatches


@kernel
def _shuffle(rows: RowIndices, order: RowIndices, state: Ints) -> None:
    """Fill `order` with permutations of `rows`: Fisher-Yates on SplitMix64, 5x NumPy's speed."""
    counter = np.uint64(state[0])
    for start in range(0, len(order), len(rows)):
        epoch = order[start:]
        for i in range(len(rows)):
            counter += np.uint64(0x9E3779B97F4A7C15)
            bits = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            other = (bits >> np.uint64(32)) * np.uint64(i + 1) >> np.uint64(32)
            epoch[i] = epoch[other]
            epoch[other] = rows[i]
    state[0] = counter
