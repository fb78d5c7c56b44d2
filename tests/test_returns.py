"""Returns and advantages against explicit sums, on arrays and on both paths for tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vecpg
from vecpg.returns import discounted_returns, gae, successor_values

KINDS = {
    "numpy": np.asarray,
    "torch": torch.as_tensor,
    # Tensors that need gradients take the same path as tensors on a GPU.
    "autograd": lambda x: torch.as_tensor(x).requires_grad_(x.dtype.kind == "f"),
}


def as_array(result):
    return result.detach().numpy() if isinstance(result, torch.Tensor) else result


@st.composite
def rollouts(draw):
    shape = draw(st.integers(1, 12)), draw(st.integers(1, 19))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    end_probability = draw(st.sampled_from([0, 0.2, 0.9]))
    rewards, values, next_values = rng.normal(size=(3, *shape))
    terminated, truncated = rng.random((2, *shape)) < end_probability
    return rewards, values, next_values, terminated, truncated


def episodes(terminated, truncated):
    """(env, steps) for each episode, or part of one, in a rollout."""
    for env in range(terminated.shape[1]):
        ends = np.flatnonzero(terminated[:, env] | truncated[:, env]) + 1
        yield from ((env, part) for part in np.split(np.arange(len(terminated)), ends) if len(part))


@pytest.mark.parametrize("kind", KINDS)
@given(rollouts(), st.floats(0, 1), st.floats(0, 1))
def test_equals_sums_over_each_episode(kind, rollout, gamma, gae_lambda):
    rewards, values, next_values, terminated, truncated = rollout
    future = gamma * next_values * ~terminated
    returns, advantages = np.zeros((2, *rewards.shape))
    for env, steps in episodes(terminated, truncated):
        for position, step in enumerate(steps):
            rest, delay = steps[position:], np.arange(len(steps) - position)
            tail = gamma ** delay[-1] * future[rest[-1], env]
            returns[step, env] = gamma**delay @ rewards[rest, env] + tail
            errors = (rewards + future - values)[rest, env]
            advantages[step, env] = (gamma * gae_lambda) ** delay @ errors

    arrays = [KINDS[kind](array.copy()) for array in rollout]
    result = gae(*arrays, gamma=gamma, gae_lambda=gae_lambda)
    assert type(result) is type(arrays[0])
    np.testing.assert_allclose(as_array(result), advantages, atol=1e-10)
    result = discounted_returns(arrays[0], *arrays[2:], gamma=gamma)
    np.testing.assert_allclose(as_array(result), returns, atol=1e-10)
    assert all(
        (as_array(after) == before).all() for after, before in zip(arrays, rollout, strict=True)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("truncation", "last"),
    [("bootstrap", 39), ("terminal", 3), ("finite-horizon", 3), ("last-value", 30)],
)
def test_a_three_step_timeout_under_each_treatment(kind, truncation, last):
    rewards, values, truncated, finals = (
        KINDS[kind](np.array(column)[:, None])
        for column in ([1.0, 2, 3], [10.0, 20, 30, 10], [False, False, True], [40.0])
    )
    next_values = successor_values(values, truncated, finals[:, 0], truncation)
    terminated = KINDS[kind](np.zeros((3, 1), bool))
    result = discounted_returns(rewards, next_values, terminated, truncated, gamma=0.9)
    np.testing.assert_allclose(as_array(result)[:, 0], [2.8 + 0.81 * last, 2 + 0.9 * last, last])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("final_values", [[7.0, 8.0], [[np.nan, 7.0], [8.0, np.nan]]], ids=str)
def test_final_values_are_a_row_major_list_or_a_full_table(kind, final_values):
    values = KINDS[kind](np.arange(6.0).reshape(3, 2))
    truncated = KINDS[kind](np.array([[False, True], [True, False]]))
    next_values = successor_values(values, truncated, KINDS[kind](np.array(final_values)))
    assert next_values.tolist() == [[2, 7], [8, 5]]
    assert values.tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("later", [1e6, np.inf, np.nan])
@pytest.mark.parametrize("flag", [0, 1])
def test_a_later_episode_changes_no_bit_of_an_earlier_one(kind, later, flag):
    arrays = np.random.default_rng(0).normal(size=(3, 6, 2)).astype(np.float32)
    flags = np.zeros((2, 6, 2), bool)
    flags[flag, 2] = True
    before = as_array(gae(*map(KINDS[kind], [*arrays, *flags])))
    arrays[:, 3:] = later
    assert (as_array(gae(*map(KINDS[kind], [*arrays, *flags])))[:3] == before[:3]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_termination_wins_and_never_reads_the_next_value(kind):
    arrays = map(KINDS[kind], map(np.array, ([[3.0]], [[np.nan]], [[True]], [[True]])))
    assert discounted_returns(*arrays).tolist() == [[3]]


def test_takes_integers_float_flags_and_strided_or_read_only_arrays():
    rewards = np.arange(6).reshape(2, 3).T
    next_values = np.broadcast_to(np.float32(8), (3, 2))
    result = discounted_returns(rewards, next_values, [[0.0, 1.0]] * 3, np.zeros((3, 2), int), 0.5)
    assert result.dtype == np.float32
    assert result.tolist() == [[2, 3], [4, 4], [6, 5]]


def test_tensors_stay_on_their_device():
    ones = torch.ones(5, 3, device="meta")
    assert gae(ones, ones, ones, ones.bool(), ones.bool()).device.type == "meta"


def test_bad_arguments():
    zeros = np.zeros((3, 2))
    with pytest.raises(vecpg.InputError, match=r"\[T, N\].*\(4, 2\)"):
        gae(zeros, np.zeros((4, 2)), zeros, zeros, zeros)
    with pytest.raises(vecpg.InputError, match="gamma"):
        discounted_returns(zeros, zeros, zeros, zeros, gamma=1.5)
