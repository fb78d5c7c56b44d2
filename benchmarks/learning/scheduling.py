"""Ordering jobs on one machine, with action masks, and the optimum by dynamic programming."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

JOBS = 8


def draw_jobs(rng: np.random.Generator, *batch: int) -> np.ndarray:
    """[3, JOBS, *batch]: each job's duration, weight and due time."""
    return np.array([rng.integers(1, high, (JOBS, *batch)) for high in (10, 6, 31)])


class Scheduling(gym.Env):
    """Pick the next job. A late one costs its weight for each unit of time that it is late."""

    observation_space = Box(-np.inf, np.inf, (3, JOBS))
    action_space = Discrete(JOBS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.jobs, self.is_waiting = draw_jobs(self.np_random), np.ones(JOBS, bool)
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        durations, weights, time_left = self.jobs
        time_left -= durations[action]
        self.is_waiting[action] = False
        cost = weights[action] * max(-time_left[action], 0)
        observation, info = self._observe()
        return observation, -float(cost), not self.is_waiting.any(), False, info

    def _observe(self) -> tuple[np.ndarray, dict]:
        observation = (self.jobs * self.is_waiting).astype(np.float32)
        return observation, {"action_mask": self.is_waiting.copy()}


def lowest_costs(jobs: np.ndarray) -> np.ndarray:
    """For a batch of `draw_jobs`. The jobs of a set end at the same time in any order."""
    durations, weights, due_times = jobs
    costs = [np.zeros_like(durations[0])]  # by the set of jobs that are done, as bits
    for done in range(1, 1 << JOBS):
        members = [job for job in range(JOBS) if done >> job & 1]
        penalties = weights * np.maximum(durations[members].sum(0) - due_times, 0)
        costs.append(np.min([costs[done ^ 1 << last] + penalties[last] for last in members], 0))
    return costs[-1]


@cache
def optimal_return() -> float:
    return -float(lowest_costs(draw_jobs(np.random.default_rng(0), 20_000)).mean())


gym.register("Scheduling-v0", Scheduling)
