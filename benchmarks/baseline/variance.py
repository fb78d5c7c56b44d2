"""The gradient estimate's mean and variance under each baseline, for one frozen policy."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

import vecpg
from benchmarks.harness import scratch_trainer
from vecpg import formulas

BASELINES = ("none", "constant", "V(s), the run's critic", "V(s), refitted", "optimal b*(s)")
EPISODES_AT_ONCE = 100
# Training and measuring need the same gamma, or the run's critic would predict other returns.
_METHOD = {"algo": "reinforce", "optimizer": "adam", "gamma": 0.99}


class Samples(NamedTuple):
    """Whole episodes as [T, N, ...], with zeros after each one's end."""

    returns: Tensor
    values: Tensor  # by the run's critic
    features: Tensor  # what the refitted baselines are linear in
    valid: Tensor
    # The gradient of log pi for a layer's weights and bias is the outer product of these two.
    layers: list[tuple[Tensor, Tensor]]

    def score_norms(self) -> Tensor:
        """The squared norm of each step's gradient of log pi."""
        return sum(grads.square().sum(2) * inputs.square().sum(2) for grads, inputs in self.layers)

    def episode_gradients(self, weights: Tensor) -> Tensor:
        """Each episode's sum of the gradients of log pi, weighted by step: [N, parameters]."""
        parts = [
            torch.einsum("tno,tni->noi", weights[..., None] * grads, inputs)
            for grads, inputs in self.layers
        ]
        return torch.cat([part.flatten(1) for part in parts], 1).double()


def play(policy: vecpg.Policy, env_id: str, seed: int) -> Iterator[Samples]:
    """Yield batches of whole episodes under `policy`, for ever."""
    options = {"whole_episodes": True, "num_envs": EPISODES_AT_ONCE, "seed": seed, "cores": 1}
    with scratch_trainer(env_id, **_METHOD, **options) as trainer:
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
    """The mean return, and two ridge regressions of the return less that mean on the features.

    The plain one estimates V(s). The one weighted by the score's squared norm estimates b*(s).
    """
    # With rows of [features, return], these are sums of outer products: [half, plain or weighted].
    products_by_half: list[list[Tensor]] = [[], []]
    for index, samples in enumerate(islice(batches, rounds)):
        rows = torch.cat([samples.features, samples.returns[..., None]], 2)[samples.valid].double()
        norms = samples.score_norms()[samples.valid].double()
        products_by_half[index % 2].append(torch.stack([rows, rows * norms[:, None]]).mT @ rows)
    halves = torch.stack([torch.stack(products).sum(0) for products in products_by_half])

    # The last feature is a constant 1, so its products are the count and the sum of the returns.
    count, return_sum = halves.sum(0)[0, -2, -2:]
    mean = (return_sum / count).item()
    centring = torch.eye(halves.shape[-1]).double()
    centring[-1, -2] = -mean
    halves = centring @ halves @ centring.T
    return mean, torch.stack([_cross_validated(*halves[:, kind]) for kind in range(2)])


def _cross_validated(first: Tensor, second: Tensor) -> Tensor:
    """Fit both halves together, with the ridge under which each half best predicts the other."""

    def solve(products: Tensor, ridge: float) -> Tensor:
        gram = products[:-1, :-1]
        return torch.linalg.solve(
            gram + ridge * gram[-1, -1] * torch.eye(len(gram)), products[:-1, -1]
        )

    def error(fitted_on: Tensor, tested_on: Tensor, ridge: float) -> Tensor:
        residual = torch.cat([-solve(fitted_on, ridge), torch.ones(1)])
        return residual @ tested_on @ residual

    ridges = [10.0**power for power in range(-9, 2)]
    best = min(ridges, key=lambda ridge: error(first, second, ridge) + error(second, first, ridge))
    return solve(first + second, best)


def measure(policy: vecpg.Policy, env_id: str, seed: int, rounds: int) -> dict[str, Any]:
    """Fit the baselines on `rounds` batches of episodes, and measure them on as many others."""
    batches = play(policy, env_id, seed)
    constant, fits = fit(batches, rounds)
    batch_gradients, steps = [], 0
    square_sums = torch.zeros(len(BASELINES), dtype=torch.float64)  # of each step's gradient
    for samples in islice(batches, rounds):
        refitted, optimal = (constant + samples.features.double() @ fits.T).float().unbind(2)
        baselines = 0, constant, samples.values, refitted, optimal
        weights = torch.stack([(samples.returns - b) * samples.valid for b in baselines])
        batch_gradients.append(torch.stack(list(map(samples.episode_gradients, weights))))
        square_sums += (weights.square() * samples.score_norms()).sum((1, 2), dtype=torch.float64)
        steps += int(samples.valid.sum())

    gradients = torch.cat(batch_gradients, 1)  # [baseline, episode, parameter]
    episodes, differences = gradients.shape[1], gradients - gradients[0]
    # Near 1 if the means differ by no more than chance would have them.
    gaps = (differences.mean(1).square().sum(1) / (differences.var(1).sum(1) / episodes)).sqrt()
    step_variance = square_sums / steps - (gradients.sum(1) / steps).square().sum(1)
    return {
        "length": steps / episodes,
        "step_variance": step_variance.tolist(),
        "episode_variance": gradients.var(1).sum(1).tolist(),
        "mean_gap": gaps.nan_to_num().tolist(),
    }


def through_training(seed: int, stages: list[int], rounds: int) -> list[dict[str, Any]]:
    """Measure a run of REINFORCE with Adam on CartPole after each of `stages` steps."""
    env_id, results = "CartPole-v1", []
    options = {"seed": seed, "cores": 1, "report_steps": 1, "eval_episodes": 0}
    with scratch_trainer(env_id, **_METHOD, **options) as trainer:
        reports = iter(trainer)
        for steps in stages:
            next(report for report in reports if report.steps >= steps)
            results.append(measure(trainer.policy, env_id, 10_000 + seed, rounds))
    return results
