"""What the benchmarks share: clean processes, the machine's description and tables."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import vecpg
from vecpg.rollout.workers.processes import Processes
from vecpg.system.machine import usable_cores

ROOT = Path(__file__).parent.parent

# These force an older BLAS kernel, which would slow whichever side uses one.
_CLEARED = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def run_python(
    arguments: Sequence[str], python: str = sys.executable, cold: bool = False
) -> tuple[str, float]:
    """A new process's output and wall time. A `cold` one has to compile vecpg's kernels."""
    variables = {name: value for name, value in os.environ.items() if name not in _CLEARED}
    with tempfile.TemporaryDirectory() as folder:
        variables |= {"PYTHONPATH": str(ROOT)} | ({"NUMBA_CACHE_DIR": folder} if cold else {})
        started = time.perf_counter()
        result = subprocess.run(
            [python, *arguments], env=variables, cwd=folder, capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{result.stderr}")
    return result.stdout, seconds


def run_side(
    name: str, *arguments: Any, python: str = sys.executable, cold: bool = False
) -> dict[str, Any]:
    """Run a module of `benchmarks.sides`, and add the whole process's time to its result."""
    output, seconds = run_python(
        ["-m", f"benchmarks.sides.{name}", json.dumps(arguments)], python, cold
    )
    return json.loads(output.splitlines()[-1]) | {"process_seconds": seconds}


def median_by(key: str, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return sorted(results, key=lambda result: result[key])[len(results) // 2]


def print_machine() -> None:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "gymnasium", "numba"))
    cpu = names[0] if names else platform.processor()
    print(f"{usable_cores()} cores of {cpu}; Python {platform.python_version()}, {packages}\n")


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def in_parallel(function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]]) -> list[Any]:
    """`function(*task)` for each task, on all cores."""
    with closing(Processes(min(usable_cores(), len(tasks)), function, fork=False)) as processes:
        return list(processes.map(tasks))


@contextmanager
def scratch_trainer(env: Any, **options: Any) -> Iterator["vecpg.Trainer"]:
    """A silent trainer whose run folder is thrown away."""
    with (
        tempfile.TemporaryDirectory() as folder,
        vecpg.Trainer(env, run_dir=folder, quiet=True, curves=False, **options) as trainer,
    ):
        yield trainer
