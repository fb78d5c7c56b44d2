"""What the default options reach, over seeds and numbers of envs, and how long a user waits."""

import argparse
import statistics
from typing import Any

from benchmarks.harness import (
    ROOT,
    print_header,
    print_machine,
    print_row,
    run_python,
    scratch_trainer,
)

ALGOS = ["reinforce", "a2c", "ppo"]
# The env, the algorithm, the number of envs and the number of seeds.
CASES = [
    *(("CartPole-v1", algo, 64, 10) for algo in ALGOS),
    *(("CartPole-v1", algo, count, 3) for algo in ALGOS for count in (1, 4096)),
    *(("Acrobot-v1", algo, 16, 3) for algo in ALGOS),
    *(("Pendulum-v1", algo, 16, 3) for algo in ALGOS),
    *(("Pendulum-v1", "ppo", count, 3) for count in (1, 4096)),
    ("LunarLander-v3", "ppo", 16, 3),
]


def summary_of(env_id: str, **options: object) -> dict[str, Any]:
    with scratch_trainer(env_id, eval_episodes=100, **options) as trainer:
        list(trainer)
    return trainer.summary


def print_process_times() -> None:
    command = [str(ROOT / "scripts" / "train_vec.py"), "--num-envs", "64"]

    def median_seconds(*flags: str, repeats: int = 3) -> float:
        return statistics.median(run_python([*command, *flags]).seconds for _ in range(repeats))

    cold = run_python(command, cold=True).seconds
    warm = median_seconds(repeats=5)
    print(f"train_vec.py --num-envs 64, whole process: {warm:.1f} s warm, {cold:.1f} s cold")
    for steps in ("1e6", "1e7"):
        one = median_seconds("--total-timesteps", steps, "--cores", "1")
        ten = median_seconds("--total-timesteps", steps, "--num-seeds", "10")
        print(
            f"{steps} steps: one seed on one core {one:.1f} s, ten seeds on all cores {ten:.1f} s, "
            f"{ten / one:.1f} times as long"
        )


def print_returns(first_seed: int) -> None:
    print_header("env", "algo", "envs", "seeds", "steps", "mean return", "worst", "longest s")
    for env_id, algo, num_envs, num_seeds in CASES:
        seeds = range(first_seed, first_seed + num_seeds)
        runs = [summary_of(env_id, algo=algo, num_envs=num_envs, seed=seed) for seed in seeds]
        returns = [run["eval_return"] for run in runs]
        print_row(
            env_id,
            algo,
            num_envs,
            num_seeds,
            f"{runs[0]['steps'] / 1e6:.1f}M",
            f"{statistics.mean(returns):.0f}",
            f"{min(returns):.0f}",
            f"{max(run['seconds'] for run in runs):.1f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=100)
    options = parser.parse_args()
    print_machine()
    print_process_times()
    print()
    print_returns(options.first_seed)


if __name__ == "__main__":
    main()
