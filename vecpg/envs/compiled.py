"""Envs written as plain functions, which Numba compiles into the rollout loop."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from numpy.typing import NDArray

from vecpg.config.options import check_option
from vecpg.envs.actions import ActionCodec
from vecpg.envs.checks import LeafCheck
from vecpg.envs.interface import GymEnv, GymReset, GymStep
from vecpg.envs.observations import ObservationCodec
from vecpg.envs.spaces import GymSpace, Leaf
from vecpg.errors import InputError

State = NDArray[np.float64]
Observation = NDArray[np.float32]


def observe_state(state: State, observation: Observation) -> None:
    for i in range(len(observation)):
        observation[i] = state[i]


@dataclass(frozen=True)
class CompiledEnv:
    """An env defined by functions that Numba can compile. Calling it makes a `gymnasium.Env`.

    The functions change `state` in place, and `rng` is a NumPy Generator.

    Args:
        reset: `reset(state, rng)` starts an episode.
        step: `step(state, action, rng)` returns `(reward, terminated)`. The action is an int for a
            Discrete space, and otherwise a flat array of floats within the bounds.
        observe: `observe(state, observation)` fills a flat array of zeros, which for a Discrete
            space has one entry. By default the observation is the start of the state.
        state_size: The length of `state`, a float64 array that starts as zeros.
        observation_space: A Box, Discrete or MultiBinary space.
        action_space: A Box, Discrete, MultiDiscrete or MultiBinary space.
        max_episode_steps: The step at which episodes are truncated, or None for no limit.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    observe: Callable[..., None] = observe_state
    _: KW_ONLY
    state_size: int
    observation_space: GymSpace
    action_space: GymSpace
    max_episode_steps: int | None = None

    def __post_init__(self) -> None:
        ObservationCodec(self.observation_space)  # the codecs refuse unsupported spaces
        ActionCodec(self.action_space)
        is_flat = isinstance(self.observation_space, Box | Discrete | MultiBinary)
        if not is_flat or isinstance(self.action_space, Dict | Tuple):
            raise InputError(
                "a CompiledEnv observes a Box, Discrete or MultiBinary space, and its action space "
                "is no Dict or Tuple. For other spaces, write a gymnasium.Env."
            )
        if self.max_episode_steps is not None:
            limit = check_option("max_episode_steps", self.max_episode_steps)
            object.__setattr__(self, "max_episode_steps", limit)
        min_size = self.observation_size if self.observe is observe_state else 1
        if not isinstance(self.state_size, int | np.integer) or self.state_size < min_size:
            raise InputError(
                f"state_size must be a whole number of at least {min_size}; got "
                f"{self.state_size!r}. Without an observe function, the state starts with the "
                "observation."
            )

    @property
    def observation_size(self) -> int:
        return int(np.prod(self.observation_space.shape or ()))

    def __call__(self) -> GymEnv:
        env, limit = _PlainEnv(self), self.max_episode_steps
        return gym.wrappers.TimeLimit(env, limit) if limit else env


class _PlainEnv(GymEnv):
    """Runs the functions as Python, where a debugger and print work."""

    def __init__(self, definition: CompiledEnv) -> None:
        self.observation_space = definition.observation_space
        self.action_space = definition.action_space
        self.state = np.zeros(definition.state_size)
        self._definition, self._size = definition, definition.observation_size
        _, _, self._low, self._high = ActionCodec(self.action_space).units
        self._check = LeafCheck(Leaf((), self.observation_space))

    def reset(self, *, seed: int | None = None, options: object = None) -> GymReset:
        super().reset(seed=seed)
        self._definition.reset(self.state, self.np_random)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> GymStep:
        is_discrete = isinstance(self.action_space, Discrete)
        value = int(action) if is_discrete else np.ravel(action).clip(self._low, self._high)
        reward, terminated = self._definition.step(self.state, value, self.np_random)
        return self._observe(), float(reward), bool(terminated), False, {}

    def _observe(self) -> int | np.ndarray:
        observation, space = np.zeros(self._size, np.float32), self.observation_space
        self._definition.observe(self.state, observation)
        checked = self._check.one(observation.reshape(space.shape or ()))
        return int(checked) if isinstance(space, Discrete) else checked
