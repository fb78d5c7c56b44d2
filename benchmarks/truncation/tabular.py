"""Tasks that are small enough to solve exactly."""

from dataclasses import dataclass
from functools import cache

import numba
import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import NDArray

import vecpg

END = -1  # as a successor: the episode terminates
Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Task:
    """Moves are deterministic, but each also terminates the episode with probability `hazard`."""

    successors: NDArray[np.int64]  # [states, actions]
    rewards: Array
    starts: NDArray[np.int64]  # equally likely
    gamma: float
    hazard: float = 0.0

    def action_values(self, values: Array, gamma: float) -> Array:
        next_values = np.where(self.successors == END, 0, values[self.successors])
        return self.rewards + gamma * (1 - self.hazard) * next_values

    def values_by_steps_left(self, policy: Array, gamma: float) -> Array:
        """The values of a [steps, states, actions] policy. Row k is for k + 1 steps left."""
        values = [np.zeros(len(self.rewards))]
        for probabilities in policy:
            values.append((probabilities * self.action_values(values[-1], gamma)).sum(1))
        return np.array(values[1:])

    def values(self, policy: Array) -> Array:
        """The values of a [states, actions] policy without a time limit."""
        matrix = np.eye(len(policy)) - self.gamma * self.transitions(policy)
        return np.linalg.solve(matrix, (policy * self.rewards).sum(1))

    def best_values(self) -> Array:
        values = np.zeros(len(self.rewards))
        for _ in range(int(20 / (1 - self.gamma))):
            values = self.action_values(values, self.gamma).max(1)
        return values

    def transitions(self, policy: Array) -> Array:
        arrives = self.successors[..., None] == np.arange(len(policy))
        return (1 - self.hazard) * np.einsum("sa,sat->st", policy, arrives)

    def visits(self, policy: Array) -> Array:
        """The probability of being in each state with k + 1 steps left."""
        visits = [np.bincount(self.starts, minlength=len(self.rewards)) / len(self.starts)]
        for probabilities in policy[:0:-1]:
            visits.append(visits[-1] @ self.transitions(probabilities))
        return np.array(visits[::-1])


@cache
def as_env(task: Task) -> vecpg.CompiledEnv:
    successors, rewards, starts, hazard = task.successors, task.rewards, task.starts, task.hazard

    @numba.njit
    def reset(state, rng):
        state[0] = starts[int(rng.random() * len(starts))]

    @numba.njit
    def step(state, action, rng):
        current = int(state[0])
        state[0] = max(successors[current, action], 0)
        return rewards[current, action], successors[current, action] == END or rng.random() < hazard

    states, actions = map(Discrete, rewards.shape)
    return vecpg.CompiledEnv(
        reset, step, state_size=1, observation_space=states, action_space=actions
    )


@cache
def harvest(hazard: float = 0.0) -> Task:
    """A ring of ten cells, any of which is a start. Staying pays 1, and finishing a lap 20."""
    cells = np.arange(10)
    successors = np.stack([cells, (cells + 1) % 10], 1)
    rewards = np.stack([np.ones(10), np.where(cells == 9, 20.0, 0.0)], 1)
    return Task(successors, rewards, starts=cells, gamma=0.95, hazard=hazard)


@cache
def prize(reward: float, starts_after_prize: bool = True) -> Task:
    """The first action picks a road. One pays 1.5 forever; the other 1, but `reward` on step 5.

    With `starts_after_prize`, half of the episodes start in the state that follows that step.
    """
    # Both actions do the same in every state but the first.
    successors = np.array([[1, 2], *([state, state] for state in (1, 3, 4, 5, 6, 6))])
    rewards = np.array([[1.5, 1], *([pay, pay] for pay in (1.5, 1, 1, 1, reward, 1))], float)
    starts = np.array([0, 6] if starts_after_prize else [0])
    return Task(successors, rewards, starts, gamma=0.9)


@cache
def last_moment() -> Task:
    """Stay for nothing, or jump for 1 into a trap that costs 1 on every next_values step."""
    successors, rewards = np.array([[0, 1], [1, 1]]), np.array([[0.0, 1], [-1, -1]])
    return Task(successors, rewards, starts=np.array([0]), gamma=0.9)


MOVES = [(0, 0), (0, 1), (0, -1), (-1, 0), (1, 0)]  # stay, right, left, up, down


def goals(rows: int, columns: int) -> dict[int, float]:
    """The prizes by cell: top right and bottom left."""
    return {columns - 1: 50.0, (rows - 1) * columns: 20.0}


@cache
def two_goals(rows: int, columns: int) -> Task:
    """A move costs 1, staying is free, and a goal pays and ends the episode. Starts anywhere."""
    moves = MOVES if rows > 1 else MOVES[:3]
    prizes = goals(rows, columns)
    successors = np.zeros((rows * columns, len(moves)), np.int64)
    rewards = np.zeros(successors.shape)
    for cell, action in np.ndindex(successors.shape):
        moved = np.add(divmod(cell, columns), moves[action])
        row, column = np.clip(moved, 0, (rows - 1, columns - 1))
        target = row * columns + column
        successors[cell, action] = END if target in prizes else target
        rewards[cell, action] = prizes.get(target, 0) - (1 if action else 0)
    starts = np.setdiff1d(np.arange(rows * columns), list(prizes))
    return Task(successors, rewards, starts, gamma=0.99)
