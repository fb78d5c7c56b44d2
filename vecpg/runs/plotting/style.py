"""The look that all of vecpg's plots share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from numpy.typing import ArrayLike

from vecpg.runs.plotting.aggregate import Estimate

INTERVAL_NOTE = "Interquartile mean over seeds, with 95% bootstrap interval"

_TITLES = {
    "charts/episodic_return": "Episode return in training",
    "losses/policy_loss": "Policy loss",
    "losses/value_loss": "Value loss",
    "losses/entropy": "Entropy (nats)",
}
_DASHES = ["-", "--", ":", "-."]  # for when the ten colours run out


def metric_title(key: str) -> str:
    return _TITLES.get(key, key)


def marker_for(num_points: int) -> str:
    """Dots for a short curve: one of a single point would be invisible as a line."""
    return "." if num_points < 30 else ""


def draw_band(
    axes: Axes, x: ArrayLike, estimate: Estimate[np.ndarray], label: str, index: int, **style: Any
) -> None:
    """Draw a curve with its interval. `index` picks the colour, and `style` goes to `plot`."""
    colour, dashes = f"C{index % 10}", _DASHES[index // 10 % len(_DASHES)]
    style = {"linestyle": dashes, "marker": marker_for(np.size(x))} | style
    axes.plot(x, estimate.iqm, color=colour, label=label, **style)
    axes.fill_between(x, estimate.low, estimate.high, color=colour, alpha=0.18, linewidth=0)


def style_axes(axes: Axes, x: str | None = None) -> None:
    """Add a grid, and label the horizontal axis if `x` is "steps" or "seconds"."""
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if x:
        axes.set_xlim(left=0)
        axes.set_xlabel("env steps" if x == "steps" else "seconds of training")
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
