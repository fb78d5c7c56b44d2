"""PPO as it is usually written in torch: eager, with distributions, and reading each loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

GAMMA, GAE_LAMBDA, CLIP_COEF = 0.99, 0.95, 0.2


class Batch(NamedTuple):
    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    targets: Tensor


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def nature_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(4, 32, 8, stride=4),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(3136, 512),
        nn.ReLU(),
    )


class Agent(nn.Module):
    """Two separate MLPs, or for images two heads on one CNN."""

    def __init__(self, shape: tuple[int, ...], width: int, outputs: int, continuous: bool) -> None:
        super().__init__()
        is_image = len(shape) == 3
        self.body = nature_cnn() if is_image else nn.Identity()
        self.actor = nn.Linear(512, outputs) if is_image else mlp(shape[0], width, outputs)
        self.critic = nn.Linear(512, 1) if is_image else mlp(shape[0], width, 1)
        self.log_std = nn.Parameter(torch.zeros(outputs)) if continuous else None

    def forward(self, observations: Tensor) -> tuple[Distribution, Tensor]:
        if observations.dtype == torch.uint8:
            observations = observations / 255
        features = self.body(observations)
        outputs, values = self.actor(features), self.critic(features)[:, 0]
        if self.log_std is None:
            return Categorical(logits=outputs), values
        return Independent(Normal(outputs, self.log_std.exp()), 1), values


@torch.no_grad()
def collect(agent: Agent, envs: Any, observation: Tensor, steps: int) -> tuple[Tensor, Batch]:
    """Return the next observation and a flat batch. As is usual, timeouts count as terminations."""
    observations, actions, log_probs, values, rewards, not_dones = [], [], [], [], [], []
    for _ in range(steps):
        distribution, value = agent(observation)
        action = distribution.sample()
        observations.append(observation)
        actions.append(action)
        log_probs.append(distribution.log_prob(action))
        values.append(value)
        observation, reward, terminated, truncated, _ = envs.step(action)
        rewards.append(reward)
        not_dones.append(~(terminated | truncated))

    _, next_value = agent(observation)
    advantage, reversed_advantages = torch.zeros_like(next_value), []
    for step in reversed(range(steps)):
        future = not_dones[step] * (next_value + GAE_LAMBDA * advantage)
        advantage = rewards[step] + GAMMA * future - values[step]
        reversed_advantages.append(advantage)
        next_value = values[step]
    advantages = torch.cat(reversed_advantages[::-1])
    targets = advantages + torch.cat(values)
    return observation, Batch(
        torch.cat(observations), torch.cat(actions), torch.cat(log_probs), advantages, targets
    )


def update(
    agent: Agent, optimiser: torch.optim.Optimizer, batch: Batch, epochs: int, minibatches: int
) -> None:
    for _ in range(epochs):
        order = torch.randperm(len(batch.targets), device=batch.targets.device)
        for rows in order.chunk(minibatches):
            observations, actions, log_probs, advantages, targets = (part[rows] for part in batch)
            distribution, values = agent(observations)
            ratio = (distribution.log_prob(actions) - log_probs).exp()
            clipped_ratio = ratio.clamp(1 - CLIP_COEF, 1 + CLIP_COEF)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            surrogate = torch.min(advantages * ratio, advantages * clipped_ratio).mean()
            loss = 0.5 * (values - targets).square().mean() - surrogate
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimiser.step()
            loss.item()  # as for a log
