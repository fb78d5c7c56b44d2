"""The gradient estimate's mean and variance under each baseline, for one frozen policy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import vecpg
from benchmarks.harness import scratch_trainer
from vecpg import formulas

BASELINES = ("none", "constant", "V(s), the run's critic", "V(s), refitted", "optimal b*(s)")
EPISODES_AT_ONCE = 100


class Samples(NamedTuple):
    """Whole episodes as [T, N, ...], with zeros after each one's end."""

    returns: Tensor
    critic: Tensor
    features: Tensor  # what the refitted baselines are linear in
    valid: Tensor
    # The gradient of log pi for a layer's weights and bias is the outer product of these two.
    layers: list[tuple[Tensor, Tensor]]

    def score_norms(self) -> Tensor:
        return sum(grads.square().sum(2) * inputs.square().sum(2) for grads, inputs in self.layers)

    def episode_gradients(self, weights: Tensor) -> Tensor:
        parts = [torch.einsum("tno,tni->noi", weights[..., None] * s, i) for s, i in self.layers]
        return torch.cat([part.flatten(1) for part in parts], 1).double()


def play(policy: vecpg.Policy, env_id: str, seed: int) -> Iterator[Samples]:
    options = {"whole_episodes": True, "num_envs": EPISODES_AT_ONCE, "seed": seed, "cores": 1}
    with scratch_trainer(env_id, **options) as trainer:
        trainer.policy.load_state_dict(policy.state_dict())
        while True:
            buffer = trainer.collector.collect()
            steps = buffer.valid.any(1).sum()
            arrays = (
                *trainer.learner.estimate(buffer),
                buffer.valid,
                buffer.observations,
                buffer.actions,
            )
            yield samples_of(policy, *(torch.tensor(array[:steps]) for array in arrays))


def samples_of(
    policy: vecpg.Policy,
    advantages: Tensor,
    returns: Tensor,
    valid: Tensor,
    observations: Tensor,
    actions: Tensor,
) -> Samples:
    features = formulas.normalised(observations, *policy.observation_normaliser.mean_scale_limit)
    inputs, outputs, hidden = [], [], features
    for layer in policy.actor.layers:
        inputs.append(_with_ones(hidden.detach()))
        outputs.append(layer(hidden))
        hidden = policy.actor.activation(outputs[-1])
    log_probs = outputs[-1].log_softmax(2).gather(2, actions.long())[..., 0]
    grads = torch.autograd.grad((log_probs * valid).sum(), outputs)
    with torch.no_grad():
        for layer in policy.critic.layers[:-1]:
            features = policy.critic.activation(layer(features))
    basis = torch.cat([features, inputs[-1]], 2)  # both networks' last hidden layers
    return Samples(
        returns * valid,
        (returns - advantages) * valid,
        basis,
        valid,
        list(zip(grads, inputs, strict=True)),
    )


def _with_ones(inputs: Tensor) -> Tensor:
    return torch.cat([inputs, torch.ones_like(inputs[..., :1])], -1)


def fit(batches: Iterator[Samples], rounds: int) -> tuple[float, Tensor]:
    """The mean return, and ridge regressions of what is left of the return.

    The plain one estimates V(s). Weighted by the score's squared norm, it estimates b*(s).
    """
    halves = torch.zeros(())
    for index, samples in zip(range(rounds), batches, strict=False):
        data = torch.cat([samples.features, samples.returns[..., None]], 2)[samples.valid].double()
        norms = samples.score_norms()[samples.valid].double()
        products = torch.stack([data, data * norms[:, None]]).mT @ data
        halves = halves + torch.eye(2)[index % 2, :, None, None, None] * products

    # The last feature is a constant 1, so its products hold the sums that centre the return.
    ones = halves.sum(0)[0, -2]
    mean, centring = (ones[-1] / ones[-2]).item(), torch.eye(len(ones)).double()
    centring[-1, -2] = -mean
    halves = centring @ halves @ centring.T
    return mean, torch.stack([_cross_validated(*halves[:, kind]) for kind in range(2)])


def _cross_validated(first: Tensor, second: Tensor) -> Tensor:
    """The fit to two halves' products, with the ridge under which each best predicts the other."""

    def solve(products: Tensor, ridge: float) -> Tensor:
        gram = products[:-1, :-1]
        return torch.linalg.solve(
            gram + ridge * gram[-1, -1] * torch.eye(len(gram)), products[:-1, -1]
        )

    def error(fitted_on: Tensor, tried_on: Tensor, ridge: float) -> Tensor:
        residual = torch.cat([-solve(fitted_on, ridge), torch.ones(1)])
        return residual @ tried_on @ residual

    ridges = [10.0**power for power in range(-9, 2)]
    best = min(ridges, key=lambda ridge: error(first, second, ridge) + error(second, first, ridge))
    return solve(first + second, best)


def measure(policy: vecpg.Policy, env_id: str, seed: int, rounds: int) -> dict[str, Any]:
    """Baselines are fitted on `rounds` batches of episodes, and measured on as many others."""
    batches = play(policy, env_id, seed)
    constant, fits = fit(batches, rounds)
    gradients, squares, steps = [], 0, 0
    for _, samples in zip(range(rounds), batches, strict=False):
        fitted = (constant + samples.features.double() @ fits.T).float().unbind(2)
        weights = [
            (samples.returns - b) * samples.valid for b in (0, constant, samples.critic, *fitted)
        ]
        gradients.append(torch.stack([samples.episode_gradients(own) for own in weights]))
        squares = squares + (torch.stack(weights).square() * samples.score_norms()).sum(
            (1, 2), dtype=torch.float64
        )
        steps += samples.valid.sum().item()

    gradients = torch.cat(gradients, 1)  # [baseline, episode, parameter]
    episodes, differences = gradients.shape[1], gradients - gradients[0]
    # Near 1 if the means differ by no more than chance would have them.
    gaps = (differences.mean(1).square().sum(1) / (differences.var(1).sum(1) / episodes)).sqrt()
    return {
        "length": steps / episodes,
        "step_variance": (squares / steps - (gradients.sum(1) / steps).square().sum(1)).tolist(),
        "episode_variance": gradients.var(1).sum(1).tolist(),
        "mean_gap": gaps.nan_to_num().tolist(),
    }


def through_training(seed: int, stages: list[int], rounds: int) -> list[dict[str, Any]]:
    """Measure a default REINFORCE run on CartPole after each of `stages` steps."""
    env_id, results = "CartPole-v1", []
    with scratch_trainer(env_id, seed=seed, cores=1, report_steps=1, eval_episodes=0) as trainer:
        reports = iter(trainer)
        for rollout in stages:
            next(report for report in reports if report.steps >= rollout)
            results.append(measure(trainer.policy, env_id, 10_000 + seed, rounds))
    return results
