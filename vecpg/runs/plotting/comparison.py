"""`vecpg plot`: runs side by side, as a figure, a table and numbers."""

import csv
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vecpg.errors import InputError
from vecpg.runs.folder import read_metrics
from vecpg.runs.plotting.aggregate import Curve, Estimate, curve, estimate
from vecpg.runs.plotting.groups import Run, find_runs, grouped
from vecpg.runs.plotting.style import INTERVAL_NOTE, draw_band, metric_title, style_axes

Location = str | PathLike[str]
RETURN = "charts/episodic_return"


@dataclass(frozen=True)
class Comparison:
    """`curves` and `evaluations` are by label. Printing it gives the table."""

    title: str
    metric: str
    x: str
    curves: dict[str, Curve]
    evaluations: dict[str, Estimate]

    def __str__(self) -> str:
        table = [["run", "seeds", self.x, f"last {self.metric}", "evaluation return"]]
        for label, own in self.curves.items():
            last = Estimate(*(part[-1] for part in own.estimate))
            at = format(own.x[-1], ",.0f" if self.x == "steps" else ",.2f")
            table.append(
                [label, str(own.seeds), at, str(last), str(self.evaluations.get(label, "-"))]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, INTERVAL_NOTE])

    def figure(self) -> Figure:
        figure = Figure(figsize=(8, 4.6 + 0.22 * len(self.curves)), layout="constrained")
        axes = figure.add_subplot()
        axes.set_ylabel(metric_title(self.metric), parse_math=False)
        axes.set_title(f"{self.title}\n{INTERVAL_NOTE}".strip(), fontsize=10, parse_math=False)
        for index, (label, own) in enumerate(self.curves.items()):
            seeds = f"{own.seeds} seed{'s' * (own.seeds > 1)}"
            draw_band(axes, own.x, own.estimate, f"{label} ({seeds})".replace("$", r"\$"), index)
        style_axes(axes, self.x)
        lines = axes.get_lines()  # given, or a label that starts with _ would be left out
        figure.legend(
            lines,
            [str(line.get_label()) for line in lines],
            loc="outside lower center",
            frameon=False,
        )
        return figure

    def write_csv(self, path: Location) -> None:
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["run", "seeds", "metric", self.x, "iqm", "low", "high"])
            for label, own in self.curves.items():
                for row in np.transpose([own.x, *own.estimate]).tolist():
                    numbers = ["" if np.isnan(number) else number for number in row]
                    writer.writerow([label, own.seeds, self.metric, *numbers])


def plot(
    *run_dirs: Location,
    metric: str = RETURN,
    x: str = "steps",
    output: Location | None = None,
    csv: Location | None = None,
) -> Comparison:
    """Compare the runs in or below these folders on a logged metric, against steps or seconds.

    The figure is written to `output` and its numbers to `csv`, where they are given.
    """
    if x not in ("steps", "seconds"):
        raise InputError(f"--x must be steps or seconds; got {x!r}")
    if not run_dirs:
        raise InputError("give at least one run folder")
    groups, title = grouped(find_runs(run_dirs))
    logs = {run.folder: read_metrics(run.folder) for runs in groups.values() for run in runs}
    metric = _full_name(metric, {key for log in logs.values() for line in log for key in line})
    curves, evaluations = {}, {}
    for label, runs in groups.items():
        curves[label] = _curve(runs, logs, x, metric)
        returns = [run.summary.get("eval_return") for run in runs]
        if None not in returns:
            evaluations[label] = estimate(np.array(returns))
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
    """vecpg's own metrics come before the env's infos, and those before the evaluation's."""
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
    series = [
        [(line[x], line[metric]) for line in logs[run.folder] if metric in line] for run in runs
    ]
    for run, own in zip(runs, series, strict=True):
        if not own:
            raise InputError(f"{run.folder} has logged no {metric}. Leave it out, or pick another.")
    if not (combined := curve(series)):
        shortest = min(zip(runs, series, strict=True), key=lambda pair: pair[1][-1][0])[0]
        raise InputError(f"{shortest.folder} ends before other seeds log {metric}. Leave it out.")
    return combined
