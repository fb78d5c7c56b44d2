"""Whether runs survive kills, keep their memory flat, and log cheaply."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

import vecpg
from benchmarks.harness import print_machine, run_side, scratch_trainer
from benchmarks.workloads import SUITES
from vecpg.runs.folder import last_metrics
from vecpg.system.files import read_archive
from vecpg.system.run_files import CHECKPOINT_FILE, METRICS_FILE

_ROLLOUT_STEPS, _REPORT_STEPS = 1024, 8192


def kills(count: int) -> None:
    """Kill and resume one run `count` times, and check that it loses nothing that it had saved.

    It makes a checkpoint after every update, so most kills land inside a write.
    """
    rng = random.Random(0)
    saved_steps, saved_log = 0, b""
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder, "run")
        flags = (
            f"--resume --checkpoint-seconds 0 --report-steps {_REPORT_STEPS} --quiet --no-curves"
        )
        command = [sys.executable, "-m", "vecpg", "train", "--run-dir", run_dir, *flags.split()]
        for attempt in range(count):
            # Every fifth kill comes as the run opens its folder, and the others in training.
            is_early = attempt % 5 == 4
            with subprocess.Popen([*command, "--total-timesteps", "1e12"]) as process:
                steps_before = _logged_steps(run_dir)
                while process.poll() is None and not (
                    _was_just_opened(run_dir) if is_early else _logged_steps(run_dir) > steps_before
                ):
                    time.sleep(0.001)
                time.sleep(rng.uniform(0, 0.005 if is_early else 0.3))
                _require(process.poll() is None, "the run ended by itself")
                process.kill()
            checkpoint = read_archive(run_dir / CHECKPOINT_FILE).description
            steps, *_ = checkpoint["run"]["counts"]
            log = (run_dir / METRICS_FILE).read_bytes()
            _require(steps >= saved_steps, "the checkpoint is older than the one before")
            _require(log.startswith(saved_log), "saved lines of the log changed")
            saved_steps, saved_log = steps, log[: checkpoint["log_size"]]
            vecpg.load(run_dir)
        total = (saved_steps // _REPORT_STEPS + 2) * _REPORT_STEPS
        subprocess.run([*command, "--total-timesteps", str(total)], check=True)
        lines = [json.loads(line) for line in (run_dir / METRICS_FILE).read_text().splitlines()]
    report_steps = range(_REPORT_STEPS, total + 1, _REPORT_STEPS)
    expected = [(steps, steps // _ROLLOUT_STEPS) for steps in report_steps]
    actual = [(line["steps"], line["gradient_steps"]) for line in lines]
    _require(actual == expected, "the log has missing or repeated lines")
    print(f"{count} kills over {total:,} steps and {len(lines):,} log lines: nothing lost")


def _logged_steps(run_dir: Path) -> float:
    line = last_metrics(run_dir)
    return line["steps"] if line else 0


def _was_just_opened(run_dir: Path) -> bool:
    return time.time() - (run_dir / "config.toml").stat().st_mtime < 0.1


def _require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"Failed: {message}")


def memory(milestones: Sequence[int] = (10**6, 10**7, 5 * 10**7, 10**8)) -> None:
    """Print the resident memory of one run after each of these numbers of steps."""
    options = {"total_timesteps": milestones[-1], "checkpoint_seconds": 1}
    with scratch_trainer("CartPole-v1", **options) as trainer:
        reports = iter(trainer)
        for steps in milestones:
            next(report for report in reports if report.steps >= steps)
            print(f"{steps:>11,} steps: {psutil.Process().memory_info().rss / 2**20:.1f} MiB")


def overhead() -> None:
    """Print the fraction of time outside the three phases, which bounds the cost of logging."""
    _, workloads = SUITES["compiled"]
    fastest = workloads[-1]
    for seconds in (60, 1):
        options = {"checkpoint_seconds": seconds, "total_timesteps": 10**7}
        runs = [run_side("with_vecpg", fastest, options) for _ in range(3)]
        fraction = statistics.median(
            1 - sum(run["seconds_by_phase"].values()) / run["seconds"] for run in runs
        )
        print(f"{fastest.label}, a checkpoint every {seconds} s: {fraction:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "memory", "overhead"])
    parser.add_argument("--kills", type=int, default=50)
    options = parser.parse_args()
    print_machine()
    if options.check == "kills":
        kills(options.kills)
    elif options.check == "memory":
        memory()
    else:
        overhead()


if __name__ == "__main__":
    main()
