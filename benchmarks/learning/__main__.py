"""Final scores and training times with no tuning by the user, beside the Zoo's tuned PPO."""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from scipy import stats

import vecpg
from benchmarks.harness import Result, in_parallel, print_header, print_machine, print_row, run_side
from vecpg.runs.folder import read_metrics, read_summary
from vecpg.runs.plotting.aggregate import curve
from vecpg.runs.plotting.style import INTERVAL_NOTE, draw_band, style_axes

FIRST_SEED = 100  # tuning used seeds below 40
RETURN = "charts/episodic_return"


class Task(NamedTuple):
    env_id: str
    mark: float  # the return to reach
    steps: int
    algo: str = "ppo"


SUITES = {
    "ppo": [
        Task("CartPole-v1", 500, 98_304),
        Task("Acrobot-v1", -75, 999_424),
        Task("Pendulum-v1", -160, 98_304),
        Task("MountainCar-v0", -110, 999_424),
        Task("MountainCarContinuous-v0", 90, 98_304),
        Task("LunarLander-v3", 250, 614_400),
        Task("BipedalWalker-v3", 290, 2_000_000),
        Task("HalfCheetah-v4", 5800, 999_424),
        Task("Hopper-v4", 2600, 999_424),
        Task("Walker2d-v4", 3600, 999_424),
        Task("Ant-v4", 3260, 999_424),
        Task("Swimmer-v4", 280, 1_000_000),
    ],
    "others": [
        Task(env_id, mark, steps, algo)
        for algo in ("reinforce", "a2c")
        for env_id, mark, steps in [
            ("CartPole-v1", 500, 1_000_000),
            ("Acrobot-v1", -90, 1_000_000),
            ("Pendulum-v1", -200, 3_000_000),
            ("LunarLander-v3", 200, 1_000_000),
            ("InvertedPendulum-v4", 1000, 600_000),
        ]
    ],
    # No default or preset was chosen on these. The marks are gymnasium's `reward_threshold`.
    "held-out": [
        Task("InvertedDoublePendulum-v5", 9100, 300_000),
        Task("Reacher-v5", -3.75, 300_000),
        Task("LunarLanderContinuous-v3", 200, 300_000),
        Task("FrozenLake8x8-v1", 0.85, 1_000_000),
    ],
}


def train(task: Task, seeds: range, output: Path) -> list[Path]:
    """Train one seed at a time on all cores, as a user would. Finished runs are kept."""
    run_dirs = [output / f"{task.env_id}-{task.algo}" / f"seed-{seed}" for seed in seeds]
    for seed, run_dir in zip(seeds, run_dirs, strict=True):
        if read_summary(run_dir).get("eval_return") is None:
            vecpg.train(
                task.env_id,
                algo=task.algo,
                total_timesteps=task.steps,
                eval_episodes=100,
                seed=seed,
                run_dir=run_dir,
                resume=True,
                quiet=True,
                curves=False,
            )
    return run_dirs


def print_scores(task: Task, run_dirs: list[Path]) -> None:
    summaries = list(map(read_summary, run_dirs))
    returns = [summary["eval_return"] for summary in summaries]
    mean = statistics.mean(returns)
    margin = stats.sem(returns) * stats.t.ppf(0.975, len(returns) - 1)
    seconds = statistics.median(summary["seconds"] for summary in summaries)
    sampling = statistics.median(summary["seconds_by_phase"]["collect"] for summary in summaries)
    style = ",.0f" if abs(mean) > 20 else ".2f"
    print_row(
        task.env_id,
        task.algo,
        f"{task.steps / 1e6:.2g}M",
        f"{mean:{style}} ± {margin:{style}}",
        f"{min(returns):{style}}",
        f"{task.mark:,}",
        f"{seconds:.3g}",
        f"{seconds / sampling:.2f}",
        summaries[0]["vectorization"],
    )


def returns_by_step(run_dir: Path) -> list[tuple[float, float]]:
    return [(line["steps"], line[RETURN]) for line in read_metrics(run_dir) if RETURN in line]


def draw(runs: dict[Task, list[Path]], file: Path) -> None:
    columns = 4 if len(runs) % 5 else 5
    rows = math.ceil(len(runs) / columns)
    figure = Figure(figsize=(3 * columns, 0.7 + 2.4 * rows), layout="constrained")
    figure.suptitle(f"Episode return in training, with the mark dashed\n{INTERVAL_NOTE}")
    for position, (task, run_dirs) in enumerate(runs.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_title(f"{task.env_id}, {task.algo}", fontsize=10)
        if combined := curve(list(map(returns_by_step, run_dirs))):
            draw_band(axes, combined.x, combined.estimate, task.env_id, 0, marker="")
        axes.axhline(task.mark, color="black", linestyle="--", linewidth=0.8)
        style_axes(axes, "steps")
        axes.locator_params(nbins=5)
    figure.savefig(file, dpi=90)


def train_with_zoo(env_id: str) -> Result:
    return run_side("with_zoo", env_id, FIRST_SEED)


def print_zoo_scores(tasks: list[Task]) -> None:
    print_header("env", "the Zoo's PPO, one seed", "seconds on one core")
    results = in_parallel(train_with_zoo, [(task.env_id,) for task in tasks])
    for task, result in zip(tasks, results, strict=True):
        print_row(task.env_id, f"{result['eval_return']:,.0f}", f"{result['seconds']:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=[*SUITES, "zoo"])
    parser.add_argument("--envs", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    options = parser.parse_args()
    tasks = SUITES["ppo" if options.suite == "zoo" else options.suite]
    tasks = [task for task in tasks if not options.envs or task.env_id in options.envs]
    print_machine()
    if options.suite == "zoo":
        print_zoo_scores(tasks)
        return
    print_header(
        "env", "algorithm", "steps", "return", "worst seed", "mark", "seconds", "÷ sampling", "path"
    )
    runs = {}
    for task in tasks:
        runs[task] = train(task, range(FIRST_SEED, FIRST_SEED + options.seeds), options.output)
        print_scores(task, runs[task])
    draw(runs, options.output / f"learning-{options.suite}.png")


if __name__ == "__main__":
    main()
