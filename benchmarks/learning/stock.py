"""Stock keeping with lost sales and a lead time, and the best capped base-stock rule for it."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

DAYS, LEAD_TIME = 200, 4
MEAN_DEMAND, MAX_ORDER = 5, 15
HOLDING_COST, LOST_SALE_COST = 1, 9  # per unit; holding is paid each night


def next_day(pipeline: np.ndarray, order: Any, demand: Any) -> tuple[np.ndarray, Any]:
    """The next pipeline, and the day's cost. Row 0 is on the shelf, and row i arrives in i days."""
    surplus = pipeline[0] - demand
    left_over, lost = np.maximum(surplus, 0), np.maximum(-surplus, 0)
    pipeline = np.array([left_over + pipeline[1], *pipeline[2:], order])
    return pipeline, HOLDING_COST * left_over + LOST_SALE_COST * lost


class Stock(gym.Env):
    """Each day, order for `LEAD_TIME` days ahead. Demand that the shelf cannot meet is lost.

    With `continuous`, an order is a real number, which is rounded.
    """

    observation_space = Box(0, np.inf, (LEAD_TIME,))

    def __init__(self, continuous: bool = False) -> None:
        self.action_space = Box(0, MAX_ORDER, ()) if continuous else Discrete(MAX_ORDER + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.pipeline = np.full(LEAD_TIME, MEAN_DEMAND)
        return self.pipeline.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        demand = self.np_random.poisson(MEAN_DEMAND)
        self.pipeline, cost = next_day(self.pipeline, round(float(action)), demand)
        return self.pipeline.astype(np.float32), -float(cost), False, False, {}


def rule_return(level: int, cap: int, episodes: int) -> float:
    """The mean return of ordering up to `level` in all, but at most `cap` a day."""
    pipeline, total = np.full((LEAD_TIME, episodes), MEAN_DEMAND), 0.0
    for demands in np.random.default_rng(0).poisson(MEAN_DEMAND, (DAYS, episodes)):
        pipeline, costs = next_day(pipeline, np.clip(level - pipeline.sum(0), 0, cap), demands)
        total += costs.mean()
    return -total


@cache
def best_rule_return() -> float:
    """A search over both numbers, and then a longer simulation of the winner."""
    rules = [(level, cap) for level in range(20, 40) for cap in range(4, 11)]
    return rule_return(*max(rules, key=lambda rule: rule_return(*rule, 500)), 20_000)


gym.register("Stock-v0", Stock, max_episode_steps=DAYS)
gym.register("StockContinuous-v0", Stock, max_episode_steps=DAYS, kwargs={"continuous": True})
