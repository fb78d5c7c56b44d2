"""The names of a run's files, and recognising a run's folder by them."""

from os import PathLike
from pathlib import Path

CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "summary.json"
CURVES_FILE = "curves.png"
CHECKPOINT_FILE = "checkpoint.npz"
POLICY_FILE = "policy.npz"
BEST_POLICY_FILE = "best_policy.npz"
LOCK_FILE = ".lock"


def policy_file(path: str | PathLike[str]) -> Path:
    """The policy in a run's folder, or else the path itself."""
    return Path(path, POLICY_FILE) if Path(path).is_dir() else Path(path)


def holds_run(path: Path) -> bool:
    """Whether vecpg has started a run here. A config.toml alone could be the user's."""
    traces = (path / name for name in (LOCK_FILE, CHECKPOINT_FILE, METRICS_FILE, POLICY_FILE))
    return (path / CONFIG_FILE).is_file() and any(map(Path.exists, [*traces, *seed_folders(path)]))


def seed_folders(path: Path) -> list[Path]:
    """The folders seed-N of a run of several seeds, in the order of N."""
    suffixes = {folder: folder.name.removeprefix("seed-") for folder in path.glob("seed-*")}
    numbered = [folder for folder in suffixes if suffixes[folder].isdecimal() and folder.is_dir()]
    return sorted(numbered, key=lambda folder: int(suffixes[folder]))
