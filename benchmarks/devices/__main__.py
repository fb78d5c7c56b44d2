"""PPO on CartPole over device, width and number of envs, beside an eager loop and SB3."""

import argparse
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.devices import sides
from benchmarks.harness import ROOT, print_header, print_machine, print_row
from vecpg.runs.plotting.style import style_axes

WIDTHS, COUNTS = [64, 256, 1024], [16, 256, 4096, 65536]
SIDES = {
    "vecpg": sides.with_vecpg,
    "vecpg, CUDA graphs": partial(sides.with_vecpg, graphs=True),
    "eager loop": sides.with_eager,
    "SB3": sides.with_sb3,
}
_MAX_WORK = {"cpu": 3e8, "cuda": 1e11}  # envs times width squared: some seconds a rollout
_MAX_SB3_ENVS = 4096

Rates = dict[tuple[str, str, int, int], float]  # by side, device, width and envs


def measure(devices: list[str]) -> Rates:
    rates: Rates = {}
    print_header(
        "device", "width", "envs", *(f"{side}: steps/s (µs collect + update)" for side in SIDES)
    )
    for device, width, envs in product(devices, WIDTHS, COUNTS):
        if envs * width**2 > _MAX_WORK[device]:
            continue
        cells = dict.fromkeys(SIDES, "-")
        for side, function in SIDES.items():
            if ("graphs" in side and device == "cpu") or (side == "SB3" and envs > _MAX_SB3_ENVS):
                continue
            phases = function(device, width, envs)
            rates[side, device, width, envs] = rate = 1e6 / sum(phases.values())
            cells[side] = f"{rate:,.0f} ({phases['collect']:.3g} + {phases['update']:.3g})"
        print_row(device, width, f"{envs:,}", *cells.values())
    return rates


def measure_updates(devices: list[str]) -> None:
    print_header(
        "update alone", "device", "eager µs/sample", "vecpg's speed-up", "with CUDA graphs"
    )
    for name, device in product(sides.UPDATES, devices):
        theirs, ours = sides.update_of_eager(name, device), sides.update_of_vecpg(name, device)
        graphs = (
            "-" if device == "cpu" else f"{theirs / sides.update_of_vecpg(name, device, True):.2f}"
        )
        print_row(name, device, f"{theirs:.3g}", f"{theirs / ours:.2f}", graphs)


def plot(rates: Rates, devices: list[str], file: Path) -> None:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    gpu = torch.cuda.get_device_name() if "cuda" in devices else "no GPU was measured"
    figure.suptitle(
        f"PPO on CartPole: {sides.STEPS} steps per env, 4 epochs of 4 minibatches ({gpu})"
    )
    for axes, width in zip(figure.subplots(1, len(WIDTHS), sharey=True), WIDTHS, strict=True):
        for (index, side), device in product(enumerate(SIDES), devices):
            if points := [
                (n, rates[key]) for n in COUNTS if (key := (side, device, width, n)) in rates
            ]:
                style = "o-" if device == devices[-1] else "o--"
                axes.plot(
                    *zip(*points, strict=True),
                    style,
                    color=f"C{index}",
                    label=f"{side} on {device}",
                )
        axes.set(xscale="log", yscale="log", xlabel="--num-envs", title=f"{width}x{width} networks")
        axes.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS])
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        style_axes(axes)
    figure.axes[0].set_ylabel("env steps per second")
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=4, frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("runs/devices.png"))
    parser.add_argument("--tests", action="store_true", help="run the GPU's tests first")
    options = parser.parse_args()
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    failed = options.tests and subprocess.call(tests, cwd=ROOT)
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    print_machine()
    plot(measure(devices), devices, options.plot)
    print()
    measure_updates(devices)
    sys.exit(failed or 0)


if __name__ == "__main__":
    main()
