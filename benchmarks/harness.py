"""What the benchmarks share: clean processes, timing, the machine's description and tables."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import vecpg
from vecpg.rollout.workers.processes import Processes
from vecpg.system.machine import usable_cores

ROOT = Path(__file__).parent.parent

# These force an older BLAS kernel, which would slow whichever side uses one.
_BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")

Result = dict[str, Any]  # what a side prints as JSON


class FinishedProcess(NamedTuple):
    stdout: str
    seconds: float


def run_python(
    arguments: Sequence[str], python: str = sys.executable, cold: bool = False
) -> FinishedProcess:
    """Run a new interpreter in an empty folder. A `cold` one has to compile vecpg's kernels."""
    environment = {name: value for name, value in os.environ.items() if name not in _BLAS_OVERRIDES}
    environment["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory() as folder:
        if cold:
            environment["NUMBA_CACHE_DIR"] = folder
        started = time.perf_counter()
        process = subprocess.run(
            [python, *arguments], env=environment, cwd=folder, capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{process.stderr}")
    return FinishedProcess(process.stdout, seconds)


def run_side(
    name: str, *arguments: object, python: str = sys.executable, cold: bool = False
) -> Result:
    """Run a module of `benchmarks.sides`, and add the whole process's time to its result."""
    process = run_python(["-m", f"benchmarks.sides.{name}", json.dumps(arguments)], python, cold)
    return json.loads(process.stdout.splitlines()[-1]) | {"process_seconds": process.seconds}


def thread_counts() -> list[int]:
    """The numbers of threads from which a peer gets its fastest."""
    return sorted({1, usable_cores()})


def at_each_thread_count[T](measure: Callable[[], T]) -> list[T]:
    """Measure a peer under each of torch's `thread_counts`, and restore torch's setting."""
    import torch

    before, results = torch.get_num_threads(), []
    try:
        for count in thread_counts():
            torch.set_num_threads(count)
            results.append(measure())
    finally:
        torch.set_num_threads(before)
    return results


def seconds_per_call(function: Callable[[], object], repeats: int = 5) -> float:
    """The median over `repeats` batches of calls, each of 50 ms or more, after one to warm up."""

    def time_batch() -> float:
        calls, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < 0.05 or not calls:
            for _ in range(calls + 1):  # doubling keeps the clock out of a quick function's time
                function()
            calls += calls + 1
        return seconds / calls

    function()
    return statistics.median(time_batch() for _ in range(repeats))


def in_parallel[T](function: Callable[..., T], tasks: Sequence[tuple[Any, ...]]) -> list[T]:
    """Call `function(*task)` for each task, on all cores."""
    with closing(Processes(min(usable_cores(), len(tasks)), function, fork=False)) as processes:
        return list(processes.map(tasks))


@contextmanager
def scratch_trainer(env: Any, **options: Any) -> Iterator[vecpg.Trainer]:
    """A silent trainer whose run folder is thrown away."""
    with (
        tempfile.TemporaryDirectory() as folder,
        vecpg.Trainer(env, run_dir=folder, quiet=True, curves=False, **options) as trainer,
    ):
        yield trainer


def matching(results: list[Result], **wanted: object) -> list[Result]:
    return [row for row in results if all(row[key] == value for key, value in wanted.items())]


def select_rows[T](rows: Sequence[T], numbers: Sequence[int] | None) -> list[T]:
    """The rows with these numbers, counted from 1, or all of them."""
    return [row for number, row in enumerate(rows, 1) if not numbers or number in numbers]


def print_machine() -> None:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "gymnasium", "numba"))
    cpu = names[0] if names else platform.processor()
    print(f"{usable_cores()} cores of {cpu}; Python {platform.python_version()}, {packages}\n")


def three_digits(number: float) -> str:
    """Rounded to three significant digits, without an exponent for thousands."""
    return f"{float(f'{number:.3g}'):,g}"


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table. A shape such as 16x128 gets the docs' times sign."""
    row = "| " + " | ".join(map(str, cells)) + " |"
    print(re.sub(r"( [\d,]+)x(?=\d)", "\\1\N{MULTIPLICATION SIGN}", row), flush=True)
