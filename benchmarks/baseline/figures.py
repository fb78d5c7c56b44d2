"""The baseline benchmark's tables and plots. Each `show_` prints tables and returns a plot."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.baseline.variance import BASELINES
from benchmarks.harness import matching, print_header, print_row
from benchmarks.sides.race import TARGET_RETURN, Point
from vecpg.runs.plotting.aggregate import curve, estimate
from vecpg.runs.plotting.style import INTERVAL_NOTE, draw_band, style_axes

TUTORIAL = "tutorial recipe"
METHODS = [
    {"optimizer": optimizer, "baseline": baseline}
    for optimizer in ("natural", "adam")
    for baseline in ("value", "none")
]
_VARIANCES = {"step_variance": "one step", "episode_variance": "one episode"}


def _figure(title: str, panels: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    figure.suptitle(title, fontsize=11)
    return figure, figure.subplots(1, panels, **options)


def _with_legend(figure: Figure, columns: int) -> Figure:
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def show_variance(results: dict[str, Any]) -> Figure:
    def table(key: str) -> Any:  # [seed, stage, ...]
        return np.array([[stage[key] for stage in seed] for seed in results["seeds"]])

    stages, lengths = results["stages"], estimate(table("length")).iqm
    title = "Variance of REINFORCE's gradient estimate on CartPole, until it is solved\n"
    title += f"{INTERVAL_NOTE} ({len(results['seeds'])} seeds)"
    figure, panels = _figure(title, 2, sharey=True)
    # Once no pole falls the variance vanishes, which would flatten the plot.
    shown = sum(lengths < TARGET_RETURN)
    for axes, (key, unit) in zip(panels, _VARIANCES.items(), strict=True):
        relative = table(key) / table(key)[..., :1]
        print(f"Variance of the estimate from {unit}: no baseline's, over each baseline's\n")
        print_header("steps trained", "episode length", *BASELINES[1:])
        for index, steps in enumerate(stages):
            gains = (estimate(1 / by_seed) for by_seed in relative[:, index, 1:].T)
            print_row(f"{steps:,}", f"{lengths[index]:.0f}", *gains)
        print()
        for index, name in enumerate(BASELINES):
            band = estimate(relative[:, :shown, index])
            linestyle = "--" if "b*" in name else "-"  # it would hide the refitted V(s)
            draw_band(axes, stages[:shown], band, name, index, linestyle=linestyle)
        axes.set(xscale="log", yscale="log", title=f"The estimate from {unit}")
        axes.set_xticks(
            stages, [f"{s // 1000}k\n({n:.0f})" for s, n in zip(stages, lengths, strict=True)]
        )
        axes.set_xlim(0.9 * stages[0], 1.1 * stages[shown - 1])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        axes.set_xlabel("env steps trained (mean episode length)")
        style_axes(axes)
    panels[0].set_ylabel("total variance, relative to no baseline")

    print("Distance from the mean without a baseline, in standard errors (RMS over seeds)\n")
    print_header("steps trained", *BASELINES[1:])
    for steps, gaps in zip(stages, np.sqrt((table("mean_gap") ** 2).mean(0)), strict=True):
        print_row(f"{steps:,}", *(f"{gap:.2f}" for gap in gaps[1:]))
    print()
    return _with_legend(figure, len(BASELINES))


def show_learning(runs: list[dict[str, Any]]) -> Figure:
    envs = list(dict.fromkeys(run["env"] for run in runs))
    num_seeds = len(runs) // (len(METHODS) * len(envs))
    figure, panels = _figure(
        f"REINFORCE with and without its baseline\n{INTERVAL_NOTE} ({num_seeds} seeds)", len(envs)
    )
    labels = ["--optimizer {optimizer} --baseline {baseline}".format_map(m) for m in METHODS]
    print_header("evaluation return", *labels)
    for axes, env in zip(panels, envs, strict=True):
        cells = []
        for index, method in enumerate(METHODS):
            seeds = matching(runs, env=env, **method)
            if combined := curve([run["points"] for run in seeds]):
                draw_band(axes, combined.x, combined.estimate, labels[index], index, marker="")
            cells.append(estimate([run["return"] for run in seeds]))
        print_row(env, *cells)
        axes.set_title(env)
        style_axes(axes, "steps")
    print()
    panels[0].set_ylabel("episode return in training")
    return _with_legend(figure, 2)


def show_race(results: dict[str, list[Any]]) -> Figure:
    seeds = len(results[TUTORIAL])
    title = f"The way to a mean return of {TARGET_RETURN} on CartPole: "
    figure, panels = _figure(f"{title}a line for each of {seeds} seeds", 2, sharey=True)
    print_header(
        "trainer",
        "seeds that got there",
        "steps (median)",
        "seconds (median)",
        "each seed",
        "times faster",
    )
    tutorial_seconds = np.median([Point(*points[-1]).seconds for points in results[TUTORIAL]])
    for index, (name, runs) in enumerate(results.items()):
        steps, seconds, returns = np.transpose([points[-1] for points in runs])
        each = ", ".join(f"{value:.3g}" for value in seconds)
        medians = f"{np.median(steps):,.0f}", f"{np.median(seconds):.3g}"
        print_row(
            name,
            f"{sum(returns >= TARGET_RETURN)} of {seeds}",
            *medians,
            each,
            f"{tutorial_seconds / np.median(seconds):,.0f}",
        )
        for seed, points in enumerate(runs):
            steps, seconds, returns = np.transpose(points)
            label = name if seed == 0 else None
            for axes, x in zip(panels, (steps, seconds), strict=True):
                axes.plot(x, returns, color=f"C{index}", linewidth=1.2, label=label)
    print()
    for axes in panels:
        axes.axhline(TARGET_RETURN, color="grey", linestyle=":")
        style_axes(axes)
    panels[0].set(xlabel="env steps", ylabel="mean return of the last 100 episodes")
    panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    panels[1].set(xscale="log", xlabel="seconds of training")
    panels[1].xaxis.set_major_formatter("{x:g}")
    return _with_legend(figure, 3)
