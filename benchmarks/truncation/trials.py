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
UNLIMITED_STEPS = 100  # over which a tabular policy is evaluated as if there were no limit


class Setting(NamedTuple):
    label: str | float  # a number is also the position on a plot's axis
    env: Any  # an id, a CompiledEnv's maker, or a tabular task's maker
    limit: int
    steps: int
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
        "total_timesteps": setting.steps,
        "seed": seed,
        "cores": 1,
        "preset": False,  # presets are tuned for `bootstrap` at the env's own limit
        "gamma": 0.99,  # the default would follow the time limit
        "eval_episodes": episodes,
    }
    if task:
        options |= {"gamma": task.gamma, "hidden_sizes": [32], "eval_episodes": 0}
        env = tabular.as_env(task)
    else:
        env = setting.env() if callable(setting.env) else setting.env
    options |= setting.options or {}
    if isinstance(env, str) and not twin_of(EnvSource.of(env, options.get("env_kwargs", {}), None)):
        options["num_workers"] = 0  # a native env would give no reset observation for the bug
    with scratch_trainer(env, **options) as trainer:
        if treatment == RESET_BUG:
            bootstrap_from_reset(trainer.collector)
        reports = list(trainer)

    # Late episodes are those of the last quarter of the run.
    late, last = reports[len(reports) * 3 // 4], reports[-1]
    terminated = last.episodes_terminated - late.episodes_terminated
    ended = terminated + last.episodes_truncated - late.episodes_truncated
    metrics = {
        "return": trainer.summary["eval_return"],
        "timeouts": 100 * (trainer.summary["timeouts"]["share"] or 0),
        "late_terminations": 100 * terminated / max(ended, 1),
        "terminal_shift": trainer.summary["timeouts"]["terminal_shift"],
    }
    if task:
        return metrics | solve_exactly(task, trainer.policy, setting.limit)
    if setting.env in ("CartPole-v1", wide_cartpole):
        metrics |= cartpole_metrics(trainer.policy, setting, seed, episodes)
    return metrics


def bootstrap_from_reset(collector: vecpg.Collector) -> None:
    """Plant the common bug of taking the autoreset's observation for the final one."""
    collect = collector.collect

    def collect_wrongly() -> vecpg.RolloutBuffer:
        buffer = collect()
        rows, finals = buffer.finals
        finals[...] = buffer.observations[1:].reshape(-1, finals.shape[1])[rows]
        return buffer

    collector.collect = collect_wrongly


def solve_exactly(task: tabular.Task, policy: vecpg.Policy, limit: int) -> dict[str, Any]:
    """The greedy policy's returns, and the critic's error for the policy that it was fitted to."""
    num_states = len(task.rewards)
    states = np.tile(np.arange(num_states), limit)
    steps_left = np.repeat(np.arange(limit) + 1, num_states)
    rows = policy.observation_codec.encode(states, len(states), origin=None, steps_left=steps_left)
    with torch.no_grad():
        features = formulas.normalised(
            torch.from_numpy(rows), *policy.observation_normaliser.mean_scale_limit
        )
        probs = policy.actor(features).double().softmax(1).numpy()
    probs = probs.reshape(limit, num_states, -1)
    greedy = np.eye(probs.shape[2])[probs.argmax(2)]

    # A critic that sees the time is held to the values of its own, time-limited, task.
    if policy.time_limit:
        exact = task.values_by_steps_left(probs, task.gamma)
    else:
        exact = np.tile(task.values(probs[0]), (limit, 1))
    errors = policy.value(states, steps_left=steps_left).reshape(limit, num_states) - exact
    visits = task.visits(probs)
    best = task.best_values()[task.starts].mean()
    greedy_without_limit = np.tile(greedy[-1], (UNLIMITED_STEPS, 1, 1))
    return {
        "critic_error": np.sqrt(np.average(errors**2, weights=visits)),
        "return_at_limit": task.values_by_steps_left(greedy, 1)[-1, task.starts].mean(),
        "return": task.values_by_steps_left(greedy_without_limit, 1)[-1, task.starts].mean(),
        "share_of_best": 100 * task.values(greedy[-1])[task.starts].mean() / (best or np.nan),
        "first_actions": greedy[-1].argmax(1).tolist(),
    }


@cache
def wide_cartpole() -> vecpg.CompiledEnv:
    """CartPole that starts anywhere on the track and moving, so that falls stay in reach."""

    @numba.njit
    def reset(state, rng):
        for i, bound in enumerate((2.0, 1.0, 0.15, 1.0)):
            state[i] = rng.uniform(-bound, bound)

    return replace(twin_of(EnvSource.of("CartPole-v1", {}, None)), reset=reset)


def cartpole_metrics(
    policy: vecpg.Policy, setting: Setting, seed: int, episodes: int
) -> dict[str, Any]:
    """How much the critic prefers rest to a drift that cannot cause a fall within 20 steps."""
    states = [[0, 0, 0, 0], [0.1, 0.5, 0, 0], [-0.1, -0.5, 0, 0]]
    rest, *drifting = policy.value(states, steps_left=setting.limit // 2).tolist()
    metrics = {"drift_penalty": rest - np.mean(drifting)}
    if setting.env is wide_cartpole:
        metrics["return"] = float(vecpg.evaluate(policy, "CartPole-v1", episodes, seed=seed))
    return metrics
