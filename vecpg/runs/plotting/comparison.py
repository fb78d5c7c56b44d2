"""`vecpg plot`: runs side by side, as a figure, a table and a CSV file."""

import csv
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vecpg.errors import InputError
from vecpg.runs.folder import read_metrics
from vecpg.runs.plotting import aggregate
from vecpg.runs.plotting.aggregate import Curve, Estimate
from vecpg.runs.plotting.groups import Run, find_runs, group_runs
from vecpg.runs.plotting.style import INTERVAL_NOTE, draw_band, metric_title, style_axes

Location = str | PathLike[str]


@dataclass(frozen=True)
class Comparison:
    """The result of `plot`: each group of seeds, by its label. Printing it gives the table."""

    title: str
    metric: str
    x: str
    curves: dict[str, Curve]
    evaluations: dict[str, Estimate[float]]  # of the groups whose seeds were all evaluated

    def __str__(self) -> str:
        table = [["run", "seeds", self.x, f"last {self.metric}", "evaluation return"]]
        for label, curve in self.curves.items():
            last_x = format(curve.x[-1], ",.0f" if self.x == "steps" else ",.2f")
            last_value = Estimate(*(values[-1] for values in curve.estimate))
            evaluation = self.evaluations.get(label, "-")
            table.append([label, str(curve.seeds), last_x, str(last_value), str(evaluation)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]
        return "\n".join([*lines, INTERVAL_NOTE])

    def figure(self) -> Figure:
        """Draw the curves in a new matplotlib figure."""
        figure = Figure(figsize=(8, 4.6 + 0.22 * len(self.curves)), layout="constrained")
        axes = figure.add_subplot()
        axes.set_ylabel(metric_title(self.metric), parse_math=False)
        axes.set_title(f"{self.title}\n{INTERVAL_NOTE}".strip(), fontsize=10, parse_math=False)
        for index, (label, curve) in enumerate(self.curves.items()):
            seeds = "1 seed" if curve.seeds == 1 else f"{curve.seeds} seeds"
            text = f"{label} ({seeds})".replace("$", r"\$")
            draw_band(axes, curve.x, curve.estimate, text, index)
        style_axes(axes, self.x)
        # Passed explicitly, as matplotlib would leave out a label that starts with _.
        lines = axes.get_lines()
        labels = [str(line.get_label()) for line in lines]
        figure.legend(lines, labels, loc="outside lower center", frameon=False)
        return figure

    def write_csv(self, path: Location) -> None:
        """Write a row for each point of each curve."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["run", "seeds", "metric", self.x, "iqm", "low", "high"])
            for label, curve in self.curves.items():
                for point in np.transpose([curve.x, *curve.estimate]).tolist():
                    cells = ["" if np.isnan(value) else value for value in point]
                    writer.writerow([label, curve.seeds, self.metric, *cells])


def plot(
    *run_dirs: Location,
    metric: str = "charts/episodic_return",
    x: str = "steps",
    output: Location | None = None,
    csv: Location | None = None,
) -> Comparison:
    """Compare runs on a logged metric. Runs that differ only in their seed make one curve.

    Args:
        *run_dirs: Run folders, or folders with runs anywhere below them.
        metric: A key of metrics.jsonl, or its last part, such as "entropy".
        x: The horizontal axis: "steps" or "seconds".
        output: An image file to write the figure to.
        csv: A file to write the curves' points to.

    Returns:
        The `curves` and final `evaluations` by label. Printing it gives a table of them.
    """
    if x not in ("steps", "seconds"):
        raise InputError(f"--x must be steps or seconds; got {x!r}")
    if not run_dirs:
        raise InputError("give at least one run folder")
    groups, title = group_runs(find_runs(run_dirs))
    logs = {run.folder: read_metrics(run.folder) for runs in groups.values() for run in runs}
    metric = _full_name(metric, {key for log in logs.values() for line in log for key in line})
    curves, evaluations = {}, {}
    for label, runs in groups.items():
        curves[label] = _curve(runs, logs, x, metric)
        returns = [run.summary.get("eval_return") for run in runs]
        if None not in returns:
            evaluations[label] = aggregate.estimate(np.array(returns))
    comparison = Comparison(title, metric, x, curves, evaluations)
    try:
        if output:
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            comparison.figure().savefig(output, dpi=120)
        if csv:
            Path(csv).parent.mkdir(parents=True, exist_ok=True)
            comparison.write_csv(csv)
    except (OSError, ValueError) as error:  # ValueError: an ending that matplotlib does not know
        raise InputError(f"cannot write the plot or its numbers: {error}") from error
    return comparison


def _full_name(metric: str, logged: set[str]) -> str:
    """The logged key that ends in `metric`. Training metrics win, then infos/, then eval/."""
    matches = sorted(key for key in logged if f"/{key}".endswith(f"/{metric}"))
    if metric in matches:
        return metric
    for group in ("eval/", "infos/"):
        matches = [key for key in matches if not key.startswith(group)] or matches
    if len(matches) > 1:
        raise InputError(f"the metric {metric} is ambiguous. Give one of: {', '.join(matches)}.")
    if not matches:
        names = ", ".join(sorted(logged)) or "nothing yet"
        raise InputError(f"these runs have no metric {metric}. They logged: {names}.")
    return matches[0]


def _curve(runs: list[Run], logs: dict[Path, list[dict[str, float]]], x: str, metric: str) -> Curve:
    series = {}
    for run in runs:
        points = [(line[x], line[metric]) for line in logs[run.folder] if metric in line]
        if not points:
            raise InputError(f"{run.folder} has logged no {metric}. Leave it out, or pick another.")
        series[run.folder] = points
    curve = aggregate.curve(list(series.values()))
    if curve is None:
        shortest = min(series, key=lambda folder: series[folder][-1][0])
        raise InputError(f"{shortest} ends before other seeds log {metric}. Leave it out.")
    return curve
