"""What each idea for a better PPO is worth. Each row differs from one other row in one thing."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import vecpg
from benchmarks.harness import (
    in_parallel,
    print_header,
    print_machine,
    print_row,
    scratch_trainer,
    select_rows,
)


class Task(NamedTuple):
    env_id: str
    steps: int
    actor_outputs: int


TASKS = [
    Task("Pendulum-v1", 60_000, 1),
    Task("LunarLander-v3", 200_000, 4),
    Task("HalfCheetah-v5", 300_000, 6),
    Task("Hopper-v5", 200_000, 3),
]
PPO_EPOCHS = 10  # the default


def recompute_advantages(trainer: vecpg.Trainer) -> AbstractContextManager[object]:
    """Replace each update by `PPO_EPOCHS` updates of one epoch.

    Every update also feeds the rollout to the running statistics. That is undone, so that they
    count each rollout once, as under the defaults.
    """
    update, policy = trainer.learner.update, trainer.policy
    normaliser = policy.observation_normaliser

    def update_by_epochs(buffer: vecpg.RolloutBuffer, progress: float) -> Any:
        is_first_rollout = normaliser.is_empty
        before = deepcopy(normaliser.state_dict())
        losses = update(buffer, progress)
        after = deepcopy(normaliser.state_dict())
        value_statistics = deepcopy(policy.value_normaliser.state_dict())
        for _ in range(PPO_EPOCHS - 1):
            # The first rollout is learned under its own statistics, and later ones under the old.
            normaliser.load_state_dict(after if is_first_rollout else before)
            losses = update(buffer, progress)
            restore_value_statistics(policy, value_statistics)
        normaliser.load_state_dict(after)
        return losses

    return patch.object(trainer.learner, "update", update_by_epochs)


def restore_value_statistics(policy: vecpg.Policy, state: dict[str, Tensor]) -> None:
    """Load the value normaliser's state, and rescale the critic so that no value changes."""
    old_mean, old_scale, _ = policy.value_normaliser.mean_scale_limit[:, 0].tolist()
    policy.value_normaliser.load_state_dict(state)
    mean, scale, _ = policy.value_normaliser.mean_scale_limit[:, 0].tolist()
    policy.critic.rescale(scale / old_scale, (old_mean - mean) * scale)


def follow_kl(trainer: vecpg.Trainer, target: float = 0.01) -> AbstractContextManager[object]:
    """Lower both learning rates after an update whose KL was high, and raise them if it was low."""
    update, lr_fraction = trainer.learner.update, 1.0

    def update_and_adapt(buffer: vecpg.RolloutBuffer, progress: float) -> Any:
        nonlocal lr_fraction
        losses = update(buffer, progress)
        if losses.approx_kl > 2 * target:
            lr_fraction = max(lr_fraction * (1 / 1.5), 0.01)
        elif losses.approx_kl < target / 2:
            lr_fraction = min(lr_fraction * 1.5, 10)
        return losses

    return patch.multiple(
        trainer.learner, update=update_and_adapt, lr_fraction=lambda progress: lr_fraction
    )


class CorrelatedGenerator(np.random.Generator):
    """Its normal draws are correlated along the first axis, which is time in a rollout."""

    CORRELATION = 0.5

    def standard_normal(self, *args: Any, **kwargs: Any) -> Any:
        noise = super().standard_normal(*args, **kwargs)
        fresh_weight = math.sqrt(1 - self.CORRELATION**2)
        for step in range(1, len(noise)):
            noise[step] = self.CORRELATION * noise[step - 1] + fresh_weight * noise[step]
        return noise


def correlate_noise(trainer: vecpg.Trainer) -> AbstractContextManager[object]:
    """Correlate the noise of continuous actions from step to step."""
    generator = CorrelatedGenerator(trainer.collector.rng.bit_generator)
    return patch.object(trainer.collector, "rng", generator)


@contextmanager
def use_muon(trainer: vecpg.Trainer) -> Iterator[None]:
    """Train each network's one square layer with Muon, at Adam's rate. Adam keeps the others."""
    networks = trainer.policy.actor, trainer.policy.critic
    square_weights = {network.layers[1].weight for network in networks}
    muons: dict[torch.optim.Optimizer, torch.optim.Optimizer] = {}  # by each network's Adam

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not isinstance(optimizer, torch.optim.Adam):
            return
        (group,) = optimizer.param_groups
        if optimizer not in muons:
            (square,) = square_weights.intersection(group["params"])
            group["params"] = [weight for weight in group["params"] if weight is not square]
            muons[optimizer] = torch.optim.Muon(
                [square], weight_decay=0, adjust_lr_fn="match_rms_adamw"
            )
        muons[optimizer].param_groups[0]["lr"] = group["lr"]
        muons[optimizer].step()

    with register_optimizer_step_pre_hook(before_step):
        yield


