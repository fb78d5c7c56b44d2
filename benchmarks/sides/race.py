"""Training on CartPole until the mean return of the last 100 episodes is 475."""

import json
import sys
import time
from collections import deque
from statistics import mean
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from benchmarks.harness import scratch_trainer

MARK, WINDOW, MAX_STEPS = 475, 100, 1_000_000

Points = list[tuple[int, float, float]]  # steps, seconds, mean return


def tutorial(seed: int, most_steps: int) -> Points:
    """The usual serial recipe: one env, and one update after each episode."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # its best: no product here is worth a second thread
    actor, critic = networks = [
        nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, n)
        )
        for n in (2, 1)
    ]
    optimisers = [
        torch.optim.AdamW(network.parameters(), rate, amsgrad=True)
        for network, rate in zip(networks, (3e-4, 1e-4), strict=True)
    ]
    schedules = [torch.optim.lr_scheduler.StepLR(own, 100, 0.95) for own in optimisers]
    env, recent, points, steps = gym.make("CartPole-v1"), deque(maxlen=WINDOW), [], 0
    env.reset(seed=seed)
    started = time.perf_counter()
    while steps < most_steps and not (len(recent) == WINDOW and mean(recent) >= MARK):
        observation, ended, states, log_probs, returns = env.reset()[0], False, [], [], []
        while not ended:
            states.append(torch.from_numpy(observation))
            choice = torch.distributions.Categorical(logits=actor(states[-1]))
            action = choice.sample()
            observation, reward, terminated, truncated, _ = env.step(action.item())
            log_probs.append(choice.log_prob(action))
            returns.append(reward)
            ended = terminated or truncated
        recent.append(sum(returns))
        for step in reversed(range(len(returns) - 1)):
            returns[step] += 0.99 * returns[step + 1]
        targets = torch.tensor(returns)
        errors = (targets - targets.mean()) / (targets.std() + 1e-8) - critic(torch.stack(states))[
            :, 0
        ]
        (errors.square().mean() - (errors.detach() * torch.stack(log_probs)).sum()).backward()
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        steps += len(returns)
        points.append((steps, time.perf_counter() - started, mean(recent)))
    return points


def with_vecpg(seed: int, most_steps: int, **options: Any) -> Points:
    """The window is of whole reports, so it may hold a few more than 100 episodes."""
    totals, points = [(0, 0.0)], []  # episodes, and the sum of their returns
    with scratch_trainer(
        "CartPole-v1", seed=seed, report_steps=1, eval_episodes=0, **options
    ) as trainer:
        for report in trainer:
            if report.episodic_return is not None:
                count = report.episodes_terminated + report.episodes_truncated
                totals.append(
                    (count, totals[-1][1] + (count - totals[-1][0]) * report.episodic_return)
                )
                start = next(
                    (own for own in reversed(totals) if own[0] <= count - WINDOW), totals[0]
                )
                points.append(
                    (report.steps, report.seconds, (totals[-1][1] - start[1]) / (count - start[0]))
                )
                if (count >= WINDOW and points[-1][2] >= MARK) or report.steps >= most_steps:
                    break
    return points


if __name__ == "__main__":
    seed, most_steps, options = json.loads(sys.argv[1])
    points = (
        tutorial(seed, most_steps) if options is None else with_vecpg(seed, most_steps, **options)
    )
    print(json.dumps({"points": points}))
