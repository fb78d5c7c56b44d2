"""Running statistics, on arrays and on tensors: exact for targets, robust for observations."""

import numpy as np
import pytest
import torch

from vecpg.algorithms.running_statistics import FOREVER, ArrayMoments, TensorMoments
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup

ROWS = 2000
pytestmark = pytest.mark.parametrize("on_tensors", [False, True])


def merged(batches, on_tensors, memory=FOREVER, features=None, stride=1, group=SINGLE_PROCESS):
    """A normaliser's `moments` and `mean_scale_limit` after each `stride`-th row of the batches."""
    size = batches[0].shape[1]
    arrays = np.zeros((3, size)), np.zeros((3, size), np.float32)
    if on_tensors:
        moments = TensorMoments(*map(torch.from_numpy, arrays), memory, features, group)
        for batch in batches:
            moments.merge(torch.tensor(batch).float(), torch.arange(len(batch)) % stride == 0)
    else:
        moments = ArrayMoments(*arrays, memory, features, group)
        for batch in batches:
            moments.merge(batch.astype(np.float32), np.arange(0, len(batch), stride, np.int32))
    return arrays


def mean_and_scale(batches, on_tensors):
    """Of each feature, after these batches of observations."""
    _, (mean, scale, _) = merged(batches, on_tensors, features=np.ones(batches.shape[2], bool))
    return mean, scale


def normal_batches(count, rows=ROWS, size=9):
    return np.random.default_rng(0).normal(3, 2, (count, rows, size))


@pytest.mark.parametrize("size", [2, 11])
def test_the_moments_equal_those_of_all_the_selected_rows(size, on_tensors):
    data = np.random.default_rng(0).normal(1e4, 0.1, (100, size)).astype(np.float32)
    (count, mean, variance), _ = merged(np.split(data, [2, 40]), on_tensors, stride=2)
    selected = data[::2].astype(float)
    assert (count == 50).all()
    np.testing.assert_allclose([mean, variance], [selected.mean(0), selected.var(0)], rtol=1e-9)


def test_value_targets_count_exactly_even_with_a_spike(on_tensors):
    batches = normal_batches(1, size=1)
    batches[0, 5] = -1e9
    (_, mean, variance), _ = merged(batches, on_tensors)
    np.testing.assert_allclose([*mean, *variance], [batches.mean(), batches.var()], rtol=1e-6)


def test_the_batches_of_all_ranks_are_pooled(on_tensors):
    class WithSecondRank(ProcessGroup):
        size = 2

        def all_reduce(self, table):
            table[1, 0], table[1, 1] = 10, 8  # that rank has 10 eights

    moments, _ = merged([np.zeros((30, 1))], on_tensors, group=WithSecondRank())
    assert moments[:, 0].tolist() == [40, 2, 12]


def test_old_samples_count_as_at_most_memory_times_the_new_ones(on_tensors):
    moments, _ = merged([np.zeros((100, 1)), np.full((10, 1), 8.0)], on_tensors, memory=3.0)
    assert moments[:, 0].tolist() == [40, 2, 12]  # 30 zeros and 10 eights


@pytest.mark.parametrize(("batch", "row"), [(0, 0), (0, 77), (9, 0), (19, 5)])
@pytest.mark.parametrize("spikes", [[1e6], [-1e30], [1e3, 1e9, 1e15]])
@pytest.mark.parametrize("size", [1, 9])
def test_a_spike_does_no_harm(batch, row, spikes, size, on_tensors):
    batches = normal_batches(20, size=size)
    batches[batch, row : row + len(spikes), 0] = spikes
    mean, scale = mean_and_scale(batches, on_tensors)
    np.testing.assert_allclose([mean, 1 / scale], [[3] * size, [2] * size], rtol=0.03)


@pytest.mark.parametrize("rows", [1, 10])
def test_a_spike_does_no_harm_in_small_batches(rows, on_tensors):
    batches = normal_batches(1500 // rows, rows, size=1)
    batches[100, 0] = 1e6
    assert 1 / mean_and_scale(batches, on_tensors)[1] == pytest.approx(2, rel=0.2)


def test_an_env_that_is_stuck_for_some_steps_does_no_harm(on_tensors):
    batches = normal_batches(50, size=1)
    batches[9, : 16 * 50 : 16] = 1e6
    assert 1 / mean_and_scale(batches, on_tensors)[1] == pytest.approx(2, rel=0.15)


def test_rare_values_of_a_sparse_feature_count(on_tensors):
    batches = np.zeros((5, ROWS, 2))
    batches[:, ::300] = 0.001, 1000
    np.testing.assert_allclose(
        1 / mean_and_scale(batches, on_tensors)[1], batches.std((0, 1)), rtol=1e-3
    )


def test_a_feature_that_really_grows_is_followed_at_once(on_tensors):
    batches = normal_batches(10)
    batches[-1, : ROWS // 20] *= 1e6
    np.testing.assert_allclose(
        1 / mean_and_scale(batches, on_tensors)[1], batches.std((0, 1)), rtol=0.02
    )


def test_a_feature_that_hardly_ever_moves_keeps_its_units(on_tensors):
    batches = np.zeros((3, ROWS, 4)) + np.array([0, 5, 0, 0])
    batches[1:, ::2, 2] = 1e-6  # after it was constant
    batches[:, ::2, 3] = 1e-6  # small, but a real signal
    np.testing.assert_allclose(mean_and_scale(batches, on_tensors)[1], [1, 1, 1, 2e6], rtol=1e-3)
