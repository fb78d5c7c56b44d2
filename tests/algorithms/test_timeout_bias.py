"""The report of how far the inexact treatments of timeouts would move the targets."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import randomised, trained
from toy_envs import probe

import vecpg
from vecpg.algorithms.timeout_bias import ShiftSquares, TimeoutBias
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.runs.folder import read_metrics, read_summary


def cartpole_rollout(value_size, autoreset_mode):
    """A random policy whose values are of size `value_size`, and a rollout with both endings."""
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.make("CartPole-v1", max_episode_steps=14)] * 6, autoreset_mode=autoreset_mode
    )
    policy = randomised(vecpg.Policy(envs.single_observation_space, envs.single_action_space))
    policy.value_normaliser.mean_scale_limit[1] = 1 / value_size
    buffer = vecpg.RolloutBuffer.for_policy(policy, 40, 6)
    vecpg.Collector(envs, vecpg.Learner(policy).actor, buffer, seed=0).collect()
    assert buffer.terminated.any() and (buffer.truncated & ~buffer.terminated).any()
    return policy, buffer


@pytest.mark.parametrize("on_tensors", [False, True])
@pytest.mark.parametrize(
    ("gamma", "gae_lambda", "autoreset_mode", "value_size"),
    [
        (0.99, 0.8, "SameStep", 1),
        (0.99, 1, "NextStep", 1),
        (1, 1, "SameStep", 1),
        (0.9, 0, "SameStep", 1),
        (0.99, 0.8, "SameStep", 1e20),  # whose squares overflow in float32
    ],
)
def test_the_report_equals_what_the_other_treatments_compute(
    on_tensors, gamma, gae_lambda, autoreset_mode, value_size
):
    policy, buffer = cartpole_rollout(value_size, autoreset_mode)
    options = {"algo": "a2c", "engine": "torch", "gamma": gamma, "gae_lambda": gae_lambda}
    learner = vecpg.Learner(policy, **options)
    exact, expected = learner.estimate(buffer), []
    advantage_std = exact.advantages[buffer.valid].astype(float).std()
    for treatment in ("terminal", "last-value"):
        inexact = vecpg.Learner(policy, truncation=treatment, **options).estimate(buffer)
        shifts = (inexact.targets - exact.targets)[buffer.valid].astype(float)
        expected.append(np.sqrt(np.mean(shifts**2)) / advantage_std)
    assert min(expected) > 1e-3

    if on_tensors:
        buffer = DeviceBuffer(policy, 40, 6, torch.device("cpu")).copied_from(buffer)
    learner.update(buffer)
    assert learner.timeouts.overall() == pytest.approx(expected, rel=1e-3)


def test_a_run_logs_and_prints_its_timeouts(capsys):
    run = trained(probe, total_timesteps=9000, truncation="terminal", quiet=False)
    timeouts = read_summary(run.run_dir)["timeouts"]
    assert timeouts["share"] == read_metrics(run.run_dir)[-1]["timeouts/share"] == 1
    assert timeouts["terminal_shift"] > 0.1
    printed = capsys.readouterr().out
    assert f"terminal would move the targets by {timeouts['terminal_shift']:.2f}" in printed


def test_a_run_without_timeouts_reports_no_shift():
    timeouts = trained(lambda: probe(ends_at=2), total_timesteps=100).summary["timeouts"]
    assert timeouts == {"share": 0, "terminal_shift": 0, "last_value_shift": 0}


def test_a_recent_report_covers_only_the_updates_since_the_last():
    bias = TimeoutBias()
    bias.add(ShiftSquares(terminal=16.0, last_value=4.0), advantage_squares=1.0)
    assert bias.take_recent() == (4, 2)
    bias.add(ShiftSquares(terminal=84.0, last_value=0.0), advantage_squares=3.0)
    assert bias.take_recent() == pytest.approx((28**0.5, 0))
    assert bias.overall() == (5, 1)


def test_there_is_no_report_once_final_observations_were_missing():
    policy, buffer = cartpole_rollout(1, "SameStep")
    learner = vecpg.Learner(policy, truncation="last-value")
    learner.update(buffer)
    assert learner.timeouts.overall().terminal > 0
    buffer.set_finals([])
    learner.update(buffer)
    assert learner.timeouts.overall() is None
