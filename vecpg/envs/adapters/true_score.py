"""Evaluating by an env's true score, under wrappers that change rewards or split lives."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from vecpg.envs.adapters.other_libraries import unwrapped_env, wrapper_chain
from vecpg.envs.adapters.user_vector_env import for_each_env, replace_methods
from vecpg.envs.checks import checked_reward
from vecpg.envs.interface import GymEnv, GymReset, GymStep


def use_true_score(env: object) -> ExitStack:
    """Make an env or a vector env give its true score, until the returned stack is closed.

    Wrappers that normalise rewards are bypassed. Where gymnasium's RecordEpisodeStatistics or SB3's
    Monitor is among one env's wrappers, its episodes and rewards become those that it records.
    """
    undo = ExitStack()
    layers = list(wrapper_chain(env))
    for layer in layers:
        if type(layer).__name__ == "NormalizeReward":
            undo.callback(replace_methods(layer, step=layer.env.step))
        elif type(layer).__name__ == "VecNormalize":
            undo.callback(setattr, layer, "norm_reward", layer.norm_reward)
            layer.norm_reward = False
    if recorders := list(filter(_is_recorder, layers)):
        games = _WholeGames(layers[0], recorders[-1])
        undo.callback(replace_methods(env, reset=games.reset, step=games.step))

    def stop_in_each_env(error_type: type | None, *_: object) -> None:
        if error_type is None:  # after an error, the envs' processes may be gone
            for_each_env(unwrapped_env(env), _stop_scoring)

    if for_each_env(unwrapped_env(env), _start_scoring):
        undo.push(stop_in_each_env)
    return undo


def _start_scoring(env: Any, index: int) -> None:
    _stop_scoring(env, index)  # in case the last evaluation failed
    env._vecpg_scoring = use_true_score(env)


def _stop_scoring(env: GymEnv, _: int) -> None:
    vars(env).pop("_vecpg_scoring", ExitStack()).close()


def _is_recorder(layer: object) -> bool:
    return isinstance(layer, gym.wrappers.RecordEpisodeStatistics) or _is_monitor(layer)


def _is_monitor(layer: object) -> bool:
    return type(layer).__module__ == "stable_baselines3.common.monitor"


class _WholeGames:
    """A `reset` and `step` that pay what the recorder counts, and play on after a lost life."""

    def __init__(self, env: GymEnv, recorder: Any) -> None:
        self._reset, self._step = env.reset, env.step
        self._recorder = recorder
        self._record_key = getattr(recorder, "_stats_key", "episode")
        self._score, self._length = 0.0, 0  # of the game, after the last step

    def reset(self, **kwargs: Any) -> GymReset:
        result = self._reset(**kwargs)
        if self._recorded_length() < self._length:  # a new game, and not only a new life
            self._score, self._length = 0.0, 0
        return result

    def step(self, action: object) -> GymStep:
        observation, _, terminated, truncated, info = self._step(action)
        if _is_monitor(self._recorder):
            score = self._score + sum(self._recorder.rewards[self._length :])
        else:
            score = checked_reward(self._recorder.episode_returns)
        reward = score - self._score
        self._score, self._length = score, self._recorded_length()
        if terminated and not truncated and self._record_key not in info:
            next_life, next_info = self.reset()
            if self._length:  # the recorder's game goes on
                return next_life, reward, False, False, next_info
        return observation, reward, terminated, truncated, info

    def _recorded_length(self) -> int:
        recorder = self._recorder
        return len(recorder.rewards) if _is_monitor(recorder) else int(recorder.episode_lengths)
