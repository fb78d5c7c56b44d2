"""One training run under one treatment, and what is measured on it."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

import vecpg
from benchmarks.harness import scratch_trainer
from benchmarks.truncation import tabular
from vecpg import formulas
from vecpg.config.options import TRUNCATIONS
from vecpg.envs.builtin.twins import twin_of
from vecpg.envs.source import EnvSource

RESET_BUG = "reset observation"
TREATMENTS = (*TRUNCATIONS, RESET_BUG)
LONG = 100  # steps over which a tabular policy is evaluated as if there were no limit


class Setting(NamedTuple):
    label: str | float  # a number is also the position on a plot's axis
    env: Any  # an id, a CompiledEnv's maker, or a tabular task's maker
    limit: int
    steps: dict[str, int]  # by algorithm
    arguments: tuple[float, ...] | None = None  # for a tabular task's maker
    options: dict[str, Any] | None = None


def run_trial(
    setting: Setting, algo: str, treatment: str, seed: int, episodes: int
) -> dict[str, Any]:
    task = None if setting.arguments is None else setting.env(*setting.arguments)
    options = {
        "algo": algo,
        "truncation": "bootstrap" if treatment == RESET_BUG else treatment,
        "max_episode_steps": setting.limit,
        "total_timesteps": setting.steps[algo],
        "seed": seed,
        "cores": 1,
        "preset": False,  # which is tuned for `bootstrap` at the env's own limit
        "initial_std": 1.0,  # the same for both algorithms
        "eval_episodes": 0 if task else episodes,
        **({"gamma": task.gamma, "hidden_sizes": [32]} if task else {}),
        **(setting.options or {}),
    }
    env = tabular.as_env(task) if task else setting.env() if callable(setting.env) else setting.env
    if isinstance(env, str) and not twin_of(EnvSource.of(env, options.get("env_kwargs", {}), None)):
        options["num_workers"] = 0  # never a native env, where no reset observation follows
    with scratch_trainer(env, **options) as trainer:
        if treatment == RESET_BUG:
            bootstrap_from_reset(trainer.collector)
        reports = list(trainer)

    late, last = reports[len(reports) * 3 // 4], reports[-1]
    fell = last.episodes_terminated - late.episodes_terminated
    ended = fell + last.episodes_truncated - late.episodes_truncated
    figures = {
        "return": trainer.summary["eval_return"],
        "timeouts": 100 * (trainer.summary["timeouts"]["share"] or 0),
        "late_terminations": 100 * fell / max(ended, 1),
        "terminal_shift": trainer.summary["timeouts"]["terminal_shift"],
    }
    if task:
        return figures | solve_exactly(task, trainer.policy, setting.limit)
    if setting.env in ("CartPole-v1", wide_cartpole):
        figures |= look_at_cartpole(trainer.policy, setting, seed, episodes)
    return figures


def bootstrap_from_reset(collector: vecpg.Collector) -> None:
    """The common bug: take the observation that the autoreset returned for the final one."""
    collect = collector.collect

    def collect_wrongly() -> vecpg.RolloutBuffer:
        buffer = collect()
        rows, finals = buffer.finals
        finals[...] = buffer.observations[1:].reshape(-1, finals.shape[1])[rows]
        return buffer

    collector.collect = collect_wrongly


def solve_exactly(task: tabular.Task, policy: vecpg.Policy, limit: int) -> dict[str, Any]:
    """The greedy policy's returns, and the critic's error for the policy that it was fitted to."""
    count = len(task.rewards)
    states, left = np.tile(np.arange(count), limit), np.repeat(np.arange(limit) + 1, count)
    rows = policy.observation_codec.encode(states, len(states), origin=None, steps_left=left)
    with torch.no_grad():
        features = formulas.normalised(
            torch.from_numpy(rows), *policy.observation_normaliser.mean_scale_limit
        )
        sampled = policy.actor(features).double().softmax(1).numpy().reshape(limit, count, -1)
    greedy = np.eye(sampled.shape[2])[sampled.argmax(2)]

    # A critic that sees the time is held to the values of its own, time-limited, task.
    if policy.time_limit:
        exact = task.values_by_steps_left(sampled, task.gamma)
    else:
        exact = np.tile(task.values(sampled[0]), (limit, 1))
    errors = policy.value(states, steps_left=left).reshape(limit, count) - exact
    visits = task.visits(sampled)
    best = task.best_values()[task.starts].mean()
    endless = np.tile(greedy[-1], (LONG, 1, 1))
    return {
        "critic_error": np.sqrt(np.average(errors**2, weights=visits)),
        "return_at_limit": task.values_by_steps_left(greedy, 1)[-1, task.starts].mean(),
        "return": task.values_by_steps_left(endless, 1)[-1, task.starts].mean(),
        "share_of_best": 100 * task.values(greedy[-1])[task.starts].mean() / (best or np.nan),
        "first_actions": greedy[-1].argmax(1).tolist(),
    }


@cache
def wide_cartpole() -> vecpg.CompiledEnv:
    """CartPole that starts anywhere on the track and moving, so that falls stay in reach."""

    @numba.njit
    def reset(state, rng):
        for i, spread in enumerate((2.0, 1.0, 0.15, 1.0)):
            state[i] = rng.uniform(-spread, spread)

    return replace(twin_of(EnvSource.of("CartPole-v1", {}, None)), reset=reset)


def look_at_cartpole(
    policy: vecpg.Policy, setting: Setting, seed: int, episodes: int
) -> dict[str, Any]:
    """How much the critic prefers rest to a drift that cannot cause a fall within 20 steps."""
    states = [[0, 0, 0, 0], [0.1, 0.5, 0, 0], [-0.1, -0.5, 0, 0]]
    rest, *drifting = policy.value(states, steps_left=setting.limit // 2).tolist()
    figures = {"drift_penalty": rest - np.mean(drifting)}
    if setting.env is wide_cartpole:
        figures["return"] = float(vecpg.evaluate(policy, "CartPole-v1", episodes, seed=seed))
    return figures
