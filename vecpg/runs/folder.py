"""The run folder: claiming it, its log and its summary."""

import itertools
import json
import os
import re
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from vecpg.config.options import Config
from vecpg.config.toml_file import write_options
from vecpg.errors import InputError
from vecpg.system.files import FORMAT_VERSION, are_numbers, replacing, require, writing
from vecpg.system.run_files import (
    BEST_POLICY_FILE,
    CONFIG_FILE,
    LOCK_FILE,
    METRICS_FILE,
    SUMMARY_FILE,
    holds_run,
    seed_folders,
)

_SECONDS_FOR_LOCK = 3  # a process that was just killed may have workers that are still saving
_LONGEST_LINES = 1 << 16  # bytes; enough for two lines of metrics


class RunFolder:
    """Claims a folder for this process. Without `config.resume`, only an unused one."""

    def __init__(self, name: str, config: Config) -> None:
        from filelock import FileLock

        with _claiming():
            given = config.run_dir
            path = Path(given).expanduser() if given else _new_folder(name, config)
            path.mkdir(parents=True, exist_ok=True)
        self.shown_path, self.path = path, path.absolute()  # an env may change the working folder
        self._lock = FileLock(self.path / LOCK_FILE, _SECONDS_FOR_LOCK, thread_local=False)
        self._metrics: FileIO | None = None
        self.log_size = 0
        for _ in range(2):  # before the lock leaves a trace, and once no one else can write
            self.is_new = not (config.resume and holds_run(path))
            if self.is_new:
                require_unused(path)
            self.lock()

    def lock(self) -> None:
        """The system lets go of it when the process ends, however that happens."""
        with _claiming():
            try:
                if not self._lock.is_locked:
                    self._lock.acquire()
            except TimeoutError:
                raise InputError(
                    f"another process is writing {self.shown_path}. Stop that one, or choose "
                    "another --run-dir."
                ) from None

    def unlock(self) -> None:
        if self._metrics:
            self._metrics.close()
        self._metrics = None
        self._lock.release()

    def write_config(self, options: Mapping[str, Any]) -> None:
        write_options(self.path / CONFIG_FILE, options)

    def size_of_log(self) -> int:
        path = self.path / METRICS_FILE
        return path.stat().st_size if path.exists() else 0

    def cut_log(self, size: int) -> None:
        """Drop what was logged after a checkpoint, and the summary of an earlier end."""
        path = self.path / METRICS_FILE
        with writing(self.path):
            if self.size_of_log() < size:
                warnings.warn(f"{path} was cut short, so the log will have a gap", stacklevel=1)
                size = path.read_bytes().rfind(b"\n") + 1 if path.exists() else 0
            (self.path / SUMMARY_FILE).unlink(missing_ok=True)
            if self.size_of_log() > size:
                os.truncate(path, size)
        self.log_size, self.is_new = size, False

    def log(self, metrics: dict[str, float]) -> None:
        line = memoryview(json.dumps(metrics).encode() + b"\n")
        with writing(self.path / METRICS_FILE):
            if not self._metrics:
                self._metrics = FileIO(self.path / METRICS_FILE, "ab")
                weakref.finalize(self, self._metrics.close)
            try:
                written = 0
                while written < len(line):
                    written += self._metrics.write(line[written:])
            except OSError:
                self._metrics.truncate(self.log_size)  # no torn line on a full disk
                raise
        self.log_size += len(line)

    def sync_log(self) -> None:
        if self._metrics:
            with writing(self.path / METRICS_FILE):
                os.fsync(self._metrics.fileno())

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.path / SUMMARY_FILE) as file:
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


def require_unused(path: Path) -> None:
    leftovers = {LOCK_FILE, f".{CONFIG_FILE}.draft"}  # of a run that was killed as it began
    if path.exists() and (not path.is_dir() or {*os.listdir(path)} - leftovers):
        remedy = ", or go on with this run with --resume" * holds_run(path)
        raise InputError(
            f"{path} already exists and is not an empty folder; vecpg never overwrites a run. "
            f"Choose another --run-dir{remedy}."
        )


def stored_policy(path: Path, best: bool) -> Path:
    if seeds := seed_folders(path):
        raise InputError(f"{path} holds several seeds. Name one of them, such as {seeds[0]}.")
    if best and not (path / BEST_POLICY_FILE).is_file():
        raise InputError(f"{path} has no best policy. A run keeps one when it has --eval-every.")
    return path / BEST_POLICY_FILE if best else path


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty while the run is going on."""
    path = folder / SUMMARY_FILE
    with _reading(path):
        summary = dict(json.loads(path.read_bytes())) if path.exists() else {}
        reached = summary.get("eval_return")
        require(are_numbers(summary.get("steps", 0), 0 if reached is None else reached), "a field")
    return summary


def read_metrics(folder: Path) -> list[dict[str, float]]:
    path = folder / METRICS_FILE
    with _reading(path), suppress(FileNotFoundError), path.open("rb") as file:
        return list(_parsed(file))
    return []


def last_metrics(folder: Path) -> dict[str, float] | None:
    """The latest line of a run that may be going on."""
    with suppress(FileNotFoundError, ValueError), (folder / METRICS_FILE).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_LINES, 0))
        return [None, *_parsed(file.readlines()[-2:])][-1]
    return None


def _parsed(lines: Any) -> Iterator[dict[str, float]]:
    for line in filter(bytes.strip, lines):
        try:
            metrics = dict(json.loads(line))
        except ValueError:
            if line.endswith(b"\n"):
                raise
            continue  # a last line may be half written
        is_sound = {"steps", "seconds"} <= metrics.keys() and {*map(type, metrics.values())} <= {
            int,
            float,
        }
        require(is_sound, "a line")
        yield metrics


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


@contextmanager
def _claiming() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write the run: {error}. Choose another --run-dir.") from error


def _new_folder(name: str, config: Config) -> Path:
    stem = re.sub(r"[^\w.-]", "_", f"{name}-{config.algo}-{time.strftime('%Y%m%d-%H%M%S')}")
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path
