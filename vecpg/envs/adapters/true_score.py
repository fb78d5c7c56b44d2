"""Evaluating by an env's true score, under wrappers that change rewards or split lives."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from vecpg.envs.adapters.other_libraries import base_of, wrapper_chain
from vecpg.envs.adapters.user_vector_env import for_each_env, replace_methods
from vecpg.envs.checks import checked_reward


def use_true_score(env: Any) -> ExitStack:
    """Change an env or a vector env until the result is closed.

    Wrappers that normalise rewards are bypassed. Where gymnasium's RecordEpisodeStatistics or SB3's
    Monitor is among one env's wrappers, its episodes and rewards become those that it records.
    """
    undo, layers = ExitStack(), list(wrapper_chain(env))
    for layer in layers:
        if type(layer).__name__ == "NormalizeReward":
            undo.callback(replace_methods(layer, step=layer.env.step))
        elif type(layer).__name__ == "VecNormalize":
            undo.callback(setattr, layer, "norm_reward", layer.norm_reward)
            layer.norm_reward = False
    if recorders := list(filter(_is_recorder, layers)):
        games = _WholeGames(env, recorders[-1])
        undo.callback(replace_methods(env, reset=games.reset, step=games.step))
    if for_each_env(base_of(env), _start_scoring):
        undo.push(lambda failed, *_: None if failed else _stop_all_scoring(base_of(env)))
    return undo


def _start_scoring(env: Any, _: int) -> None:
    _stop_scoring(env, _)  # after an evaluation that failed
    env._vecpg_scoring = use_true_score(env)


def _stop_scoring(env: Any, _: int) -> None:
    vars(env).pop("_vecpg_scoring", ExitStack()).close()


def _stop_all_scoring(envs: Any) -> None:
    for_each_env(envs, _stop_scoring)


def _is_recorder(layer: Any) -> bool:
    return isinstance(layer, gym.wrappers.RecordEpisodeStatistics) or _is_monitor(layer)


def _is_monitor(layer: Any) -> bool:
    return type(layer).__module__ == "stable_baselines3.common.monitor"


class _WholeGames:
    """The reward is the recorder's gain in a step, and a lost life does not end the episode."""

    def __init__(self, env: gym.Env[Any, Any], recorder: Any) -> None:
        self._reset, self._step = env.reset, env.step
        self._recorder, self._record_key = recorder, getattr(recorder, "_stats_key", "episode")
        self._score, self._length = 0.0, 0  # of the game, after the last step

    def reset(self, **kwargs: Any) -> Any:
        result = self._reset(**kwargs)
        if self._recorded_length() < self._length:  # a new game, and not only a new life
            self._score, self._length = 0.0, 0
        return result

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self._step(action)
        if _is_monitor(self._recorder):
            score = self._score + sum(self._recorder.rewards[self._length :])
        else:
            score = checked_reward(self._recorder.episode_returns)
        reward, self._score, self._length = score - self._score, score, self._recorded_length()
        if terminated and not truncated and self._record_key not in info:
            next_life, next_info = self.reset()
            if self._length:
                return next_life, reward, False, False, next_info
        return observation, reward, terminated, truncated, info

    def _recorded_length(self) -> int:
        recorder = self._recorder
        return len(recorder.rewards) if _is_monitor(recorder) else int(recorder.episode_lengths)