def plain_mlp(outputs: int, layer_norm: bool) -> nn.Module:
    """A 64x64 tanh network with torch's default initialisation, under a head of zeros."""
    layers: list[nn.Module] = []
    for _ in range(2):
        layers += [nn.LazyLinear(64), nn.LayerNorm(64) if layer_norm else nn.Identity(), nn.Tanh()]
    head = nn.Linear(64, outputs)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*layers, head)


class Variant(NamedTuple):
    name: str
    control: str  # the row from which it differs in one thing
    options: dict[str, Any]
    change: Callable[[vecpg.Trainer], AbstractContextManager[object]] = nullcontext
    network: Callable[[int], nn.Module] | None = None  # makes an actor or a critic, by its outputs


DEFAULTS = "the defaults"
CONSTANT_RATES = "constant learning rates"
TORCH_ENGINE = "the torch engine"
PLAIN_MODULES = "plain torch modules"
VARIANTS = [
    Variant(DEFAULTS, "", {}),
    Variant("no value-target scaling", DEFAULTS, {"norm_reward": False}),
    Variant("an initial std of 1, not 0.5", DEFAULTS, {"initial_std": 1.0}),
    Variant("a 256x256 critic", DEFAULTS, {"critic_hidden_sizes": [256, 256]}),
    Variant("noise correlated by 0.5 from step to step", DEFAULTS, {}, correlate_noise),
    Variant(
        "advantages recomputed every epoch", DEFAULTS, {"update_epochs": 1}, recompute_advantages
    ),
    Variant(CONSTANT_RATES, DEFAULTS, {"anneal_lr": False}),
    Variant("KL-driven learning rates", CONSTANT_RATES, {"anneal_lr": False}, follow_kl),
    Variant(TORCH_ENGINE, DEFAULTS, {"engine": "torch"}),
    Variant("Muon", TORCH_ENGINE, {"engine": "torch"}, use_muon),
    Variant(PLAIN_MODULES, TORCH_ENGINE, {}, network=partial(plain_mlp, layer_norm=False)),
    Variant("layer normalisation", PLAIN_MODULES, {}, network=partial(plain_mlp, layer_norm=True)),
]


@contextmanager
def trainer_for(variant: Variant, task: Task, seed: int) -> Iterator[vecpg.Trainer]:
    options = {"total_timesteps": task.steps, "seed": seed, "cores": 1, **variant.options}
    if variant.network:
        options["actor"] = partial(variant.network, task.actor_outputs)
        options["critic"] = partial(variant.network, 1)
    with (
        scratch_trainer(task.env_id, algo="ppo", preset=False, **options) as trainer,
        variant.change(trainer),
    ):
        yield trainer


def trial(variant: Variant, task: Task, seed: int) -> tuple[float, float]:
    """The final return, and the CPU seconds taken."""
    with trainer_for(variant, task, seed) as trainer:
        started = time.process_time()
        list(trainer)
    return float(trainer.evaluation), time.process_time() - started


def mean_and_standard_error(returns: list[float]) -> str:
    standard_error = statistics.stdev(returns) / math.sqrt(len(returns))
    return f"{statistics.mean(returns):,.0f} ± {standard_error:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, nargs="+", help="only these variants, from 1")
    parser.add_argument("--envs", nargs="+", choices=[task.env_id for task in TASKS])
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    tasks = [task for task in TASKS if not options.envs or task.env_id in options.envs]
    print_machine()
    titles = (f"{task.env_id.partition('-')[0]}, {task.steps // 1000}k" for task in tasks)
    print_header("PPO with", "compare with", *titles, "CPU s")
    for variant in select_rows(VARIANTS, options.rows):
        results = in_parallel(trial, list(product([variant], tasks, seeds)))
        returns, seconds = np.transpose(results).reshape(2, len(tasks), len(seeds))
        cells = map(mean_and_standard_error, returns.tolist())
        print_row(variant.name, variant.control, *cells, f"{seconds.mean(1).sum():.0f}")


if __name__ == "__main__":
    main()
