"""Final scores and training times with no tuning by the user, beside the Zoo's tuned PPO."""

import argparse
import math
import statistics
from itertools import batched
from pathlib import Path

from matplotlib.figure import Figure
from scipy import stats

import vecpg
from benchmarks.harness import Result, in_parallel, print_header, print_machine, print_row, run_side
from benchmarks.learning.tasks import FIRST_SEED, METHODS, SUITES, Task
from vecpg.runs.folder import read_metrics, read_summary
from vecpg.runs.plotting.aggregate import curve
from vecpg.runs.plotting.style import INTERVAL_NOTE, draw_band, style_axes

RETURN = "charts/episodic_return"


def train(task: Task, method: str, seed: int, output: Path) -> Path:
    """Train one seed on one core, without presets. A finished run is kept."""
    run_dir = output / method / f"{task.name.replace('/', '-')}-{task.steps}" / f"seed-{seed}"
    if read_summary(run_dir).get("eval_return") is None:
        vecpg.train(
            task.env_id,
            total_timesteps=task.steps,
            eval_episodes=task.episodes,
            preset=False,
            seed=seed,
            cores=1,
            run_dir=run_dir,
            resume=True,
            quiet=True,
            curves=False,
            **task.options,
            **METHODS[method],
        )
    return run_dir


def print_scores(task: Task, run_dirs: list[Path]) -> None:
    summaries = list(map(read_summary, run_dirs))
    returns = [summary["eval_return"] for summary in summaries]
    mean, mark = statistics.mean(returns), task.mark_return
    margin = stats.sem(returns) * stats.t.ppf(0.975, len(returns) - 1)
    style = ",.0f" if abs(mean) > 20 else ".2f"
    print_row(
        task.name,
        f"{task.steps / 1e6:.2g}M",
        f"{mean:{style}} ± {margin:{style}}",
        f"{min(returns):{style}}",
        "" if mark is None else f"{mark:{style}}",
        f"{statistics.median(summary['seconds'] for summary in summaries):.3g}",
    )


def returns_by_step(run_dir: Path) -> list[tuple[float, float]]:
    return [(line["steps"], line[RETURN]) for line in read_metrics(run_dir) if RETURN in line]


def draw(runs: list[tuple[Task, list[Path]]], file: Path) -> None:
    columns = 4 if len(runs) % 5 else 5
    rows = math.ceil(len(runs) / columns)
    figure = Figure(figsize=(3 * columns, 0.7 + 2.4 * rows), layout="constrained")
    figure.suptitle(f"Episode return in training, with the mark dashed\n{INTERVAL_NOTE}")
    for position, (task, run_dirs) in enumerate(runs, 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_title(task.name, fontsize=10)
        if combined := curve(list(map(returns_by_step, run_dirs))):
            draw_band(axes, combined.x, combined.estimate, task.env_id, 0, marker="")
        if task.mark is not None:
            axes.axhline(task.mark_return, color="black", linestyle="--", linewidth=0.8)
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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--method", choices=[*METHODS, "zoo"], default="default")
    parser.add_argument("--envs", nargs="+", help="only these")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    options = parser.parse_args()
    tasks = [task for task in SUITES[options.suite] if task.name in (options.envs or [task.name])]
    print_machine()
    if options.method == "zoo":
        print_zoo_scores(tasks)
        return
    print_header("env", "steps", "return", "worst seed", "mark", "seconds")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    jobs = [(task, options.method, seed, options.output) for task in tasks for seed in seeds]
    run_dirs = batched(in_parallel(train, jobs), len(seeds), strict=True)
    runs = list(zip(tasks, map(list, run_dirs), strict=True))
    for task, of_task in runs:
        print_scores(task, of_task)
    draw(runs, options.output / f"learning-{options.suite}-{options.method}.png")


if __name__ == "__main__":
    main()
