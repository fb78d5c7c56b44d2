"""Envs written as plain functions, which Numba compiles into the rollout loop."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, Space
from numpy.typing import NDArray

from vecpg.config.options import check_option
from vecpg.envs.actions import ActionCodec
from vecpg.envs.checks import LeafCheck
from vecpg.envs.observations import ObservationCodec
from vecpg.envs.spaces import Leaf
from vecpg.errors import InputError

State = NDArray[np.float64]
Observation = NDArray[np.float32]


def observe_state(state: State, observation: Observation) -> None:
    for i in range(len(observation)):
        observation[i] = state[i]


@dataclass(frozen=True)
class CompiledEnv:
    """The definition of an env. Calling it makes an ordinary `gymnasium.Env`.

    `state` is an array of `state_size` float64 numbers that starts as zeros, and `rng` is a NumPy
    Generator. The functions work in place:

    - `reset(state, rng)` starts an episode.
    - `step(state, action, rng)` returns `(reward, terminated)`. The action is an int for a Discrete
      space, and otherwise a flat array of floats within the bounds.
    - `observe(state, observation)` fills a flat array of zeros, which for a Discrete space has
      one entry. By default the observation is the start of the state.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    observe: Callable[..., None] = observe_state
    _: KW_ONLY
    state_size: int
    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None

    def __post_init__(self) -> None:
        ObservationCodec(self.observation_space)
        is_flat = isinstance(self.observation_space, Box | Discrete | MultiBinary)
        if not is_flat or ActionCodec(self.action_space).parts[0][0].path:
            raise InputError(
                "a CompiledEnv observes a Box, Discrete or MultiBinary space, and its action space "
                "is no Dict or Tuple. For other spaces, write a gymnasium.Env."
            )
        if self.max_episode_steps is not None:
            limit = check_option("max_episode_steps", self.max_episode_steps)
            object.__setattr__(self, "max_episode_steps", limit)
        least = self.observation_size if self.observe is observe_state else 1
        if not isinstance(self.state_size, int | np.integer) or self.state_size < least:
            raise InputError(
                f"state_size must be a whole number of at least {least}; got {self.state_size!r}. "
                "Without an observe function, the state starts with the observation."
            )

    @property
    def observation_size(self) -> int:
        return int(np.prod(self.observation_space.shape or ()))

    def __call__(self) -> gym.Env[Any, Any]:
        env, limit = _PlainEnv(self), self.max_episode_steps
        return gym.wrappers.TimeLimit(env, limit) if limit else env


class _PlainEnv(gym.Env[Any, Any]):
    """Runs the functions as Python, where a debugger and print work."""

    def __init__(self, definition: CompiledEnv) -> None:
        self.observation_space = definition.observation_space
        self.action_space = definition.action_space
        self.state = np.zeros(definition.state_size)
        self._definition, self._size = definition, definition.observation_size
        self._bounds = ActionCodec(self.action_space).units[2:]
        self._check = LeafCheck(Leaf((), self.observation_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._definition.reset(self.state, self.np_random)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if isinstance(self.action_space, Discrete):
            action = int(action)
        else:
            action = np.ravel(action).clip(*self._bounds)
        reward, terminated = self._definition.step(self.state, action, self.np_random)
        return self._observe(), float(reward), bool(terminated), False, {}

    def _observe(self) -> Any:
        observation, space = np.zeros(self._size, np.float32), self.observation_space
        self._definition.observe(self.state, observation)
        checked_observation = self._check.one(observation.reshape(space.shape or ()))
        return int(checked_observation) if isinstance(space, Discrete) else checked_observation
