"""The time to reach the scores that SAC has after a million steps."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import (
    print_header,
    print_machine,
    print_row,
    run_python,
    run_side,
    thread_counts,
)
from benchmarks.learning.tasks import FIRST_SEED
from vecpg.runs.folder import read_summary

SAC_STEPS = 1_000_000


class Race(NamedTuple):
    env_id: str
    sac_return: float  # the mean of 10 seeds, from the results in SimbaV2's repository
    steps: int  # vecpg's


RACES = [
    Race("HalfCheetah-v4", 11_321, 8_000_000),
    Race("Hopper-v4", 2_787, 1_000_000),
    Race("Walker2d-v4", 4_536, 2_000_000),
    Race("Ant-v4", 5_734, 2_500_000),
    Race("Humanoid-v4", 4_826, 1_500_000),
]


class Finish(NamedTuple):
    eval_return: float
    seconds: float  # of the whole process, with its imports and its evaluation


def train(race: Race, seed: int, episodes: int = 100) -> Finish:
    with tempfile.TemporaryDirectory() as run_dir:
        flags = (
            f"--env-id {race.env_id} --total-timesteps {race.steps} --seed {seed} "
            f"--eval-episodes {episodes}"
        )
        process = run_python(["-m", "vecpg", "train", *flags.split(), "--run-dir", run_dir])
        return Finish(read_summary(Path(run_dir))["eval_return"], process.seconds)


def sac_rate(env_id: str) -> float:
    """Steps per second, at its fastest thread count."""
    results = (run_side("with_sac", env_id, threads) for threads in thread_counts())
    return max(result["steps_per_second"] for result in results)


def print_race(race: Race, finishes: list[Finish], sac_steps_per_second: float) -> None:
    returns = [finish.eval_return for finish in finishes]
    seconds = statistics.mean(finish.seconds for finish in finishes)
    sac_seconds = SAC_STEPS / sac_steps_per_second
    print_row(
        race.env_id,
        f"{race.sac_return:,}",
        f"{sac_seconds:,.0f}",
        f"{race.steps / 1e6:g}M",
        f"{statistics.mean(returns):,.0f}",
        f"{min(returns):,.0f}",
        f"{seconds:,.0f}",
        f"**{sac_seconds / seconds:.0f}**",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=[race.env_id for race in RACES])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    vecpg_titles = "vecpg's steps", "return", "worst seed", "seconds"
    print_header("env", "SAC's return", "SAC's seconds", *vecpg_titles, "times as fast")
    for race in RACES:
        if race.env_id in (options.envs or [race.env_id]):
            seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
            print_race(race, [train(race, seed) for seed in seeds], sac_rate(race.env_id))


if __name__ == "__main__":
    main()
