"""Sampling alone, actor included, on each path, against one bare env's rate."""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import gymnasium as gym

import vecpg
from benchmarks.harness import print_header, print_machine, print_row, scratch_trainer
from vecpg.system.machine import usable_cores

ENVS = ["CartPole-v1", "Pendulum-v1", "LunarLander-v3", "HalfCheetah-v5", "Hopper-v5"]
PATHS = ["sync", "async", "native", "compiled", "workers"]
SECONDS = 0.4  # of each measurement

Sampler = Callable[[], int]  # takes some env steps, and returns their number


def bare_sampler(env_id: str) -> Sampler:
    """One env on this core, with random actions that are drawn beforehand.

    It has none of gymnasium's checking wrappers, since vecpg's envs have none either.
    """
    env = gym.make(replace(gym.spec(env_id), order_enforce=False, disable_env_checker=True))
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(2000)]

    def sample() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(actions)

    return sample


def collect(trainer: vecpg.Trainer) -> int:
    trainer.collector.collect()
    return trainer.collector.episodes.take().steps


def steps_per_second(sample: Sampler) -> float:
    steps, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < SECONDS:
        steps += sample()
    return steps / seconds


def measure(env_id: str, num_envs: int, repeats: int) -> dict[str, float]:
    """The median rate of the bare env and of each path that this env has. They take turns."""
    with ExitStack() as stack:
        samplers: dict[str, Sampler] = {}
        for path in PATHS:
            options = {"vectorization": path, "num_envs": num_envs, "num_steps": 128}
            try:
                trainer = stack.enter_context(scratch_trainer(env_id, **options))
            except vecpg.InputError:
                if path in ("native", "compiled"):  # the env has no such form
                    continue
                raise
            samplers[path] = partial(collect, trainer)
        samplers["bare"] = bare_sampler(env_id)
        rates: dict[str, list[float]] = {name: [] for name in samplers}
        for _ in range(repeats):
            for name, sample in samplers.items():
                rates[name].append(steps_per_second(sample))
    return {name: statistics.median(rates[name]) for name in rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env-ids", nargs="+", default=ENVS)
    parser.add_argument("--num-envs", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print_machine()
    print_header("env", "envs", "bare env", *PATHS, "workers / (cores x bare)")
    for env_id in options.env_ids:
        for num_envs in options.num_envs:
            rates = measure(env_id, num_envs, options.repeats)
            cells = [f"{rates[name]:,.0f}" if name in rates else "-" for name in ["bare", *PATHS]]
            efficiency = rates["workers"] / (usable_cores() * rates["bare"])
            print_row(env_id, num_envs, *cells, f"{efficiency:.0%}")


if __name__ == "__main__":
    main()
