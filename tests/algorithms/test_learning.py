from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ALGOS, ENGINES, randomised, trained, trainer, weights
from toy_envs import Counter, Endless, Match, probe

import vecpg
from vecpg.algorithms.running_statistics import RunningMoments


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("num_envs", [1, 64])
def test_the_defaults_solve_cartpole(algo, num_envs):
    assert trained("CartPole-v1", algo=algo, num_envs=num_envs, eval_episodes=5).evaluation >= 475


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


def box(low, high, shape=(1,), dtype=np.float32):
    return Box(low, high, shape, dtype)


CUES = box(0, 1), np.float32([[0], [1]])
CHOICES = Discrete(2), [0, 1]
SPACES = {
    "offset discrete": (Discrete(19, start=2), [2, 20], Discrete(3, start=-1), [-1, 1]),
    "narrow bounds": (*CUES, box(0.1, 0.2), [[0.12], [0.18]]),
    "far bounds": (*CUES, box(1000, 1010), [[1002], [1008]]),
    "no bounds": (*CUES, box(-np.inf, np.inf), [[-1], [1]]),
    "largest float as bounds": (*CUES, box(-3.4e38, 3.4e38), [[-1], [1]]),
    "one bound": (*CUES, box(50, np.inf), [[50.5], [52]]),
    "float64 actions": (*CUES, box(0.1, 0.7, dtype=np.float64), [[0.1], [0.7]]),
    "integer actions": (*CUES, box(-3, 3, dtype=np.int32), [[-2], [2]]),
    "matrix actions": (*CUES, box(-1, 1, (2, 2)), [np.eye(2) - 0.5, 0.5 - np.eye(2)]),
    "float16 observations": (box(0, 1, dtype=np.float16), np.float16([[0], [1]]), *CHOICES),
    "float64 near 1000": (box(0, 2e3, dtype=np.float64), np.array([[1000], [1000.1]]), *CHOICES),
    "uint8 matrices": (
        box(0, 255, (2, 3), np.uint8),
        np.uint8([[[0] * 3] * 2, [[255] * 3] * 2]),
        *CHOICES,
    ),
    "scalar observations": (box(0, 1, ()), [np.array(0, "f"), np.array(1, "f")], *CHOICES),
    "a constant feature": (box(0, 9, (2,)), np.float32([[7.3, 0], [7.3, 1]]), *CHOICES),
    "rewards near 1e6": (*CUES, *CHOICES, 10.0, 1e6),
}


@pytest.mark.parametrize("name", SPACES)
def test_spaces_are_learned_and_saved(name):
    env = partial(Match, *SPACES[name])
    run = trained(
        env,
        algo="ppo",
        num_steps=16,
        num_minibatches=4,
        total_timesteps=8000,
        learning_rate=0.01 if isinstance(SPACES[name][2], Box) else None,
        eval_episodes=8,
    )
    made, loaded = env(), vecpg.load(run.run_dir)
    assert run.evaluation > made.shift - 0.1 * made.scale
    assert (loaded.observation_space, loaded.action_space) == (
        made.observation_space,
        made.action_space,
    )
    for cue in made.cues:
        assert loaded.act(cue) in made.action_space
        assert np.array_equal(loaded.act(cue), run.policy.act(cue))
        assert loaded.value(cue) == run.policy.value(cue)


@pytest.mark.parametrize(
    "name",
    [
        "offset discrete",
        "narrow bounds",
        "integer actions",
        "matrix actions",
        "uint8 matrices",
        "scalar observations",
    ],
)
def test_workers_handle_the_same_spaces(name):
    env, options = (
        partial(Match, *SPACES[name]),
        {"num_envs": 5, "total_timesteps": 600, "num_steps": 40},
    )
    runs = [trained(env, vectorization=path, **options) for path in ("sync", "workers")]
    assert np.array_equal(*(weights(run.policy) for run in runs))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_buffer_keeps_raw_samples_and_the_first_ratio_is_one(engine):
    env = partial(Match, *SPACES["narrow bounds"])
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
    policy = trained(
        partial(Endless, 0.0), algo=algo, max_episode_steps=5, total_timesteps=9000
    ).policy
    assert policy.value([0]) == 0
    assert not policy.actor.layers[-1].bias.any()


def test_without_a_baseline_the_weights_are_the_returns():
    for baseline in ("none", "value"):
        with trainer(probe, baseline=baseline, num_steps=3, num_envs=1) as run:
            randomised(run.policy)
            advantages, targets = run.learner.estimate(run.collector.collect())
        subtracted = run.policy.value([[0], [1], [2]]) if baseline == "value" else 0
        np.testing.assert_allclose((targets - advantages)[:, 0], subtracted, atol=1e-5)


@pytest.mark.parametrize("features", [2, 11])
def test_running_moments_equal_those_of_all_the_data(features):
    data = np.random.default_rng(0).normal(1e4, 0.1, (100, features)).astype(np.float32)
    moments = RunningMoments(np.zeros((3, features)), np.zeros((3, features), "f"), np.inf)
    for rows in np.split(np.arange(0, 100, 2, dtype=np.int32), [1, 20]):
        moments.merge(data, rows)
    used = data[::2].astype(float)
    np.testing.assert_allclose(moments.moments[1:], [used.mean(0), used.var(0)], rtol=1e-9)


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
    before = torch.get_rng_state(), torch.get_num_threads()
    first, again, other = (
        weights(trained("CartPole-v1", total_timesteps=8000, seed=seed, **options).policy)
        for seed in (3, 3, 4)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == torch.get_num_threads()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_gpu_makes_the_same_update_as_the_cpu(env_id):
    options = {"engine": "torch", "algo": "ppo", "total_timesteps": 512, "vectorization": "sync"}
    runs = [trained(env_id, device=device, **options) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*(weights(vecpg.load(run.run_dir)) for run in runs), atol=1e-3)
