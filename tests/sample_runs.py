"""The env and the module of the sample runs in data/, which earlier versions trained."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from torch import nn


class Dial(gym.Env):
    """Pays for matching the first feature. The second is always 0, and the third is always 7."""

    observation_space, action_space = Box(-9, 9, (3,), np.float64), Box(-1, 1, (1,))
    pay = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = np.array([self.np_random.uniform(-0.8, 0.8), 0, 7])
        return self.observation, {}

    def step(self, action):
        return self.observation, self.pay - abs(action[0] - self.observation[0]), True, False, {}


def encoder():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh())


OBSERVATIONS = [[-0.5, 0, 7], [0.1, 0, 7], [0.7, 0, 7]]
