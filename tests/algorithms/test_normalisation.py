"""Normalised observations in whole runs: constant features, and features far from zero."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import randomised, trained, trainer
from toy_envs import Match

import vecpg
from vecpg.rollout.device_buffer import DeviceBuffer


def cued(space, cues):
    """An env in which the right action is the index of the cue. Its best return is 0."""
    return partial(Match, space, np.array(cues, space.dtype), Discrete(2), [0, 1])


@pytest.mark.parametrize(("dtype", "constant"), [("f", 0), ("d", 293.15), ("d", 1.7e9 + 37.1)])
def test_a_constant_feature_that_moves_a_little_moves_the_policy_a_little(dtype, constant):
    env = cued(Box(-1, 2e9, (2,), np.dtype(dtype).type), [[-1, constant], [1, constant]])
    policy = randomised(trained(env, total_timesteps=9000).policy)
    assert abs(policy.value([1, constant + 1]) - policy.value([1, constant])) > 1e-3
    assert policy.value([1, constant + 1e-6]) == pytest.approx(
        policy.value([1, constant]), abs=1e-5
    )


def test_a_policy_keeps_its_meaning_on_an_env_of_float32():
    cues = [[-1, 9.81], [1, 9.81]]
    source = trained(cued(Box(-1, 99, (2,), np.float64), cues), total_timesteps=9000).policy
    assert source.origin[1] == pytest.approx(9.81)
    vecpg.save(randomised(source), "source.npz")
    with trainer(cued(Box(-1, 99, (2,)), cues), init_from="source.npz") as run:
        np.testing.assert_allclose(run.policy.value(cues), source.value(cues), atol=1e-4)


FAR = 1.7e9 + 37


@pytest.mark.parametrize("path", [{}, {"num_workers": 2}, {"engine": "torch"}], ids=str)
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_feature_far_from_zero_is_learned_saved_and_exported(dtype, path):
    cues = np.array([[FAR], [FAR + 10]], dtype)
    env = cued(Box(0, 2e9, (1,), dtype), cues)
    run = trained(env, algo="ppo", total_timesteps=6000, eval_episodes=20, **path)
    policy = vecpg.load(run.run_dir)
    assert (run.evaluation, policy.act(cues).tolist()) == (0, [0, 1])
    if not path:
        onnxruntime = pytest.importorskip("onnxruntime")
        session = onnxruntime.InferenceSession(vecpg.export(policy, "a.onnx").path)
        assert session.run(None, {"observation": cues})[0].tolist() == [0, 1]


class OnTensors(gym.vector.VectorWrapper):
    def reset(self, **kwargs):
        return torch.tensor(self.env.reset(**kwargs)[0]), {}

    def step(self, actions):
        return *map(torch.tensor, self.env.step(actions.numpy())[:4]), {}


@pytest.mark.parametrize("loop", ["collector", "tensors", "add"])
def test_a_users_loop_finds_the_origin_too(loop):
    cues = np.array([[FAR], [FAR + 10]])
    make = cued(Box(0, 2e9, (1,), np.float64), cues)
    envs = gym.vector.SyncVectorEnv([make] * 16, autoreset_mode="SameStep")
    policy = vecpg.Policy(envs.single_observation_space, envs.single_action_space)
    learner = vecpg.Learner(policy, algo="ppo", num_steps=32, engine="torch")
    buffer = vecpg.RolloutBuffer.for_policy(policy, 32, 16)
    if loop == "tensors":
        buffer = DeviceBuffer(policy, 32, 16, "cpu")
    collector = vecpg.Collector(
        OnTensors(envs) if loop == "tensors" else envs, learner.actor, buffer
    )
    if loop == "add":
        observations, _ = envs.reset(seed=0)
        for _ in range(8):
            for _ in range(32):
                sample = policy.sample(observations)
                next_observations, rewards, terminated, truncated, _ = envs.step(sample.actions)
                buffer.add(observations, sample, rewards, terminated, truncated, next_observations)
                observations = next_observations
            learner.update(buffer)
    else:
        for _ in range(8):
            learner.update(collector.collect())
    assert policy.act(cues).tolist() == [0, 1]


def test_moving_the_origin_changes_no_value():
    run = trained(cued(Box(0, 2e9, (1,), np.float64), [[3.0], [4.0]]), total_timesteps=4096)
    before = randomised(run.policy).value([[3.0], [4.0]])
    assert abs(before[0] - before[1]) > 0.01
    normaliser = run.policy.observation_normaliser
    normaliser.origin -= 2**13
    normaliser.moments[1] += 2**13
    normaliser.mean_scale_limit[0] += 2**13
    normaliser.recentre(np.array([True]))
    assert normaliser.origin == pytest.approx(3.5, abs=0.1)
    np.testing.assert_allclose(run.policy.value([[3.0], [4.0]]), before, atol=1e-5)


@pytest.mark.parametrize("normalises", [False, True])
def test_init_from_follows_whether_the_source_normalised_observations(normalises):
    options = {"env_id": "CartPole-v1", "total_timesteps": 4096}
    vecpg.save(trained(None, norm_obs=normalises, **options).policy, "policy.npz")
    run = trained(None, init_from="policy.npz", **options)
    assert f"norm_obs = {str(normalises).lower()}" in (run.run_dir / "config.toml").read_text()
    assert run.policy.observation_normaliser.is_empty != normalises
    with pytest.raises(vecpg.InputError, match="normalised observations"):
        trainer(None, init_from="policy.npz", norm_obs=not normalises, **options)
