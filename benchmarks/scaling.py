"""Training speed and peak memory from 1 to 65,536 envs, as a table and a plot."""

import argparse

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.harness import Result, print_header, print_machine, print_row, run_side

ENV_COUNTS = [4**power for power in range(9)]
NUM_STEPS = 32
# By path: the steps of a run, and the largest number of envs.
PATHS = {
    "compiled": (1_000_000, 65536),
    "native": (100_000, 65536),
    "workers": (100_000, 65536),
    "sync": (50_000, 65536),
    "async": (10_000, 64),
}


def measure(path: str, num_envs: int, num_steps: int, steps: int) -> Result:
    options = {"vectorization": path, "num_envs": num_envs, "num_steps": num_steps}
    return run_side("scaled_run", options | {"total_timesteps": steps})


def plot(results: dict[str, dict[int, Result]], file: str) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    figure.suptitle(f"PPO on CartPole: {NUM_STEPS} steps per env, 4 epochs of 4 minibatches")
    speed, memory = figure.subplots(1, 2)
    for path, runs in results.items():
        speed.plot(list(runs), [run["steps_per_second"] for run in runs.values()], "o-", label=path)
        memory.plot(list(runs), [run["peak"] / 1e6 for run in runs.values()], "o-")
    speed.set(yscale="log", ylabel="env steps per second of training")
    speed.yaxis.set_major_formatter(EngFormatter(sep=""))
    memory.set(ylim=0, ylabel="peak memory of all processes (MB)")
    for axes in (speed, memory):
        axes.set(xscale="log", xlabel="--num-envs")
        axes.set_xticks(ENV_COUNTS, [f"{count:,}" for count in ENV_COUNTS], fontsize=8)
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", title="--vectorization")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="scaling.png", help="where to write the plot")
    options = parser.parse_args()
    print_machine()
    print_header("envs", *(f"{path} steps/s (MB)" for path in PATHS))
    results: dict[str, dict[int, Result]] = {path: {} for path in PATHS}
    for count in ENV_COUNTS:
        cells = []
        for path, (steps, max_envs) in PATHS.items():
            if count > max_envs:
                cells.append("-")
                continue
            results[path][count] = run = measure(path, count, NUM_STEPS, steps)
            cells.append(f"{run['steps_per_second']:,.0f} ({run['peak'] / 1e6:,.0f})")
        print_row(f"{count:,}", *cells)
    plot(results, options.plot)

    print()
    print_header("large rollout", "its data, MB", "peak beyond the imports, MB", "ratio")
    for path in ("compiled", "native"):
        run = measure(path, 16384, 256, 2 * 16384 * 250)
        data, peak = run["rollout"] / 1e6, run["beyond_imports"] / 1e6
        print_row(f"{path}, 16,384x256", f"{data:.0f}", f"{peak:.0f}", f"{peak / data:.2f}")


if __name__ == "__main__":
    main()
