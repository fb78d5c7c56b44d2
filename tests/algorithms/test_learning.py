"""Whole runs learn the right policies and values, and repeat bit for bit."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import ALGOS, ENGINES, trained, trainer, weights
from toy_envs import Counter, Endless, Match, probe

import vecpg


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("num_envs", [1, 64])
def test_the_defaults_solve_cartpole(algo, num_envs):
    """A single run can end just short, and which one does depends on the libraries' rounding."""
    options = {"algo": algo, "num_envs": num_envs, "eval_episodes": 5}
    scores = [trained("CartPole-v1", seed=seed, **options).evaluation for seed in range(3)]
    assert np.median(scores) >= 475 and min(scores) >= 400


def test_ppo_learns_pendulum():
    assert trained("Pendulum-v1", algo="ppo", eval_episodes=64).evaluation > -200


def test_whole_episodes_solve_cartpole():
    assert trained("CartPole-v1", eval_episodes=5, whole_episodes=True).evaluation >= 475


def test_reinforce_learns_without_a_baseline():
    reports = trained("CartPole-v1", baseline="none", num_envs=64).reports
    assert reports[0].episodic_return < 50
    assert np.mean([report.episodic_return for report in reports[-10:]]) > 150


def test_the_torch_engine_learns():
    run = trained(
        "CartPole-v1", engine="torch", num_envs=64, total_timesteps=200_000, eval_episodes=5
    )
    assert run.evaluation >= 475


@pytest.mark.parametrize("algo", ALGOS)
def test_an_endless_env_is_worth_its_geometric_series(algo):
    run = trained(Endless, algo=algo, max_episode_steps=8, gamma=0.98, total_timesteps=200_000)
    assert run.policy.value(np.zeros(1)) == pytest.approx(50, rel=0.02)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_values_are_in_the_envs_units(algo, scale):
    env = partial(Counter, ends_at=3, reward=scale)
    policy = trained(env, algo=algo, gamma=0.5, total_timesteps=40_000).policy
    np.testing.assert_allclose(policy.value([[0], [1], [2]]) / scale, [1.75, 1.5, 1], rtol=0.02)


@pytest.mark.parametrize("algo", ALGOS)
def test_finite_horizon_values_count_the_steps_left(algo):
    options = {"max_episode_steps": 4, "gamma": 1, "truncation": "finite-horizon"}
    policy = trained(Endless, algo=algo, total_timesteps=60_000, **options).policy
    values = [policy.value([0], steps_left=left) for left in (4, 3, 2, 1)]
    np.testing.assert_allclose(values, [4, 3, 2, 1], atol=0.1)
    with pytest.raises(vecpg.InputError, match="steps_left"):
        policy.act([0])


def test_undiscounted_bootstrapping_on_an_endless_env_warns_early():
    with pytest.warns(UserWarning, match="finite-horizon"):
        next(iter(trainer(Endless, max_episode_steps=8, gamma=1, vectorization="sync")))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_buffer_keeps_raw_samples_and_the_first_ratio_is_one(engine):
    env = partial(Match, Box(0, 1, (1,)), np.float32([[0], [1]]), Box(0.1, 0.2), [[0.12], [0.18]])
    options = {"update_epochs": 1, "num_minibatches": 1, "clip_coef": 1e-5, "num_steps": 16}
    run = trained(
        env, algo="ppo", engine=engine, total_timesteps=2000, learning_rate=0.01, **options
    )
    assert abs(run.buffer.actions).max() > 1
    assert [report.losses["clipfrac"] for report in run.reports] == [0] * 8


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("algo", ALGOS)
def test_rollouts_with_one_valid_sample_or_none(engine, algo):
    options = {"num_envs": 1, "num_steps": 1, "autoreset": "next-step", "total_timesteps": 9}
    run = trained(probe, engine=engine, algo=algo, **options)
    assert run.summary["steps"] == 9
    assert run.summary["gradient_steps"] == 9 * run.config.update_epochs
    assert all(parameter.isfinite().all() for parameter in run.policy.parameters())


@pytest.mark.parametrize("algo", ALGOS)
def test_rewards_of_zero_teach_nothing(algo):
    """Their variance is 0, and standardising them must give neither NaN nor amplified noise."""
    run = trained(partial(Endless, 0.0), algo=algo, max_episode_steps=5, total_timesteps=9000)
    assert run.summary["gradient_steps"] > 0
    assert run.policy.value([0]) == 0
    assert not run.policy.actor.head.bias.any()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_entropy_bonus_cannot_raise_the_std_without_bound(engine):
    class Unrewarding(Endless):
        action_space = Box(np.float32([-5, -np.inf]), np.float32([5, np.inf]))

    options = {"algo": "ppo", "ent_coef": 0.1, "learning_rate": 0.1, "num_steps": 4}
    run = trained(partial(Unrewarding, 0.0), engine=engine, total_timesteps=2000, **options)
    np.testing.assert_allclose(run.policy.actor.log_std.detach().exp(), [4, 100], rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"vectorization": "compiled"},
        {"vectorization": "native", "algo": "ppo"},
        {"vectorization": "workers", "algo": "a2c"},
        {"vectorization": "sync", "engine": "torch"},
        {"vectorization": "compiled", "cores": 4, "hidden_sizes": [200, 200]},
    ],
    ids=str,
)
def test_the_same_options_give_the_same_bits(options):
    rng_state, threads = torch.get_rng_state(), torch.get_num_threads()
    first, again, other = (
        weights(trained("CartPole-v1", total_timesteps=8000, seed=seed, **options).policy)
        for seed in (3, 3, 4)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.get_num_threads() == threads


@pytest.mark.gpu
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_gpu_makes_the_same_update_as_the_cpu(env_id):
    options = {"engine": "torch", "algo": "ppo", "total_timesteps": 512, "vectorization": "sync"}
    runs = [trained(env_id, device=device, **options) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*(weights(vecpg.load(run.run_dir)) for run in runs), atol=1e-3)
