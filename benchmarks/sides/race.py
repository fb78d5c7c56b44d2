"""Training on CartPole until the mean return of the last 100 episodes is 475."""

import json
import sys
import time
from collections import deque
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from torch import nn

from benchmarks.harness import scratch_trainer

TARGET_RETURN, WINDOW, MAX_STEPS = 475, 100, 1_000_000


class Point(NamedTuple):
    steps: int
    seconds: float
    mean_return: float  # of the last WINDOW episodes


def _mlp(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs)
    )


def tutorial(seed: int, max_steps: int) -> list[Point]:
    """The usual serial recipe: one env, and one update after each episode."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # its best: no product here is worth a second thread
    actor, critic = _mlp(2), _mlp(1)
    optimisers = [
        torch.optim.AdamW(actor.parameters(), 3e-4, amsgrad=True),
        torch.optim.AdamW(critic.parameters(), 1e-4, amsgrad=True),
    ]
    schedules = [torch.optim.lr_scheduler.StepLR(optimiser, 100, 0.95) for optimiser in optimisers]
    env = gym.make("CartPole-v1")
    env.reset(seed=seed)
    recent_returns: deque[float] = deque(maxlen=WINDOW)
    points: list[Point] = []
    steps, started = 0, time.perf_counter()
    while steps < max_steps:
        observation, _ = env.reset()
        observations, log_probs, returns = [], [], []
        ended = False
        while not ended:
            observations.append(torch.from_numpy(observation))
            distribution = torch.distributions.Categorical(logits=actor(observations[-1]))
            action = distribution.sample()
            observation, reward, terminated, truncated, _ = env.step(action.item())
            log_probs.append(distribution.log_prob(action))
            returns.append(float(reward))
            ended = terminated or truncated
        recent_returns.append(sum(returns))
        for step in reversed(range(len(returns) - 1)):
            returns[step] += 0.99 * returns[step + 1]

        targets = torch.tensor(returns)
        targets = (targets - targets.mean()) / (targets.std() + 1e-8)
        advantages = targets - critic(torch.stack(observations))[:, 0]
        policy_loss = -(advantages.detach() * torch.stack(log_probs)).sum()
        (advantages.square().mean() + policy_loss).backward()
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()

        steps += len(returns)
        points.append(Point(steps, time.perf_counter() - started, fmean(recent_returns)))
        if len(recent_returns) == WINDOW and points[-1].mean_return >= TARGET_RETURN:
            break
    return points


def with_vecpg(seed: int, max_steps: int, **options: Any) -> list[Point]:
    """vecpg's run. Its window is of whole reports, so it may hold over 100 episodes."""
    options |= {"seed": seed, "report_steps": 1, "eval_episodes": 0}
    return_sums = {0: 0.0}  # the sum of all returns, by the number of episodes so far
    points = []
    with scratch_trainer("CartPole-v1", **options) as trainer:
        for report in trainer:
            if report.episodic_return is None:
                continue
            episodes = report.episodes_terminated + report.episodes_truncated
            previous = next(reversed(return_sums))
            new_returns = (episodes - previous) * report.episodic_return
            return_sums[episodes] = return_sums[previous] + new_returns
            start = next((n for n in reversed(return_sums) if n <= episodes - WINDOW), 0)
            mean_return = (return_sums[episodes] - return_sums[start]) / (episodes - start)
            points.append(Point(report.steps, report.seconds, mean_return))
            if (episodes >= WINDOW and mean_return >= TARGET_RETURN) or report.steps >= max_steps:
                break
    return points


if __name__ == "__main__":
    seed, max_steps, options = json.loads(sys.argv[1])
    if options is None:
        print(json.dumps({"points": tutorial(seed, max_steps)}))
    else:
        print(json.dumps({"points": with_vecpg(seed, max_steps, **options)}))
