"""GAE alone, beside Stable-Baselines3's and a plain torch loop.

Stable-Baselines3 computes the critic's targets along with the advantages, so every side does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete

from benchmarks.harness import (
    at_each_thread_count,
    print_header,
    print_machine,
    print_row,
    seconds_per_call,
)
from vecpg.returns import gae

SHAPES = [(5, 8), (2048, 1), (128, 64), (32, 4096), (1000, 4096)]  # steps, envs
GAMMA, GAE_LAMBDA = 0.99, 0.95


class Rollout(NamedTuple):
    """Arrays or tensors of shape [steps, envs]."""

    rewards: Any
    values: Any
    next_values: Any
    terminated: Any
    truncated: Any

    def as_tensors(self) -> Rollout:
        return Rollout(*map(torch.from_numpy, self))


def random_rollout(steps: int, envs: int) -> Rollout:
    rng = np.random.default_rng(0)
    rewards = rng.standard_normal((steps, envs), np.float32)
    values = rng.standard_normal((steps + 1, envs), np.float32)
    terminated = rng.random((steps, envs)) < 0.02
    return Rollout(rewards, values[:-1], values[1:], terminated, np.zeros_like(terminated))


def vecpg_targets(rollout: Rollout) -> Any:
    return gae(*rollout, GAMMA, GAE_LAMBDA) + rollout.values


def torch_loop_targets(rollout: Rollout) -> torch.Tensor:
    rewards, values, next_values, terminated, truncated = rollout
    advantages = rewards + GAMMA * next_values * ~terminated - values
    decays = GAMMA * GAE_LAMBDA * ~(terminated | truncated)
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += decays[step] * advantages[step + 1]
    return advantages + values


def sb3_job(rollout: Rollout) -> Callable[[], np.ndarray]:
    """Fill Stable-Baselines3's buffer, and return a function that computes its targets."""
    from stable_baselines3.common.buffers import RolloutBuffer

    steps, envs = rollout.rewards.shape
    buffer = RolloutBuffer(steps, Discrete(1), Discrete(1), "cpu", GAE_LAMBDA, GAMMA, envs)
    buffer.rewards[:] = rollout.rewards
    buffer.values[:] = rollout.values
    buffer.episode_starts[1:] = rollout.terminated[:-1]
    last_values, last_terminated = torch.from_numpy(rollout.next_values[-1]), rollout.terminated[-1]

    def targets() -> np.ndarray:
        buffer.compute_returns_and_advantage(last_values, last_terminated)
        return buffer.returns

    return targets


def main() -> None:
    print_machine()
    print_header("rollout", "vecpg, NumPy", "vecpg, torch", "SB3's loop", "a loop in torch")
    for steps, envs in SHAPES:
        arrays = random_rollout(steps, envs)
        tensors = arrays.as_tensors()
        jobs = [
            partial(vecpg_targets, arrays),
            partial(vecpg_targets, tensors),
            sb3_job(arrays),
            partial(torch_loop_targets, tensors),
        ]
        cells = []
        for job in jobs:
            np.testing.assert_allclose(job(), vecpg_targets(arrays), atol=1e-4)
            microseconds = 1e6 * min(at_each_thread_count(partial(seconds_per_call, job)))
            cells.append(f"{microseconds:,.{1 if microseconds < 10 else 0}f} µs")
        print_row(f"{steps:,}x{envs:,}", *cells)


if __name__ == "__main__":
    main()
