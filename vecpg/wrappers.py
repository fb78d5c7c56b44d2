"""Wrappers for `--wrappers`."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from gymnasium.core import ActType


class KeepFeatures(gym.ObservationWrapper[np.ndarray, ActType, np.ndarray]):
    """Keeps only some entries of the observation, such as positions without velocities.

    Args:
        env: An env whose observation space is a flat Box.
        indices: The entries to keep, in the order of the new observation.
    """

    def __init__(self, env: gym.Env[np.ndarray, ActType], indices: Sequence[int]) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box):
            raise ValueError(f"KeepFeatures needs a Box observation; got {space}")
        self._indices = np.array(indices)
        low, high = space.low[self._indices], space.high[self._indices]
        self.observation_space = gym.spaces.Box(low, high, dtype=low.dtype.type)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self._indices]
