"""The compiled Adam step against torch's optimiser and gradient clipping."""

import numpy as np
import pytest
import torch

from vecpg.engines.compiled.network import aligned_zeros
from vecpg.engines.compiled.training import Adam, adam_step

SIZE = 48
NONE_FROZEN = np.zeros(0, np.float32)


def new_adam():
    return Adam(aligned_zeros(SIZE), aligned_zeros(SIZE), np.zeros(1, np.int64))


@pytest.mark.parametrize("max_norm", [0.5, np.inf])
def test_steps_equal_torchs(max_norm):
    weights, adam = aligned_zeros(SIZE), new_adam()
    expected = torch.zeros(SIZE, requires_grad=True)
    optimiser = torch.optim.Adam([expected], lr=0.01, eps=1e-5)
    rng = np.random.default_rng(0)
    scales = np.logspace(-7, 0, SIZE, dtype=np.float32)  # from far below epsilon to far above
    for _ in range(30):
        gradient = scales * rng.standard_normal(SIZE, np.float32)
        expected.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(expected, max_norm)
        optimiser.step()
        adam_step(weights, gradient, adam, NONE_FROZEN, 0.01, max_norm)
        np.testing.assert_allclose(weights, expected.detach(), atol=1e-6)
    state = optimiser.state[expected]
    np.testing.assert_allclose(adam.exp_avg_sq, state["exp_avg_sq"], rtol=1e-4)


def test_tiny_moments_become_zero_before_they_are_subnormal():
    weights, adam = aligned_zeros(SIZE), new_adam()
    adam.exp_avg[:], adam.exp_avg_sq[:] = -1e-35, 1e-35
    adam_step(weights, aligned_zeros(SIZE), adam, NONE_FROZEN, 0.01, 1.0)
    assert not adam.exp_avg.any()
    assert not adam.exp_avg_sq.any()
