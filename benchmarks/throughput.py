"""Training throughput beside a peer, on the same work: Stable-Baselines3 or Rejax."""

import argparse
import sys
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import gymnasium as gym

from benchmarks.harness import (
    Result,
    print_header,
    print_machine,
    print_row,
    run_side,
    select_rows,
    thread_counts,
    three_digits,
)
from benchmarks.workloads import SUITES, Workload
from vecpg.system.machine import usable_cores

RATE = "steps_per_second"
PEER_NAMES = {"sb3": "SB3", "rejax": "Rejax"}


class Comparison(NamedTuple):
    workload: Workload
    vecpg: Result
    peer: Result
    peer_settings: dict[str, Any]
    cold: Result | None  # vecpg's run with no compiled kernels on disk
    learning: Result | None  # vecpg's longer run


def best_settings(peer: str, workload: Workload, python: str) -> dict[str, Any]:
    """The peer's fastest thread count and vector env, by a short trial of each."""
    choices = [{"threads": threads} for threads in thread_counts()]
    if peer == "sb3":
        may_use_processes = workload.vectorization in ("workers", "auto")
        choices = [
            choice | {"subprocesses": subprocesses}
            for choice in choices
            for subprocesses in ([False, True] if may_use_processes else [False])
        ]
    trial = workload._replace(rollouts=max(workload.rollouts // 4, 1))
    run_trial = partial(run_side, f"with_{peer}", trial, python=python)
    return max(choices, key=lambda choice: run_trial(choice)[RATE])


def median_run(results: list[Result]) -> Result:
    return sorted(results, key=itemgetter(RATE))[len(results) // 2]


def compare(peer: str, workload: Workload, python: str, repeats: int, quick: bool) -> Comparison:
    settings = best_settings(peer, workload, python)
    run_vecpg = partial(run_side, "with_vecpg", workload)
    longer = {"total_timesteps": workload.steps_to_learn, "eval_episodes": 100}
    learning = run_vecpg(longer) if workload.steps_to_learn else None
    vecpg_runs, peer_runs = [], []
    for _ in range(repeats):
        vecpg_runs.append(run_vecpg({}))
        peer_runs.append(run_side(f"with_{peer}", workload, settings, python=python))
    cold = None if quick else run_vecpg({}, cold=True)
    return Comparison(
        workload, median_run(vecpg_runs), median_run(peer_runs), settings, cold, learning
    )


def phase_microseconds(result: Result, workload: Workload) -> str:
    """Each phase's time per env step."""
    seconds = result.get("seconds_by_phase", {})
    names = [name for name in ("collect", "returns", "update") if name in seconds]
    return " / ".join(three_digits(1e6 * seconds[name] / workload.steps) for name in names) or "-"


def flops_per_step(workload: Workload) -> int:
    """An env step needs 1 + 3 x epochs forward passes of both networks."""
    env, width = gym.make(workload.env_id), workload.width
    inputs, outputs = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
    _, _, epochs, _ = workload.shape
    multiply_adds = width * (2 * (inputs + width) + outputs + 1)
    return 2 * multiply_adds * (1 + 3 * epochs)


def label(workload: Workload) -> str:
    """The workload's label, without a vectorization that all of its suite's rows share."""
    if workload.vectorization in ("sync", "native"):
        return workload.label
    return workload.label.removesuffix(f", {workload.vectorization}")


def summary_cells(comparison: Comparison) -> list[str]:
    workload, vecpg, peer, _, _, learning = comparison
    learns = "-"
    if learning:
        learns = f"{learning['first_return']:,.4g} to {learning['eval_return']:,.4g}"
        learns += f" in {workload.steps_to_learn / 1e6:g}M"
    return [
        label(workload),
        f"{vecpg[RATE]:,.0f}",
        f"{peer[RATE]:,.0f}",
        f"**{vecpg[RATE] / peer[RATE]:.2f}**",
        f"{workload.target:g}",
        phase_microseconds(vecpg, workload),
        f"{vecpg['process_seconds']:.1f} / {peer['process_seconds']:.1f}",
        learns,
    ]


def print_details(peer_name: str, comparisons: list[Comparison]) -> None:
    print_header(
        "workload",
        "vecpg's sampling path",
        "vecpg's cold process, s",
        f"{peer_name}'s settings",
        f"{peer_name} µs/step: collect / update",
    )
    for workload, vecpg, peer, settings, cold, _ in comparisons:
        print_row(
            label(workload),
            vecpg["vectorization"],
            f"{cold['process_seconds']:.1f}" if cold else "-",
            ", ".join(f"{name}={value}" for name, value in settings.items()),
            phase_microseconds(peer, workload),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs of each side")
    parser.add_argument("--quick", action="store_true", help="leave out the cold start")
    parser.add_argument("--rows", type=int, nargs="+", help="only these workloads, from 1")
    parser.add_argument("--peer-python", default=sys.executable, help="the peer's interpreter")
    options = parser.parse_args()
    peer, workloads = SUITES[options.suite]
    print_machine()

    titles = ["workload", "vecpg steps/s", PEER_NAMES[peer], "ratio", "target"]
    titles += ["vecpg µs/step: collect / returns / update", "process: vecpg / peer", "learns"]
    peak_flops = None  # of one core
    if options.suite == "compiled":
        peak_flops = run_side("matmul_peak")["flops"]
        print(f"One core's peak is {peak_flops / 1e9:.0f} GFLOP/s.\n")
        titles.append("of peak")
    print_header(*titles)
    comparisons = []
    for workload in select_rows(workloads, options.rows):
        comparison = compare(peer, workload, options.peer_python, options.repeats, options.quick)
        comparisons.append(comparison)
        cells = summary_cells(comparison)
        if peak_flops:
            flops = comparison.vecpg[RATE] * flops_per_step(workload)
            cells.append(f"{flops / (peak_flops * usable_cores()):.0%}")
        print_row(*cells)
    print()
    print_details(PEER_NAMES[peer], comparisons)


if __name__ == "__main__":
    main()
