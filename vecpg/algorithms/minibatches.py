"""Which rows each gradient step uses."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecpg.engines.interface import MinibatchPlan
from vecpg.kernels.jit import Ints, RowIndices, kernel
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup

_MAX_ROWS = 1 << 20  # in a plan of several epochs, so that memory does not grow with the epochs


class MinibatchPlanner:
    """Shuffles rows into minibatches. Its random state is one integer."""

    def __init__(self, seed: int, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self._process_group = process_group
        self._state = np.zeros(1, np.int64)
        self.restore(int(np.random.default_rng([seed, 2]).integers(2**62)))

    def state(self) -> int:
        return int(self._state[0])

    def restore(self, state: int) -> None:
        """Take rank 0's state, from which each other rank derives a different one."""
        self._state[0] = state ^ self._process_group.rank

    def plans(
        self, rows: Any, epochs: int, minibatches: int, learning_rate: float
    ) -> Iterator[MinibatchPlan]:
        """Use every row once per epoch, in minibatches whose sizes differ by at most one.

        `rows` is an array or a tensor of indices, and the plans hold the same kind. Ranks must take
        the same number of steps, so their minibatches may be empty.
        """
        size = len(rows)
        if self._process_group.size == 1:
            minibatches = min(minibatches, size)
        if epochs == minibatches == 1:
            yield MinibatchPlan(rows, _bounds(size, 1, 1), learning_rate)
            return
        epochs_per_plan = max(_MAX_ROWS // max(size, 1), 1)
        for epochs_done in range(0, epochs, epochs_per_plan):
            count = min(epochs_per_plan, epochs - epochs_done)
            order = self._shuffled(rows, count)
            yield MinibatchPlan(order, _bounds(size, count, minibatches), learning_rate)

    def sample(self, rows: Any, size: int) -> Any:
        """A random choice of `size` rows, or all of them if there are no more."""
        return rows if len(rows) <= size else self._shuffled(rows, 1)[:size]

    def _shuffled(self, rows: Any, epochs: int) -> Any:
        if isinstance(rows, np.ndarray):
            return self._shuffled_array(rows, epochs)
        return self._shuffled_tensor(rows, epochs)

    def _shuffled_array(self, rows: RowIndices, epochs: int) -> RowIndices:
        order = np.empty(epochs * len(rows), np.int32)
        if len(rows):
            _shuffle(rows, order, self._state)
        return order

    def _shuffled_tensor(self, rows: Tensor, epochs: int) -> Tensor:
        self._state[:] = np.random.default_rng(self._state.view(np.uint64)).integers(2**62)
        device = rows.device
        generator = None if rows.is_meta else torch.Generator(device).manual_seed(self.state())
        permutation = partial(torch.randperm, len(rows), generator=generator, device=device)
        return torch.cat([rows[permutation()] for _ in range(epochs)])


@lru_cache(maxsize=8)
def _bounds(size: int, epochs: int, minibatches: int) -> Ints:
    """Where each minibatch starts among the epochs' rows, and where the last one ends."""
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
