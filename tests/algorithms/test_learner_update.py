"""The learner against a textbook implementation, and its stored state."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ENGINES, weights
from torch.distributions import Categorical

import vecpg
from vecpg.rollout.device_buffer import DeviceBuffer

STEPS, ENVS = 32, 8  # few enough for the KL to be measured on all rows


def cartpole_parts(**options):
    """A learner and a collector whose rollouts have terminations, timeouts and filler rows."""
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.make("CartPole-v1", max_episode_steps=18)] * ENVS, autoreset_mode="NextStep"
    )
    policy = vecpg.Policy(envs.single_observation_space, envs.single_action_space, hidden_sizes=[8])
    learner = vecpg.Learner(policy, **options)
    buffer = vecpg.RolloutBuffer.for_policy(policy, STEPS, ENVS)
    return learner, vecpg.Collector(envs, learner.actor, buffer, seed=0)


class Textbook:
    """The method in plain loops and autograd, for minibatches that are the whole rollout."""

    def __init__(self, policy, config):
        policy = copy.deepcopy(policy)
        self.actor, self.critic, self.config = policy.actor, policy.critic, config
        self.adams = [
            torch.optim.Adam(network.parameters(), eps=1e-5)
            for network in (self.actor, self.critic)
        ]
        self.past_observations, self.past_targets = [], []
        self.target_mean, self.target_std = 0.0, 1.0

    def inputs(self, observations):
        past = np.concatenate(self.past_observations)
        return torch.tensor((observations - past.mean(0)) / past.std(0)).clamp(-10, 10)

    def value(self, observation):
        return self.critic(self.inputs(observation)).item() * self.target_std + self.target_mean

    def estimate(self, buffer):
        gamma, gae_lambda = self.config.gamma, self.config.gae_lambda
        finals = dict(zip(*buffer.finals, strict=True))
        advantages, targets = np.zeros((2, STEPS + 1, ENVS))
        for step, env in np.argwhere(buffer.valid)[::-1]:
            if buffer.terminated[step, env]:
                future = 0
            elif buffer.truncated[step, env]:
                future = self.value(finals[step * ENVS + env])
            else:
                future = self.value(buffer.observations[step + 1, env])
                future += gae_lambda * advantages[step + 1, env]
            targets[step, env] = buffer.rewards[step, env] + gamma * future
            advantages[step, env] = targets[step, env] - self.value(buffer.observations[step, env])
        return advantages[:-1][buffer.valid], targets[:-1][buffer.valid]

    @torch.no_grad()
    def change_value_units(self, targets):
        self.past_targets.append(targets)
        past, head = np.concatenate(self.past_targets), self.critic.head
        if len(self.past_targets) > 1:
            head.weight *= self.target_std / past.std()
            bias_in_reward_units = head.bias * self.target_std + self.target_mean
            head.bias[:] = (bias_in_reward_units - past.mean()) / past.std()
        self.target_mean, self.target_std = past.mean(), past.std()

    def update(self, buffer, progress):
        config, observations = self.config, buffer.observations[:-1][buffer.valid]
        is_first = not self.past_observations
        if is_first:
            self.past_observations.append(observations)
        advantages, targets = self.estimate(buffer)
        if config.baseline == "none":
            advantages = targets
        explained_variance = 1 - advantages.var() / targets.var()
        if config.baseline == "none":
            advantages = advantages / np.sqrt(np.mean(advantages**2))
        else:
            advantages = (advantages - advantages.mean()) / advantages.std()
        self.change_value_units(targets)
        targets = (targets - self.target_mean) / self.target_std

        inputs = self.inputs(observations)
        advantages, targets = torch.tensor(advantages), torch.tensor(targets)
        actions = torch.tensor(buffer.actions[buffer.valid][:, 0])
        old_log_probs, losses = torch.tensor(buffer.log_probs[buffer.valid]), []
        for _ in range(config.update_epochs):
            distribution = Categorical(logits=self.actor(inputs))
            log_probs, entropy = distribution.log_prob(actions), distribution.entropy().mean()
            ratio = (log_probs - old_log_probs).exp()
            gains = advantages * log_probs
            if config.algo == "ppo":
                clipped = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
                gains = torch.min(advantages * ratio, advantages * clipped)
            value_loss = 0.5 * (self.critic(inputs)[:, 0] - targets).square().mean()
            self.step(-gains.mean() - config.ent_coef * entropy + value_loss, 1 - progress)
            clipfrac = ((ratio - 1).abs() > config.clip_coef).float().mean()
            terms = -gains.mean(), clipfrac, entropy, value_loss
            losses.append([term.item() for term in terms])
        if not is_first:
            self.past_observations.append(observations)
        names = "policy_loss", "clipfrac", "entropy", "value_loss"
        means = dict(zip(names, np.mean(losses, 0), strict=True))
        log_ratio = Categorical(logits=self.actor(inputs)).log_prob(actions) - old_log_probs
        means["approx_kl"] = (log_ratio.exp() - 1 - log_ratio).mean().item()
        return means | {"explained_variance": explained_variance}

    def step(self, loss, lr_fraction):
        loss.backward()
        rates = self.config.learning_rate, self.config.critic_learning_rate
        for adam, rate in zip(self.adams, rates, strict=True):
            (group,) = adam.param_groups
            torch.nn.utils.clip_grad_norm_(group["params"], self.config.max_grad_norm)
            group["lr"] = lr_fraction * rate
            adam.step()
            adam.zero_grad()


METHODS = {
    "reinforce": {"algo": "reinforce", "critic_minibatches": 1},
    "no baseline": {"algo": "reinforce", "critic_minibatches": 1, "baseline": "none"},
    "a2c": {"algo": "a2c", "critic_minibatches": 1, "gae_lambda": 0.7},
    "ppo": {"algo": "ppo", "num_minibatches": 1, "update_epochs": 4, "clip_coef": 0.05},
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("path", ["compiled", "torch", "tensors"])
def test_three_updates_equal_the_textbooks(method, path):
    learner, collector = cartpole_parts(
        engine="compiled" if path == "compiled" else "torch",
        gamma=0.9,
        ent_coef=0.3,
        max_grad_norm=0.3,
        learning_rate=0.03,
        critic_learning_rate=0.02,
        anneal_lr=True,
        **METHODS[method],
    )
    policy = learner.policy
    textbook = Textbook(policy, learner.config)
    for progress in (0, 0.25, 0.5):
        buffer = collector.collect()
        assert buffer.terminated.any() and len(buffer.finals.rows) and not buffer.valid.all()
        expected = textbook.update(buffer, progress)
        if path == "tensors":
            buffer = DeviceBuffer(policy, STEPS, ENVS, torch.device("cpu")).copied_from(buffer)
        losses = learner.update(buffer, progress)
        actual = {name: getattr(losses, name) for name in expected}
        # The critic's first gradient on its bias is 0 but for rounding, which Adam amplifies.
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4)
        if method == "ppo" and progress == 0:
            assert losses.clipfrac > 0.1
    assert learner.gradient_steps == 3 * learner.config.update_epochs
    for network, reference in (policy.actor, textbook.actor), (policy.critic, textbook.critic):
        torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=5e-4, rtol=0)


def test_clipped_rewards_count_as_their_sign():
    learner, collector = cartpole_parts(clip_rewards=True)
    buffer = collector.collect()
    buffer.rewards[::2] *= -1
    expected = learner.estimate(buffer).targets
    buffer.rewards *= 7
    assert abs(expected).max() >= 1
    assert np.array_equal(learner.estimate(buffer).targets, expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_restored_learner_makes_the_same_update(engine):
    options = {"algo": "ppo", "engine": engine, "num_minibatches": 3}
    learner, collector = cartpole_parts(**options)
    learner.update(collector.collect())
    restored = vecpg.Learner(copy.deepcopy(learner.policy), **options)
    restored.restore(learner.state())
    buffer = collector.collect()
    assert restored.update(buffer) == learner.update(buffer)
    assert np.array_equal(weights(restored.policy), weights(learner.policy))
    assert restored.gradient_steps == learner.gradient_steps == 60
    assert restored.timeouts.overall() == learner.timeouts.overall()


def test_an_extra_loss_that_diverges_is_named():
    learner, collector = cartpole_parts(extra_loss=lambda _, batch: batch.log_probs * np.inf)
    with pytest.raises(vecpg.DivergenceError, match="the extra_loss became NaN"):
        learner.update(collector.collect())
