"""Evaluating by an env's true score, under wrappers that change rewards or split lives."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from vecpg.envs.foreign import Transparent, layers_of


def with_recorded_score(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """`env` itself unless it has gymnasium's RecordEpisodeStatistics or SB3's Monitor."""
    recorders = [
        layer
        for layer in layers_of(env)
        if isinstance(layer, gym.wrappers.RecordEpisodeStatistics) or _is_monitor(layer)
    ]
    return _RecordedScore(env, recorders[-1]) if recorders else env


def bypass_reward_normalisers(env: Any) -> ExitStack:
    """In an env or a vector env, until the result is closed."""
    undo = ExitStack()
    for layer in layers_of(env):
        if type(layer).__name__ == "NormalizeReward":
            layer.step = layer.env.step
            undo.callback(delattr, layer, "step")
        elif type(layer).__name__ == "VecNormalize":
            undo.callback(setattr, layer, "norm_reward", layer.norm_reward)
            layer.norm_reward = False
    return undo


def _is_monitor(layer: Any) -> bool:
    return type(layer).__module__ == "stable_baselines3.common.monitor"


class _RecordedScore(Transparent):
    """Pays what the recorder counts, and plays on until the recorder's episode ends."""

    def __init__(self, env: gym.Env[Any, Any], recorder: Any) -> None:
        super().__init__(env)
        self._recorder, self._record_key = recorder, getattr(recorder, "_stats_key", "episode")
        self._paid, self._paid_steps = 0.0, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        if self._steps() < self._paid_steps:  # a new game, and not only a new life
            self._paid, self._paid_steps = 0.0, 0
        return result

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        if _is_monitor(self._recorder):
            score = self._paid + sum(self._recorder.rewards[self._paid_steps :])
        else:
            score = self._recorder.episode_returns
        reward, self._paid, self._paid_steps = score - self._paid, score + 0.0, self._steps()
        if terminated and not truncated and self._record_key not in info:
            next_life, next_info = self.reset()
            if self._paid_steps:
                return next_life, reward, False, False, next_info
        return observation, reward, terminated, truncated, info

    def _steps(self) -> int:
        recorder = self._recorder
        return len(recorder.rewards) if _is_monitor(recorder) else int(recorder.episode_lengths)
