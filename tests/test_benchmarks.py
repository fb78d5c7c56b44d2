"""The benchmarks' own arithmetic, on which the docs' conclusions rest."""

import numpy as np
import pytest
import torch
from helpers import ROOT, freeze_probe_critic, python, trained, trainer
from toy_envs import probe

from benchmarks.baseline import variance
from benchmarks.truncation import tabular, trials


def test_the_reset_bug_gives_the_probes_12():
    with trainer(probe, gamma=0.9, hidden_sizes=[], num_steps=6, total_timesteps=9) as run:
        freeze_probe_critic(run.policy)
        trials.bootstrap_from_reset(run.collector)
        np.testing.assert_allclose(run.learner.estimate(run.collector.collect()).targets[2::3], 12)


def test_exact_values_match_closed_forms_and_the_env():
    lap = 20 * 0.95**9 / (1 - 0.95**10)
    assert tabular.output().best_values()[0] == pytest.approx(lap)
    assert tabular.output().values(np.tile([0.0, 1], (10, 1)))[0] == pytest.approx(lap)

    task, uniform = tabular.output(0.1), np.full((6, 10, 2), 0.5)
    with trainer(
        tabular.as_env(task), max_episode_steps=6, num_envs=40_000, whole_episodes=True
    ) as run:
        buffer = run.collector.collect()
    mean_return = (buffer.rewards * buffer.valid).sum(0).mean()
    assert mean_return == pytest.approx(task.values_by_steps_left(uniform, 1)[-1].mean(), rel=0.03)
    visits = (buffer.observations[:-1] * buffer.valid[..., None]).mean(1)
    np.testing.assert_allclose(visits, task.visits(uniform)[::-1], atol=0.01)


def test_per_episode_gradients_equal_autograds():
    policy = trained("CartPole-v1", total_timesteps=4000).policy
    observations, actions, weights = (
        torch.randn(5, 1, 4),
        torch.randint(2, (5, 1, 1)),
        torch.randn(5, 1),
    )
    samples = variance.samples_of(
        policy, weights, weights, torch.ones(5, 1, dtype=bool), observations, actions
    )
    inputs = policy.inputs(observations[:, 0], policy.observation_normaliser.mean_scale_limit)
    (policy.evaluate_actions(inputs, actions[:, 0]).log_probs @ weights[:, 0]).backward()
    expected = [
        torch.cat([own.weight.grad, own.bias.grad[:, None]], 1).ravel()
        for own in policy.actor.layers
    ]
    np.testing.assert_allclose(
        samples.episode_gradients(weights)[0], torch.cat(expected), atol=1e-5
    )


def test_the_truncation_benchmark_on_a_users_env(tmp_path):
    flags = "--env-id toy_envs:Probe-v0 --limits 2 4 --algos a2c --seeds 2 --total-timesteps 100"
    result = python("-m", "benchmarks.truncation", *flags.split(), "--output", tmp_path, cwd=ROOT)
    assert "| 2 | a2c " + "| 10.0 [10.0, 10.0] " * 5 in result.stdout, result.stderr
    assert (tmp_path / "toy_envs_Probe-v0.png").exists()
