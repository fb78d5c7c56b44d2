"""Training throughput beside a peer, on the same work: Stable-Baselines3 or Rejax."""

import argparse
import math
import sys
from functools import partial
from typing import Any

from benchmarks.harness import median_by, print_header, print_machine, print_row, run_side
from benchmarks.workloads import SUITES, Workload
from vecpg.system.machine import usable_cores

RATE = "steps_per_second"


def best_settings(peer: str, workload: Workload, python: str) -> dict[str, Any]:
    """The peer's fastest thread count and vector env, by a short trial of each."""
    choices = [{"threads": threads} for threads in sorted({1, usable_cores()})]
    if peer == "sb3":
        kinds = [False, True] if workload.vectorization in ("workers", "auto") else [False]
        choices = [choice | {"subprocesses": kind} for choice in choices for kind in kinds]
    trial = workload._replace(rollouts=max(workload.rollouts // 4, 1))
    return max(choices, key=lambda c: run_side(f"with_{peer}", trial, c, python=python)[RATE])


def compare(
    peer: str, workload: Workload, python: str, repeats: int, quick: bool
) -> dict[str, Any]:
    settings = best_settings(peer, workload, python)
    ours = partial(run_side, "with_vecpg", workload)
    longer = {"total_timesteps": workload.steps_to_learn, "eval_episodes": 100}
    learning = ours(longer) if workload.steps_to_learn else None
    pairs = [
        (ours({}), run_side(f"with_{peer}", workload, settings, python=python))
        for _ in range(repeats)
    ]
    own, theirs = (median_by(RATE, results) for results in zip(*pairs, strict=True))
    cold = {"process_seconds": math.nan} if quick else ours({}, cold=True)
    return {"own": own, "theirs": theirs, "settings": settings, "cold": cold, "learning": learning}


def phases(result: dict[str, Any], workload: Workload) -> str:
    """Microseconds per env step."""
    seconds = result.get("seconds_by_phase", {})
    names = [name for name in ("collect", "returns", "update") if name in seconds]
    return " / ".join(f"{1e6 * seconds[name] / workload.steps:.3g}" for name in names) or "-"


def share_of_limit(workload: Workload, rate: float, peak: float) -> float:
    """A step needs 1 + 3 x epochs forward passes of both networks."""
    import gymnasium as gym

    env, width = gym.make(workload.env_id), workload.width
    inputs, outputs = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
    flops = 2 * width * (2 * (inputs + width) + outputs + 1) * (1 + 3 * workload.shape[2])
    return rate * flops / (peak * usable_cores())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs of each side")
    parser.add_argument("--quick", action="store_true", help="leave out the cold start")
    parser.add_argument("--rows", type=int, nargs="+", help="only these workloads, from 1")
    parser.add_argument("--peer-python", default=sys.executable, help="the peer's interpreter")
    options = parser.parse_args()
    peer, workloads = SUITES[options.suite]
    workloads = [w for row, w in enumerate(workloads, 1) if row in (options.rows or [row])]

    print_machine()
    print_header("workload", "vecpg steps/s", f"{peer} steps/s", "ratio", "target", "learns")
    results = []
    for workload in workloads:
        results.append(
            result := compare(peer, workload, options.peer_python, options.repeats, options.quick)
        )
        own, theirs, learning = result["own"][RATE], result["theirs"][RATE], result["learning"]
        learned = "-"
        if learning:
            learned = f"{learning['first_return']:,.4g} to {learning['eval_return']:,.4g}"
            learned += f" in {workload.steps_to_learn / 1e6:g}M"
        ratios = f"{own / theirs:.2f}", f"{workload.target:g}"
        print_row(workload.label, f"{own:,.0f}", f"{theirs:,.0f}", *ratios, learned)

    print()
    peak = run_side("matmul_peak")["flops"]
    print_header(
        "workload",
        "vecpg µs/step: collect / returns / update",
        f"{peer}: collect / update",
        f"process s: vecpg warm / cold / {peer}",
        f"{peer} at its best",
        f"share of {peak / 1e9:.0f} GFLOP/s a core",
    )
    for workload, result in zip(workloads, results, strict=True):
        whole = [result[side]["process_seconds"] for side in ("own", "cold", "theirs")]
        threads, apart = result["settings"]["threads"], result["settings"].get("subprocesses")
        print_row(
            workload.label,
            phases(result["own"], workload),
            phases(result["theirs"], workload),
            " / ".join(f"{seconds:.1f}".replace("nan", "-") for seconds in whole),
            f"{threads} thread{'s' * (threads > 1)}{', SubprocVecEnv' if apart else ''}",
            f"{share_of_limit(workload, result['own'][RATE], peak):.0%}"
            if peer == "rejax"
            else "-",
        )


if __name__ == "__main__":
    main()
