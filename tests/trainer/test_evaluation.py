"""`vecpg.evaluate` and a run's final evaluation."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import randomised, trained, weights
from toy_envs import Counter, Endless, probe

import vecpg
from vecpg.envs.interface import env_seed


def policy_for(env):
    return randomised(vecpg.Policy(env.observation_space, env.action_space))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_env_has_a_quota(mode):
    envs = SyncVectorEnv([partial(Counter, n, reward=1) for n in (1, 100)], autoreset_mode=mode)
    result = vecpg.evaluate(policy_for(Counter()), envs, episodes=10)
    assert result == 50.5
    assert pickle.loads(pickle.dumps(result)).lengths.tolist() == [1, 100] * 5


def test_it_equals_a_plain_loop_and_changes_nothing():
    policy, env = trained("CartPole-v1", total_timesteps=2000).policy, gym.make("CartPole-v1")
    before, returns = weights(policy), []
    for episode in range(7):
        observation, _ = env.reset(seed=env_seed(5, evaluation=True) + episode)
        returns.append(0)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
            returns[-1] += reward
    for target in ("CartPole-v1", env, lambda: gym.make("CartPole-v1")):
        assert vecpg.evaluate(policy, target, 7, seed=5, num_envs=3).returns.tolist() == returns
    assert np.array_equal(weights(policy), before)


def test_an_episode_that_never_ends_stops_at_a_stated_cap():
    with pytest.warns(UserWarning, match="cap of 10,000 steps"):
        result = vecpg.evaluate(policy_for(Endless()), Endless, episodes=2)
    assert (result, result.capped) == (10_000, 2)


@pytest.mark.parametrize("path", ["sync", "workers"])
def test_the_final_evaluation_has_its_own_options(path):
    options = {"total_timesteps": 100, "eval_episodes": 3, "vectorization": path}
    run = trained("Probe-v0", env_kwargs={"reward": 2}, **options)
    assert run.summary["eval_return"] == 6
    run = trained("Probe-v0", eval_env_kwargs={"reward": 10}, eval_max_episode_steps=7, **options)
    assert run.summary["eval_return"] == 70


def test_a_vector_env_is_evaluated_on_itself():
    assert trained(SyncVectorEnv([probe] * 2), total_timesteps=10, eval_episodes=3).evaluation == 6


def test_another_envs_spaces_are_refused():
    with pytest.raises(vecpg.InputError, match="Evaluate on the env that it was trained on"):
        vecpg.evaluate(policy_for(Endless()), "Pendulum-v1")


def test_act_and_value_check_their_arguments():
    policy = randomised(vecpg.Policy(Box(-1, 1, (2,)), Discrete(3, start=5)))
    assert type(policy.value([0, 1])) is float
    assert [policy.act([0, 1], mask=row) for row in np.eye(3)] == [5, 6, 7]
    assert policy.act(np.eye(2)).tolist() == [policy.act([1, 0]), policy.act([0, 1])]
    for arguments, message in [
        ({"observation": [1, 2, 3]}, r"shape \(2,\).*\(3,\)"),
        ({"observation": [1, np.nan]}, "NaN"),
        ({"observation": [0, 1], "mask": [0, 0, 0]}, "allows no action"),
        ({"observation": [0, 1], "state": 1}, "no memory"),
    ]:
        with pytest.raises(vecpg.InputError, match=message):
            policy.act(**arguments)
    with pytest.raises(vecpg.InputError, match="does not fit"):
        vecpg.Policy(Discrete(3, start=1), Discrete(2)).act(0)


@pytest.mark.parametrize("held_out", [partial(probe, reward=5), probe(reward=5)])
def test_evaluation_on_a_separate_env(held_out):
    run = trained(probe, eval_env=held_out, eval_episodes=2, eval_every=50, total_timesteps=99)
    assert (run.report.episodic_return, run.report.evaluation, run.evaluation) == (6, 15, 15)


def test_a_fixed_evaluation_seed_gives_all_runs_the_same_episodes():
    first, second = probe(), probe()
    for seed, env in enumerate([first, second]):
        trained(probe, eval_env=env, eval_seed=7, seed=seed, eval_episodes=3, total_timesteps=9)
    assert first.unwrapped.seeds == second.unwrapped.seeds
    assert len(set(first.unwrapped.seeds)) == 3
