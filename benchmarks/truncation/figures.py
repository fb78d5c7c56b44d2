"""The truncation benchmark's tables and plots."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import matching, print_header, print_row
from benchmarks.truncation import tabular
from benchmarks.truncation.studies import Study
from benchmarks.truncation.trials import TREATMENTS
from vecpg.runs.plotting.aggregate import Estimate, estimate
from vecpg.runs.plotting.style import INTERVAL_NOTE, draw_band, style_axes

Rows = list[dict[str, Any]]  # one for each trial
_MARKERS = "osD^v"
_PRIZE_COLOURS: dict[float, str] = {50: "#aecde8", 20: "#ffd0a0", 0: "#eeeeee"}


def estimates(study: Study, rows: Rows, algo: str, treatment: str, metric: str) -> Estimate:
    """The estimate of a metric over the seeds, with an entry for each setting."""
    rows = matching(rows, algo=algo, treatment=treatment)
    by_setting = [matching(rows, label=setting.label) for setting in study.settings]
    return estimate(np.transpose([[row[metric] for row in seeds] for seeds in by_setting]))


def algos_in(rows: Rows) -> list[str]:
    return list(dict.fromkeys(row["algo"] for row in rows))


def print_tables(study: Study, rows: Rows) -> None:
    for metric, caption in study.metrics.items():
        print(f"\n{study.title}: {caption}\n")
        print_header(study.axis or "task", "algo", *TREATMENTS)
        for algo in algos_in(rows):
            columns = [estimates(study, rows, algo, name, metric) for name in TREATMENTS]
            for index, setting in enumerate(study.settings):
                cells = (Estimate(*(part[index] for part in column)) for column in columns)
                print_row(setting.label, algo, *cells)


def draw(study: Study, rows: Rows, file: Path) -> None:
    algos, seeds = algos_in(rows), len({row["seed"] for row in rows})
    size = max(4.6 * len(algos), 8), 1.3 + 2.6 * len(study.metrics)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(f"{study.title}\n{INTERVAL_NOTE} ({seeds} seeds)", fontsize=11)
    grid = figure.subplots(len(study.metrics), len(algos), sharex=True, sharey="row", squeeze=False)
    for panels, (metric, caption) in zip(grid, study.metrics.items(), strict=True):
        panels[0].set_ylabel(caption, fontsize=9)
        for axes, algo in zip(panels, algos, strict=True):
            for index, treatment in enumerate(TREATMENTS):
                _draw_treatment(axes, study, estimates(study, rows, algo, treatment, metric), index)
            style_axes(axes)
    for top, bottom, algo in zip(grid[0], grid[-1], algos, strict=True):
        top.set_title(algo.upper())
        bottom.set_xlabel(study.axis or "")
    handles = grid[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(TREATMENTS), frameon=False)
    figure.savefig(file, dpi=100)


def _draw_treatment(axes: Axes, study: Study, values: Estimate, index: int) -> None:
    labels = [setting.label for setting in study.settings]
    # Markers of falling size stay visible where treatments agree.
    style = {"marker": _MARKERS[index], "markersize": 10 - 1.4 * index}
    if study.axis and len(labels) > 1:
        draw_band(axes, labels, values, TREATMENTS[index], index, **style)
        axes.set_xscale("log" if "limit" in study.axis else "linear")
        axes.set_xticks(labels, [f"{label:,}" for label in labels])
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        return
    positions = np.arange(len(labels)) + 0.14 * (index - 2)
    axes.vlines(positions, values.low, values.high, color=f"C{index}")
    axes.plot(positions, values.iqm, _MARKERS[index], color=f"C{index}", label=TREATMENTS[index])
    axes.set_xticks(
        range(len(labels)), [str(label).replace(", ", "\n") for label in labels], fontsize=8.5
    )
    axes.set_xlim(-0.5, len(labels) - 0.5)


def draw_grid_policies(rows: Rows, file: Path) -> None:
    """Each cell's most common first action over the seeds, coloured by where such actions lead."""
    task, prizes, algos = tabular.two_goals(5, 5), tabular.goals(5, 5), algos_in(rows)
    figure = Figure(figsize=(11, 1 + 2.3 * len(algos)), layout="constrained")
    figure.suptitle(
        "Two goals at a limit of 3: the first action from each cell, by the majority of seeds\n"
        "Following the arrows, blue cells reach the 50 and orange ones the 20; a dot is staying",
        fontsize=11,
    )
    for panels, algo in zip(
        figure.subplots(len(algos), len(TREATMENTS), squeeze=False), algos, strict=True
    ):
        panels[0].set_ylabel(algo.upper())
        for axes, treatment in zip(panels, TREATMENTS, strict=True):
            seeds = matching(rows, label="5x5 grid", algo=algo, treatment=treatment)
            votes = np.transpose([row["first_actions"] for row in seeds])
            actions = [Counter(cell).most_common(1)[0][0] for cell in votes]
            for cell, action in enumerate(actions):
                colour = _PRIZE_COLOURS[prizes.get(cell) or _prize_from(task, actions, cell)]
                row, column = divmod(cell, 5)
                axes.fill_between(
                    [column - 0.47, column + 0.47], row - 0.47, row + 0.47, color=colour
                )
                text = f"{prizes[cell]:g}" if cell in prizes else "•→←↑↓"[action]
                axes.text(column, row, text, ha="center", va="center", fontsize=13)
            axes.set(xticks=[], yticks=[], xlim=(-0.5, 4.5), ylim=(4.5, -0.5), aspect="equal")
            axes.set_title(treatment, fontsize=10)
    figure.savefig(file, dpi=100)


def _prize_from(task: tabular.Task, actions: list[int], cell: int) -> float:
    """The prize that following `actions` from `cell` leads to, or 0 if they go in a circle."""
    for _ in actions:
        if task.successors[cell, actions[cell]] == tabular.END:
            return task.rewards[cell, actions[cell]] + 1  # without the move's cost
        cell = task.successors[cell, actions[cell]]
    return 0
