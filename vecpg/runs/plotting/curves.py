"""curves.png: the return and the losses of a run, or of its seeds together."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vecpg.runs.folder import read_metrics
from vecpg.runs.plotting.aggregate import curve, downsample
from vecpg.runs.plotting.style import INTERVAL_NOTE, draw_band, marker_for, metric_title, style_axes
from vecpg.system.files import atomic_write
from vecpg.system.run_files import CURVES_FILE

_KEYS = "charts/episodic_return", "losses/policy_loss", "losses/value_loss", "losses/entropy"
_MAX_POINTS = 500
# Fixed, as a layout engine would draw everything twice.
_MARGINS = {"left": 0.08, "right": 0.97, "top": 0.87, "bottom": 0.08, "hspace": 0.4, "wspace": 0.3}


def draw_curves(folder: Path, title: str, seeds: Sequence[Path] = ()) -> None:
    """Write the figure into `folder`, from its log or from those in the folders of its `seeds`."""
    logs = [read_metrics(run) for run in seeds or [folder]]
    figure = Figure(figsize=(10, 6.5))
    figure.suptitle(f"{title}\n{INTERVAL_NOTE}" if seeds else title, parse_math=False)
    grid = figure.add_gridspec(2, 3, height_ratios=(3, 2), **_MARGINS)
    for key, place in zip(_KEYS, (grid[0, :], grid[1, 0], grid[1, 1], grid[1, 2]), strict=True):
        axes = figure.add_subplot(place)
        axes.set_title(metric_title(key), y=1.0, fontsize=11)
        series = [[(line["steps"], line[key]) for line in log if key in line] for log in logs]
        if series[0] and not seeds:
            points = downsample(np.array(series[0]), _MAX_POINTS)
            axes.plot(*points.T, marker=marker_for(len(points)))
        elif all(series) and (combined := curve(series)):
            draw_band(axes, combined.x, combined.estimate, key, 0)
        else:
            axes.text(0.5, 0.5, "nothing to show yet", ha="center", transform=axes.transAxes)
        style_axes(axes, "steps")
        axes.locator_params(nbins=5)
    with atomic_write(folder / CURVES_FILE) as file:
        figure.savefig(file, format="png", dpi=100, pil_kwargs={"compress_level": 1})
