"""The public parts, put together by a user."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import ENGINES, trained

import vecpg


def parts(env_id="CartPole-v1", **options):
    envs = gym.make_vec(env_id, 32)
    spaces = envs.single_observation_space, envs.single_action_space
    learner = vecpg.Learner(vecpg.Policy(*spaces), **options)
    return learner, vecpg.Collector(envs, learner.actor, vecpg.RolloutBuffer(64, 32, *spaces))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_collector_follows_the_policy_under_a_second_learner(engine):
    first, collector = parts("Pendulum-v1")
    one_step = {"algo": "ppo", "update_epochs": 1, "num_minibatches": 1, "clip_coef": 1e-3}
    second = vecpg.Learner(first.policy, engine=engine, learning_rate=0.01, **one_step)
    clipped = [second.update(collector.collect()).clipfrac for _ in range(5)]
    assert clipped == [0] * 5  # so each rollout was on-policy
    assert not first.policy.actor.is_new


def test_a_loop_learns_while_its_weights_move_in_memory():
    learner, collector = parts()
    for update in range(60):
        learner.update(collector.collect(), progress=update / 60)
        learner.policy.share_memory()
    assert vecpg.evaluate(learner.policy, "CartPole-v1", 5) > 400


def test_a_policy_trained_without_normalisers_survives_a_default_learner():
    policy = trained(
        "Pendulum-v1", norm_obs=False, norm_reward=False, total_timesteps=30_000
    ).policy
    before = policy.act([1, 0, 3])[0], policy.value([1, 0, 3])
    learner = vecpg.Learner(policy, learning_rate=1e-12, critic_learning_rate=1e-12)
    buffer = vecpg.RolloutBuffer(50, 4, policy.observation_space, policy.action_space)
    learner.update(vecpg.Collector(gym.make_vec("Pendulum-v1", 4), learner.actor, buffer).collect())
    assert (policy.act([1, 0, 3])[0], policy.value([1, 0, 3])) == pytest.approx(before, abs=1e-3)


def test_parts_that_do_not_match_are_refused():
    learner, _ = parts()
    observations, actions = learner.policy.observation_space, learner.policy.action_space
    for spaces in [(Box(0, 1, (3000,)), actions), (observations, Box(0, 1, (1,)))]:
        with pytest.raises(vecpg.InputError, match="with the policy's spaces"):
            learner.update(vecpg.RolloutBuffer(4, 2, *spaces))
    buffer = vecpg.RolloutBuffer(4, 2, observations, actions)
    other = vecpg.Learner(vecpg.Policy(observations, Discrete(5)))
    with pytest.raises(vecpg.InputError, match="with the policy's spaces"):
        vecpg.Collector(gym.make_vec("CartPole-v1", 2), other.actor, buffer)
    rows, zeros = np.zeros((2, 4)), np.zeros(2)
    with pytest.raises(vecpg.InputError, match="each of 2 envs"):
        buffer.add(rows, learner.policy.sample(rows[:1]), zeros, zeros, zeros, rows)
    with pytest.raises(vecpg.InputError, match="would ignore hidden_sizes"):
        vecpg.Learner(learner.policy, hidden_sizes=[8])


def test_torchs_default_dtype_does_not_matter():
    torch.set_default_dtype(torch.float64)
    try:
        policy = trained("Pendulum-v1", total_timesteps=100).policy
    finally:
        torch.set_default_dtype(torch.float32)
    assert {parameter.dtype for parameter in policy.parameters()} == {torch.float32}
