"""The names of a run's files, and recognising a run's folder by them."""

from pathlib import Path

CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "summary.json"
CURVES_FILE = "curves.png"
CHECKPOINT_FILE = "checkpoint.npz"
POLICY_FILE = "policy.npz"
BEST_POLICY_FILE = "best_policy.npz"
LOCK_FILE = ".lock"


def holds_run(path: Path) -> bool:
    """A config.toml by itself may be a user's own."""
    traces = (path / name for name in (LOCK_FILE, CHECKPOINT_FILE, METRICS_FILE, POLICY_FILE))
    return (path / CONFIG_FILE).is_file() and any(map(Path.exists, [*traces, *seed_folders(path)]))


def seed_folders(path: Path) -> list[Path]:
    """Those inside a run of several seeds."""
    found = (
        folder for folder in path.glob("seed-*") if folder.name[5:].isdecimal() and folder.is_dir()
    )
    return sorted(found, key=lambda folder: int(folder.name[5:]))
