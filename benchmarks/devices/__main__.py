"""PPO on CartPole over device, width and number of envs, beside an eager loop and SB3."""

import argparse
import subprocess
import sys
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.devices import sides
from benchmarks.harness import ROOT, print_header, print_machine, print_row, three_digits
from vecpg.runs.plotting.style import style_axes

WIDTHS, ENV_COUNTS = [64, 256, 1024], [16, 256, 4096, 65536]
WITH_GRAPHS = "vecpg, CUDA graphs"
SIDES = {
    "vecpg": sides.with_vecpg,
    WITH_GRAPHS: partial(sides.with_vecpg, graphs=True),
    "eager loop": sides.with_eager,
    "SB3": sides.with_sb3,
}
_MAX_WORK = {"cpu": 3e8, "cuda": 1e11}  # envs times width squared: some seconds a rollout
_MAX_SB3_ENVS = 4096

Rates = dict[tuple[str, int], dict[int, float]]  # steps/s by side and width, and then by envs


def measure(device: str) -> Rates:
    names = [name for name in SIDES if name != WITH_GRAPHS or device != "cpu"]
    vecpg_env = "compiled twin" if device == "cpu" else "tensor form"
    print(f"On {device}: steps/s (µs per step to collect + to update). vecpg steps CartPole's")
    print(f"{vecpg_env}, the eager loop its tensor form, and SB3 gymnasium's.\n")
    print_header("width", "envs", *names)
    rates: Rates = defaultdict(dict)
    for width, envs in product(WIDTHS, ENV_COUNTS):
        if envs * width**2 > _MAX_WORK[device]:
            continue
        cells = []
        for name in names:
            if name == "SB3" and envs > _MAX_SB3_ENVS:
                cells.append("-")
                continue
            phases = SIDES[name](device, width, envs)
            rates[name, width][envs] = rate = 1e6 / sum(phases.values())
            cells.append(f"{rate:,.0f} ({' + '.join(map(three_digits, phases.values()))})")
        print_row(width, f"{envs:,}", *cells)
    print()
    return rates


def measure_updates(devices: list[str]) -> None:
    print_header(
        "update alone", "device", "eager µs/sample", "vecpg's speed-up", "with CUDA graphs"
    )
    for (name, job), device in product(sides.UPDATES.items(), devices):
        eager = sides.update_of_eager(job, device)
        speed_up = eager / sides.update_of_vecpg(job, device)
        with_graphs = "-"
        if device != "cpu":
            with_graphs = f"{eager / sides.update_of_vecpg(job, device, graphs=True):.2f}"
        print_row(name, device, three_digits(eager), f"{speed_up:.2f}", with_graphs)


def plot(rates_by_device: dict[str, Rates], file: Path) -> None:
    devices = list(rates_by_device)
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    gpu = torch.cuda.get_device_name() if "cuda" in devices else "no GPU was measured"
    figure.suptitle(
        f"PPO on CartPole: {sides.STEPS} steps per env, 4 epochs of 4 minibatches ({gpu})"
    )
    for axes, width in zip(figure.subplots(1, len(WIDTHS), sharey=True), WIDTHS, strict=True):
        for (index, side), device in product(enumerate(SIDES), devices):
            if rates := rates_by_device[device].get((side, width)):
                style = "o-" if device == devices[-1] else "o--"
                label = f"{side} on {device}"
                axes.plot(list(rates), list(rates.values()), style, color=f"C{index}", label=label)
        axes.set(xscale="log", yscale="log", xlabel="--num-envs", title=f"{width}x{width} networks")
        axes.set_xticks(ENV_COUNTS, [f"{count:,}" for count in ENV_COUNTS])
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
    exit_code = subprocess.call(tests, cwd=ROOT) if options.tests else 0
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    print_machine()
    plot({device: measure(device) for device in devices}, options.plot)
    measure_updates(devices)
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
