"""The plans that tell an engine which rows each gradient step uses."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vecpg.algorithms.minibatches import MinibatchPlanner


@given(st.integers(1, 200), st.integers(1, 4), st.integers(1, 250))
def test_every_row_is_used_once_per_epoch(size, epochs, minibatches):
    rows = 3 * np.arange(size, dtype=np.int32)
    (plan,) = MinibatchPlanner(size).plans(rows, epochs, minibatches, 0.1)
    assert (np.sort(plan.rows.reshape(epochs, size)) == rows).all()
    assert set(range(0, epochs * size + 1, size)) <= set(plan.bounds)
    lengths = np.diff(plan.bounds)
    assert len(lengths) == epochs * min(size, minibatches)
    assert lengths.min() >= 1
    assert lengths.max() - lengths.min() <= 1


def test_shuffles_are_uniform_and_long_plans_come_in_pieces():
    plans = MinibatchPlanner(0).plans(np.arange(3, dtype=np.int32), 600_000, 2, 0.1)
    pieces = [plan.rows.copy() for plan in plans]
    assert len(pieces) == 2
    permutations_in_base_3 = np.concatenate(pieces).reshape(-1, 3) @ [9, 3, 1]
    _, counts = np.unique(permutations_in_base_3, return_counts=True)
    np.testing.assert_allclose(counts, [100_000] * 6, rtol=0.015)
