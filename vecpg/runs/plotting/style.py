"""The look that all of vecpg's plots share."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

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


def draw_band(axes: Axes, x: Any, estimate: Estimate, label: str, index: int, **style: Any) -> None:
    colour, dashes = f"C{index % 10}", _DASHES[index // 10 % len(_DASHES)]
    style = {"linestyle": dashes, "marker": "." * (len(x) < 30)} | style
    axes.plot(x, estimate.iqm, color=colour, label=label, **style)
    axes.fill_between(x, estimate.low, estimate.high, color=colour, alpha=0.18, linewidth=0)


def style_axes(axes: Axes, x: str | None = None) -> None:
    """`x` is "steps" or "seconds" where the horizontal axis is one of those."""
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if x:
        axes.set_xlim(left=0)
        axes.set_xlabel("env steps" if x == "steps" else "seconds of training")
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
