"""A slippery maze with one reward, and the optimum by value iteration."""

from functools import cache
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

# Start, Key, Door, Goal, and pits (o), which end the episode.
LAYOUT = """\
#########
#S..#...#
#...#.o.#
#.o.D...#
#...#o..#
#..K#..G#
#########""".splitlines()
START, TIME_LIMIT = (1, 1, 0), 100
SLIP = 0.1  # the chance that a move goes in a random direction
MOVES = (-1, 0), (1, 0), (0, -1), (0, 1)

State = tuple[int, int, int]  # the row, the column, and 1 once the key is held


def moved(state: State, direction: int) -> tuple[State, float, bool]:
    """The next state, the reward, and whether the episode ends."""
    row, column, has_key = state
    row, column = row + MOVES[direction][0], column + MOVES[direction][1]
    cell = LAYOUT[row][column]
    if cell == "#" or (cell == "D" and not has_key):
        return state, 0.0, False
    return (row, column, int(has_key or cell == "K")), float(cell == "G"), cell in "Go"


class Maze(gym.Env):
    """Fetch the key, pass the door and reach the goal, which pays 1."""

    observation_space = MultiDiscrete([len(LAYOUT), len(LAYOUT[0]), 2])
    action_space = Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = START
        return np.array(self.state), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.np_random.random() < SLIP:
            action = int(self.np_random.integers(len(MOVES)))
        self.state, reward, terminated = moved(self.state, action)
        return np.array(self.state), reward, terminated, False, {}


@cache
def optimal_values(steps_left: int) -> dict[State, float]:
    """The best chance of reaching the goal from each state."""
    states = product(range(1, len(LAYOUT) - 1), range(1, len(LAYOUT[0]) - 1), range(2))
    if not steps_left:
        return dict.fromkeys(states, 0.0)
    later, values = optimal_values(steps_left - 1), {}
    for state in states:
        outcomes = (moved(state, direction) for direction in range(len(MOVES)))
        chances = [reward if ends else later[target] for target, reward, ends in outcomes]
        values[state] = (1 - SLIP) * max(chances) + SLIP * sum(chances) / len(MOVES)
    return values


def optimal_return() -> float:
    return optimal_values(TIME_LIMIT)[START]


gym.register("Maze-v0", Maze, max_episode_steps=TIME_LIMIT)
