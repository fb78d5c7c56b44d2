"""What each idea for a better PPO is worth: one change at a time from the defaults."""

import argparse
import math
import statistics
import time
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

import vecpg
from benchmarks.harness import in_parallel, print_header, print_machine, print_row, scratch_trainer

# By env: the steps, and the number of the actor's outputs.
TASKS = {
    "Pendulum-v1": (60_000, 1),
    "LunarLander-v3": (200_000, 4),
    "HalfCheetah-v5": (300_000, 6),
    "Hopper-v5": (200_000, 3),
}


def recompute_advantages(trainer: vecpg.Trainer) -> None:
    """Ten updates of one epoch each, through which the observations' statistics stay frozen."""
    update, normaliser = trainer.learner.update, trainer.policy.observation_normaliser

    def update_by_epochs(buffer: Any, progress: float) -> Any:
        for _ in range(9):
            before = (
                None
                if normaliser.is_empty
                else {k: v * 1 for k, v in normaliser.state_dict().items()}
            )
            update(buffer, progress)
            if before:
                normaliser.load_state_dict(before)
        return update(buffer, progress)

    trainer.learner.update = update_by_epochs


def follow_kl(trainer: vecpg.Trainer, target: float = 0.01) -> None:
    update, share = trainer.learner.update, [1.0]

    def update_and_adapt(buffer: Any, progress: float) -> Any:
        losses = update(buffer, progress)
        factor = (
            1 / 1.5
            if losses.approx_kl > 2 * target
            else 1.5
            if losses.approx_kl < target / 2
            else 1
        )
        share[0] = min(max(share[0] * factor, 0.01), 10)
        return losses

    trainer.learner.update, trainer.learner.lr_fraction = update_and_adapt, lambda _: share[0]


def correlate_noise(trainer: vecpg.Trainer, correlation: float = 0.5) -> None:
    draw, noise = trainer.collector._draw_noise, trainer.buffer.actions

    def draw_correlated(rng: np.random.Generator) -> None:
        draw(rng)
        for step in range(1, len(noise) if trainer.policy.actor.log_std is not None else 0):
            noise[step] = (
                correlation * noise[step - 1] + math.sqrt(1 - correlation**2) * noise[step]
            )

    trainer.collector._draw_noise = draw_correlated


def use_muon(trainer: vecpg.Trainer) -> None:
    """For each network's one square layer. Adam keeps the others."""
    adams = trainer.learner._engine._optimiser._adams
    for adam, network in zip(
        adams.values(), (trainer.policy.actor, trainer.policy.critic), strict=True
    ):
        square, (group,) = network.layers[1].weight, adam.param_groups
        group["params"] = [own for own in group["params"] if own is not square]
        muon = torch.optim.Muon([square], weight_decay=0, adjust_lr_fn="match_rms_adamw")

        def step(adam: Any, *_: Any, muon: Any = muon) -> None:
            muon.param_groups[0]["lr"] = adam.param_groups[0]["lr"]
            muon.step()

        adam.register_step_post_hook(step)


def with_layer_norm(outputs: int) -> nn.Module:
    hidden = [own for _ in range(2) for own in (nn.LazyLinear(64), nn.LayerNorm(64), nn.Tanh())]
    head = nn.Linear(64, outputs)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*hidden, head)


VARIANTS: dict[str, tuple[dict[str, Any], Any]] = {
    "defaults": ({}, None),
    "no value-target scaling": ({"norm_reward": False}, None),
    "initial std 1": ({"initial_std": 1.0}, None),
    "256x256 critic": ({"critic_hidden_sizes": [256, 256]}, None),
    "advantages every epoch": ({"update_epochs": 1}, recompute_advantages),
    "KL-driven rates": ({}, follow_kl),
    "correlated noise": ({}, correlate_noise),
    "layer norm (torch engine)": ({}, None),
    "Muon (torch engine)": ({"engine": "torch"}, use_muon),
}


def trial(variant: str, env_id: str, seed: int) -> tuple[float, float]:
    (options, change), (steps, outputs) = VARIANTS[variant], TASKS[env_id]
    if variant.startswith("layer norm"):
        options = {
            "actor": partial(with_layer_norm, outputs),
            "critic": partial(with_layer_norm, 1),
        }
    options = options | {"total_timesteps": steps, "seed": seed, "cores": 1, "preset": False}
    with scratch_trainer(env_id, algo="ppo", **options) as trainer:
        if change:
            change(trainer)
        started = time.process_time()
        list(trainer)
    return float(trainer.evaluation), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, nargs="+", help="only these variants, from 1")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print_machine()
    print_header(
        "PPO with", *(f"{env}, {steps // 1000}k" for env, (steps, _) in TASKS.items()), "CPU s"
    )
    for variant in (own for row, own in enumerate(VARIANTS, 1) if row in (options.rows or [row])):
        results = in_parallel(trial, list(product([variant], TASKS, seeds)))
        returns, seconds = np.reshape(results, (len(TASKS), len(seeds), 2)).transpose(2, 0, 1)
        cells = (
            f"{own.mean():,.0f} ± {statistics.stdev(own) / len(own) ** 0.5:,.0f}" for own in returns
        )
        print_row(variant, *cells, f"{seconds.mean(1).sum():.0f}")


if __name__ == "__main__":
    main()
