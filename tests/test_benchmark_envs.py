"""The learning benchmark's own envs, and the best returns that it computes for them."""

from itertools import permutations

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.learning import maze, scheduling, stock


def mean_return(env_id, rule, episodes):
    env, total = gym.make(env_id), 0.0
    for seed in range(episodes):
        (observation, _), ended = env.reset(seed=seed), False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(rule(observation))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def test_an_order_arrives_after_the_lead_time_and_unmet_demand_is_lost():
    pipeline, costs = np.array([3, 0, 0, 0]), []
    for order, demand in [(7, 1), (0, 5), (0, 0), (0, 1), (0, 2)]:
        pipeline, cost = stock.next_day(pipeline, order, demand)
        costs.append(cost)
    assert costs == [2, 27, 0, 9, 5]


@pytest.mark.parametrize("env_id", ["Stock-v0", "StockContinuous-v0"])
def test_the_simulated_rule_earns_what_it_earns_in_the_env(env_id):
    def rule(pipeline):
        return int(np.clip(29 - pipeline.sum(), 0, 6))

    assert mean_return(env_id, rule, 60) == pytest.approx(stock.rule_return(29, 6, 2000), rel=0.05)


def test_the_lowest_cost_is_that_of_the_best_order():
    env = gym.make("Scheduling-v0")
    jobs = env.reset(seed=0)[0].astype(int)
    durations, weights, due_times = jobs
    orders = np.array(list(permutations(range(scheduling.JOBS))))
    lateness = np.maximum(durations[orders].cumsum(1) - due_times[orders], 0)
    costs = (weights[orders] * lateness).sum(1)
    assert scheduling.lowest_costs(jobs) == costs.min() > 0
    assert sum(env.step(job)[1] for job in orders[costs.argmin()]) == -costs.min()


def test_the_mazes_optimum_is_what_the_greedy_policy_earns():
    def rule(observation):
        # The chance to succeed within a short time favours the shortest of the safe ways.
        later = maze.optimal_values(40)
        outcomes = [maze.moved(tuple(observation), direction) for direction in range(4)]
        return int(np.argmax([reward if ends else later[to] for to, reward, ends in outcomes]))

    assert mean_return("Maze-v0", rule, 1000) == pytest.approx(maze.optimal_return(), abs=0.04)
