"""The run folder: locking it, and writing and reading its log and summary."""

import itertools
import json
import os
import re
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from vecpg.config.options import Config
from vecpg.config.toml_file import write_options
from vecpg.errors import InputError
from vecpg.system.files import (
    FORMAT_VERSION,
    JsonObject,
    are_finite_numbers,
    atomic_write,
    reporting_write_errors,
    require_valid,
)
from vecpg.system.run_files import (
    BEST_POLICY_FILE,
    CONFIG_FILE,
    LOCK_FILE,
    METRICS_FILE,
    SUMMARY_FILE,
    holds_run,
    seed_folders,
)

_LOCK_TIMEOUT = 3  # seconds; a process that was just killed may have workers that are still saving
_TAIL_BYTES = 1 << 16  # enough for two lines of metrics


class RunFolder:
    """A run's folder, locked for this process. It must be unused, unless `config.resume` is set.

    Attributes:
        path: The absolute path, as an env may change the working folder.
        display_path: The path as the user gave it, for messages.
        is_new: Whether it holds nothing trained yet, so that `abandon` may remove it.
        log_size: The length in bytes that this process has left the log at.
    """

    def __init__(self, name: str, config: Config) -> None:
        from filelock import FileLock

        with _blaming_run_dir():
            path = Path(config.run_dir or _new_folder(name, config)).expanduser()
            path.mkdir(parents=True, exist_ok=True)
        self.display_path, self.path = path, path.absolute()
        self._lock = FileLock(self.path / LOCK_FILE, _LOCK_TIMEOUT, thread_local=False)
        self._log_file: FileIO | None = None
        self.log_size = 0
        _check_folder(path, config)  # so that a refused folder is not left with a lock file
        self.lock()
        self.is_new = _check_folder(path, config)  # again, now that no other process can write

    def lock(self) -> None:
        """Take the lock. The system releases it when the process ends, however that happens."""
        with _blaming_run_dir():
            try:
                if not self._lock.is_locked:
                    self._lock.acquire()
            except TimeoutError:
                raise InputError(
                    f"another process is writing {self.display_path}. Stop that one, or choose "
                    "another --run-dir."
                ) from None

    def unlock(self) -> None:
        if self._log_file:
            self._log_file.close()
        self._log_file = None
        self._lock.release()

    def write_config(self, options: Mapping[str, object]) -> None:
        write_options(self.path / CONFIG_FILE, options)

    def log_size_on_disk(self) -> int:
        path = self.path / METRICS_FILE
        return path.stat().st_size if path.exists() else 0

    def truncate_log(self, size: int) -> None:
        """Truncate the log to the `size` that a checkpoint recorded, and remove any summary."""
        path = self.path / METRICS_FILE
        with reporting_write_errors(self.path):
            if self.log_size_on_disk() < size:
                warnings.warn(f"{path} was cut short, so the log will have a gap", stacklevel=1)
                size = path.read_bytes().rfind(b"\n") + 1 if path.exists() else 0
            (self.path / SUMMARY_FILE).unlink(missing_ok=True)
            if self.log_size_on_disk() > size:
                os.truncate(path, size)
        self.log_size = size
        self.is_new = False

    def log(self, metrics: dict[str, float]) -> None:
        line = memoryview(json.dumps(metrics).encode() + b"\n")
        with reporting_write_errors(self.path / METRICS_FILE):
            if not self._log_file:
                self._log_file = FileIO(self.path / METRICS_FILE, "ab")
                weakref.finalize(self, self._log_file.close)
            try:
                written = 0
                while written < len(line):
                    written += self._log_file.write(line[written:])
            except OSError:
                self._log_file.truncate(self.log_size)  # no torn line on a full disk
                raise
        self.log_size += len(line)

    def sync_log(self) -> None:
        if self._log_file:
            with reporting_write_errors(self.path / METRICS_FILE):
                os.fsync(self._log_file.fileno())

    def write_summary(self, summary: Mapping[str, object]) -> None:
        with atomic_write(self.path / SUMMARY_FILE) as file:
            text = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2)
            file.write(text.encode() + b"\n")

    def abandon(self) -> None:
        """Unlock the folder, and remove it if this run made it and trained nothing in it."""
        self.unlock()
        if not self.is_new or seed_folders(self.path):
            return
        for name in (CONFIG_FILE, LOCK_FILE):
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):  # it is the working folder, say
            self.path.rmdir()


def _check_folder(path: Path, config: Config) -> bool:
    """Require a run to resume or an unused folder, and return whether it is unused."""
    if config.resume and holds_run(path):
        return False
    require_unused(path)
    return True


def require_unused(path: Path) -> None:
    leftovers = {LOCK_FILE, f".{CONFIG_FILE}.draft"}  # of a run that was killed as it began
    if path.exists() and (not path.is_dir() or {*os.listdir(path)} - leftovers):
        remedy = ", or go on with this run with --resume" if holds_run(path) else ""
        raise InputError(
            f"{path} already exists and is not an empty folder; vecpg never overwrites a run. "
            f"Choose another --run-dir{remedy}."
        )


def stored_policy(path: Path, best: bool) -> Path:
    """What `load` takes for the last or the best policy of the run at `path`."""
    if seeds := seed_folders(path):
        raise InputError(f"{path} holds several seeds. Name one of them, such as {seeds[0]}.")
    if best and not (path / BEST_POLICY_FILE).is_file():
        raise InputError(f"{path} has no best policy. A run keeps one when it has --eval-every.")
    return path / BEST_POLICY_FILE if best else path


def read_summary(folder: Path) -> JsonObject:
    """The run's summary, which is empty while the run is going on."""
    path = folder / SUMMARY_FILE
    with _reading(path):
        summary = dict(json.loads(path.read_bytes())) if path.exists() else {}
        eval_return = summary.get("eval_return")
        require_valid(are_finite_numbers(summary.get("steps", 0)), "its steps")
        require_valid(eval_return is None or are_finite_numbers(eval_return), "its eval_return")
    return summary


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """Every complete line of the run's log."""
    path = folder / METRICS_FILE
    with _reading(path), suppress(FileNotFoundError), path.open("rb") as file:
        return list(_parse_lines(file))
    return []


def last_metrics(folder: Path) -> dict[str, float] | None:
    """The last complete line of the log, if there is one. It reads only the end of the file."""
    with suppress(FileNotFoundError, ValueError), (folder / METRICS_FILE).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL_BYTES, 0))
        if lines := list(_parse_lines(file.readlines()[-2:])):
            return lines[-1]
    return None


def _parse_lines(lines: Iterable[bytes]) -> Iterator[dict[str, float]]:
    for line in filter(bytes.strip, lines):
        try:
            metrics = dict(json.loads(line))
        except ValueError:
            if line.endswith(b"\n"):
                raise
            continue  # a last line may be half written
        require_valid("steps" in metrics and "seconds" in metrics, "a line")
        require_valid(all(type(value) in (int, float) for value in metrics.values()), "a line")
        yield metrics


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


@contextmanager
def _blaming_run_dir() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write the run: {error}. Choose another --run-dir.") from error


def _new_folder(name: str, config: Config) -> Path:
    """Make runs/NAME-ALGO-TIME, with a number after it if that is taken."""
    stem = re.sub(r"[^\w.-]", "_", f"{name}-{config.algo}-{time.strftime('%Y%m%d-%H%M%S')}")
    Path("runs").mkdir(exist_ok=True)
    path, suffixes = Path("runs", stem), itertools.count(2)
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = Path("runs", f"{stem}-{next(suffixes)}")
