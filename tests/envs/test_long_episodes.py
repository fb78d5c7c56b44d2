"""Rollouts of whole episodes under long time limits."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import trained, trainer
from toy_envs import Counter, Endless

import vecpg
from vecpg.envs.builtin.tensor_cartpole import TensorCartPole


class Uneven(Counter):
    """Env i ends after 300 i + 2 steps of reward 1: the last by a timeout."""

    def step(self, action):
        observation, *_ = super().step(action)
        is_over, is_last = self.count == 300 * self.seeds[0] + 2, self.seeds[0] == 2
        return observation, 1.0, is_over and not is_last, is_over and is_last, {}


WHOLE = {"whole_episodes": True, "max_episode_steps": 10**6}


@pytest.mark.parametrize(
    "path", [{}, {"num_workers": 3}, {"autoreset": "next-step"}, {"memory": "gru"}], ids=str
)
def test_whole_episodes_take_only_the_room_that_they_need(path):
    with trainer(Uneven, num_envs=3, total_timesteps=9, gamma=0.99, **WHOLE | path) as run:
        run.policy.critic.head.bias.data[0] = 7
        for _ in range(2):
            rollout = run.collector.collect()
            targets = run.learner.estimate(rollout).targets
            assert rollout.num_steps < 1000 and rollout.valid.sum(0).tolist() == [2, 302, 602]
            sums = [(1 - 0.99**steps) / 0.01 for steps in (2, 302, 602)]
            np.testing.assert_allclose(targets[0], np.add(sums, [0, 0, 7 * 0.99**602]), rtol=1e-5)
            assert rollout.observations[:602, 2, 0].tolist() == list(range(602))
            assert rollout.finals.observations[:, 0].tolist() == [602]
        assert run.collector.episodes.take().mean_length == 302


def test_long_whole_episodes_of_a_compiled_env():
    def reset(state, rng):
        state[0] = 0

    def step(state, action, rng):
        state[0] += 1
        return 1.0, state[0] == state[1]

    spaces = {"observation_space": Box(0, 9999, (1,)), "action_space": Discrete(2)}
    env = vecpg.CompiledEnv(reset, step, state_size=2, max_episode_steps=1100, **spaces)
    run = trainer(env, num_envs=3, total_timesteps=9, whole_episodes=True)
    run.envs.states[:, 1] = 5, 700, 9999
    (report,) = run
    assert (report.steps, report.episodes_terminated, report.episodes_truncated) == (1805, 2, 1)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_long_whole_episodes_on_a_device(mode):
    class NeverFalls(TensorCartPole):
        def step(self, actions):
            self.state = torch.zeros_like(self.state)
            return super().step(actions)

    envs = NeverFalls(num_envs=2, max_episode_steps=1030, device="cpu", autoreset_mode=mode)
    with trainer(envs, total_timesteps=9, whole_episodes=True, gamma=0.5) as run:
        run.policy.critic.head.bias.data[0] = 8
        rollout = run.collector.collect()
        assert rollout.valid.sum() == 2060
        assert run.learner.estimate(rollout).targets[1028:1030, 0].tolist() == [3.5, 5]


def test_a_whole_episode_that_passes_a_long_declared_limit_is_an_error():
    envs = gym.vector.SyncVectorEnv([Endless])
    with pytest.raises(vecpg.EnvError, match="past the time limit of 1100 steps"):
        trained(envs, whole_episodes=True, max_episode_steps=1100)
