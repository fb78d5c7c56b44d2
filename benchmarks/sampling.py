"""Sampling alone, actor included, on each path, against one bare env's rate."""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import gymnasium as gym

import vecpg
from benchmarks.harness import print_header, print_machine, print_row, scratch_trainer
from vecpg.system.machine import usable_cores

ENVS = ["CartPole-v1", "Pendulum-v1", "LunarLander-v3", "HalfCheetah-v5", "Hopper-v5"]
PATHS = ["sync", "async", "native", "compiled", "workers"]
SECONDS = 0.4


def bare_stepper(env_id: str) -> Callable[[], int]:
    """`gymnasium.make`'s env on this core, with random actions that are drawn beforehand."""
    env = gym.make(env_id)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(2000)]

    def play() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(actions)

    return play


def collect(trainer: vecpg.Trainer) -> int:
    trainer.collector.collect()
    return trainer.collector.episodes.take().steps


def rate(play: Callable[[], int]) -> float:
    steps, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < SECONDS:
        steps += play()
    return steps / seconds


def measure(env_id: str, num_envs: int, repeats: int) -> dict[str, float]:
    with ExitStack() as stack:
        players = {}
        for path in PATHS:
            options = {"vectorization": path, "num_envs": num_envs, "num_steps": 128}
            try:
                trainer = stack.enter_context(scratch_trainer(env_id, **options))
            except vecpg.InputError:  # the env has no native or compiled form
                continue
            players[path] = partial(collect, trainer)
        players["bare"] = bare_stepper(env_id)
        rounds = [{name: rate(play) for name, play in players.items()} for _ in range(repeats)]
    return {name: statistics.median(own[name] for own in rounds) for name in players}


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
            share = rates["workers"] / (usable_cores() * rates["bare"])
            print_row(env_id, num_envs, *cells, f"{share:.0%}")


if __name__ == "__main__":
    main()
