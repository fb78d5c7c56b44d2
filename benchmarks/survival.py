"""Whether runs survive kills, keep their memory flat, and log cheaply."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import vecpg
from benchmarks.harness import print_machine, run_side, scratch_trainer
from benchmarks.workloads import SUITES
from vecpg.runs.folder import last_metrics
from vecpg.system.files import read_archive
from vecpg.system.run_files import CHECKPOINT_FILE, METRICS_FILE

_ROLLOUT, _REPORT = 2048, 8192


def kills(count: int) -> None:
    """With a checkpoint after every update, most kills land inside a write."""
    chance, saved, log = random.Random(0), 0, b""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        flags = f"--resume --checkpoint-seconds 0 --report-steps {_REPORT} --quiet --no-curves"
        command = [sys.executable, "-m", "vecpg", "train", "--run-dir", run, *flags.split()]
        for attempt in range(count):
            with subprocess.Popen([*command, "--total-timesteps", "1e12"]) as process:
                before = last_metrics(run)
                # Every fifth kill comes as the run opens its folder, and the others in training.
                while process.poll() is None and not _has_begun(run, before, attempt % 5 == 4):
                    time.sleep(0.001)
                time.sleep(chance.uniform(0, 0.005 if attempt % 5 == 4 else 0.3))
                _require(process.poll() is None, "the run ended by itself")
                process.kill()
            description = read_archive(run / CHECKPOINT_FILE).description
            _require(description["run"]["counts"][0] >= saved, "the checkpoint went back")
            _require((run / METRICS_FILE).read_bytes().startswith(log), "saved lines changed")
            saved = description["run"]["counts"][0]
            log = (run / METRICS_FILE).read_bytes()[: description["log_size"]]
            vecpg.load(run)
        total = (saved // _REPORT + 2) * _REPORT
        subprocess.run([*command, "--total-timesteps", str(total)], check=True)
        lines = [json.loads(line) for line in (run / METRICS_FILE).read_text().splitlines()]
    expected = [(steps, steps // _ROLLOUT) for steps in range(_REPORT, total + 1, _REPORT)]
    _require([(own["steps"], own["gradient_steps"]) for own in lines] == expected, "a broken log")
    print(f"{count} kills over {total:,} steps and {len(lines):,} log lines: nothing lost")


def _has_begun(run: Path, before: dict[str, float] | None, early: bool) -> bool:
    if early:
        return time.time() - (run / "config.toml").stat().st_mtime < 0.1
    return (last_metrics(run) or {"steps": 0})["steps"] > (before or {"steps": 0})["steps"]


def _require(holds: bool, fault: str) -> None:
    if not holds:
        sys.exit(f"Failed: {fault}")


def memory() -> None:
    process, marks = psutil.Process(), [1, 10, 50, 100]
    with scratch_trainer("CartPole-v1", total_timesteps=10**8, checkpoint_seconds=1) as trainer:
        for report in trainer:
            if marks and report.steps >= marks[0] * 10**6:
                print(f"{marks.pop(0):>4}M steps: {process.memory_info().rss / 2**20:.1f} MiB")


def overhead() -> None:
    """The time outside the three phases bounds what logging and checkpoints cost."""
    fastest = SUITES["compiled"][1][-1]
    for seconds in (60, 1):
        options = {"checkpoint_seconds": seconds, "total_timesteps": 10**7}
        runs = [run_side("with_vecpg", fastest, options) for _ in range(3)]
        shares = [1 - sum(run["seconds_by_phase"].values()) / run["seconds"] for run in runs]
        print(f"{fastest.label}, a checkpoint every {seconds} s: {statistics.median(shares):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "memory", "overhead"])
    parser.add_argument("--kills", type=int, default=50)
    options = parser.parse_args()
    print_machine()
    {"kills": lambda: kills(options.kills), "memory": memory, "overhead": overhead}[options.check]()


if __name__ == "__main__":
    main()
