"""What each part of the default method is worth. Each row changes one thing in the defaults."""

import argparse
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import vecpg
from benchmarks.harness import (
    in_parallel,
    print_header,
    print_machine,
    print_row,
    scratch_trainer,
    select_rows,
)
from benchmarks.learning.tasks import Task

TASKS = [
    Task("Pendulum-v1", 100_000),
    Task("LunarLander-v3", 500_000),
    Task("InvertedDoublePendulum-v4", 300_000),
    Task("HalfCheetah-v4", 300_000),
    Task("Hopper-v4", 200_000),
]


class Variant(NamedTuple):
    name: str
    options: Mapping[str, Any] = {}
    constants: Mapping[str, float] = {}  # by their names in `vecpg.algorithms`


VARIANTS = [
    Variant("the defaults"),
    Variant("Adam's step for the actor", {"optimizer": "adam"}),
    Variant("no momentum", constants={"natural_step.MOMENTUM": 0.0}),
    Variant(
        "a tenth of the damping",
        constants={
            "kronecker.INPUT_DAMPING": 0.01,
            "kronecker.GRAD_DAMPING": 0.2,
        },
    ),
    Variant("full steps on quiet rollouts", constants={"natural_step.QUIET_VARIANCE": 1e-12}),
    Variant("no fading of observations", constants={"fading_statistics.DISPLACED": 0.0}),
    Variant("no annealing", {"anneal_lr": False}),
    Variant("one epoch for the critic", {"critic_epochs": 1}),
    Variant("no value-target scaling", {"norm_reward": False}),
    Variant("a gamma of 0.99", {"gamma": 0.99}),
    Variant("a lambda of 1", {"gae_lambda": 1.0}),
    Variant("no floor on the std, and no entropy bonus", {"min_std": 0.0, "ent_coef": 0.0}),
    Variant("ReLU", {"activation": "relu"}),
]


@contextmanager
def trainer_for(variant: Variant, task: Task, seed: int) -> Iterator[vecpg.Trainer]:
    options = {"total_timesteps": task.steps, "seed": seed, "cores": 1, **variant.options}
    with ExitStack() as stack:
        for name, value in variant.constants.items():
            stack.enter_context(patch(f"vecpg.algorithms.{name}", value))
        yield stack.enter_context(scratch_trainer(task.env_id, preset=False, **options))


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
    print_header("with", *titles, "CPU s")
    for variant in select_rows(VARIANTS, options.rows):
        results = in_parallel(trial, list(product([variant], tasks, seeds)))
        returns, seconds = np.transpose(results).reshape(2, len(tasks), len(seeds))
        cells = map(mean_and_standard_error, returns.tolist())
        print_row(variant.name, *cells, f"{seconds.mean(1).sum():.0f}")


if __name__ == "__main__":
    main()
