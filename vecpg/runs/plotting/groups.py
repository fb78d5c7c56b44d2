"""Finding runs, merging those that differ only in their seed, and labelling what is left."""

from collections.abc import Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from vecpg.config.defaults import resolve
from vecpg.config.options import OPTIONS
from vecpg.config.toml_file import read_options, unstored_in
from vecpg.errors import InputError
from vecpg.runs.folder import read_summary
from vecpg.system.files import damage_in, read_archive
from vecpg.system.run_files import CHECKPOINT_FILE, METRICS_FILE, POLICY_FILE

# Separate jobs of one experiment may differ in these. They split runs only if seeds repeat.
_INCIDENTAL = (
    "cores",
    "num_workers",
    "auto_sampling",
    "report_steps",
    "preset",
    "eval_episodes",
    "checkpoint_seconds",
    "tensorboard",
)
# Defaults that depend on other options come after them.
_ORDER = list(dict.fromkeys(["algo", "num_envs", "whole_episodes", *OPTIONS]))


class Run(NamedTuple):
    folder: Path
    options: dict[str, Any]
    summary: dict[str, Any]  # empty while the run is going on
    given: Path  # the folder that it was found in
    code: tuple[str, ...]  # what the user's own code supplied or did

    @property
    def is_fully_named(self) -> bool:
        """Whether its files tell what it ran. They do not tell one Python object from another."""
        has_objects = any(map(unstored_in, self.options.values()))
        return "env_id" in self.options and not (self.code or has_objects)


def find_runs(paths: Iterable[str | PathLike[str]]) -> list[Run]:
    """The runs in, or anywhere below, these folders."""
    folders: dict[Path, tuple[Path, Path]] = {}
    for path in map(Path, paths):
        found = sorted(path.rglob(METRICS_FILE), key=lambda file: (len(str(file)), file))
        if not found:
            raise InputError(f"there is no run in {path}: it has no {METRICS_FILE}")
        folders |= {file.parent.resolve(): (file.parent, path) for file in found}
    return [
        Run(folder, read_options(folder), read_summary(folder), given, _users_code(folder))
        for folder, given in folders.values()
    ]


def _users_code(folder: Path) -> tuple[str, ...]:
    for file in (folder / CHECKPOINT_FILE, folder / POLICY_FILE):
        with suppress(InputError), damage_in(file):  # a plot needs neither file
            description = read_archive(file, with_arrays=False).description
            env = description.get("env", {})
            others = {
                "extra_loss": description.get("learner", {}).get("extra_loss"),
                "eval_env": env.get("eval_env"),
                "changes to the envs": env.get("attributes") or env.get("calls"),
            }
            return (*map(str, description["own_modules"]), *filter(others.get, others))
    return ()


def grouped(runs: list[Run]) -> tuple[dict[str, list[Run]], str]:
    """The runs by label, and a title made of the env and the algorithm where all share them."""
    groups = []
    for group in _split(runs, ["seed", *_INCIDENTAL]):
        repeats = len({run.options.get("seed") for run in group}) < len(group)
        groups += _split(group, ["seed"]) if repeats else [group]
    settings = [_settings(group[0]) for group in groups]
    chosen = {"env", "code", *(name for group in groups for name in _chosen(group[0].options))}
    differing = [name for name in ["env", "code", *_ORDER] if _differs(name, settings)]
    shown = [name for name in differing if name in chosen - {"seed", "env_id", *_INCIDENTAL}]
    if len({_label(own, shown) for own in settings}) < len(groups):
        shown = [name for name in differing if name not in ("seed", "env_id", "auto_sampling")]
    if len({_label(own, shown) for own in settings}) < len(groups):
        shown.append("folder")

    title = ", ".join(str(settings[0].get(n)) for n in ("env", "algo") if n not in differing)
    labelled: dict[str, list[Run]] = {}
    for own, group in zip(settings, groups, strict=True):
        label, seeds = _label(own, shown) or title, set()
        for run in group:  # the same seed twice is no second sample
            repeated = run.options.get("seed") in seeds
            labelled.setdefault(f"{label} ({run.folder})" if repeated else label, []).append(run)
            seeds.add(run.options.get("seed"))
    return labelled, title


def _settings(run: Run) -> dict[str, Any]:
    env = run.options.get("env_id") or str(run.summary.get("env", "env"))
    settings = {"env": env, "code": run.code, **run.options}
    return settings if run.is_fully_named else settings | {"folder": run.given}


def _split(runs: list[Run], ignored: list[str]) -> list[list[Run]]:
    groups: list[tuple[dict[str, Any], list[Run]]] = []
    for run in runs:
        key = {name: value for name, value in _settings(run).items() if name not in ignored}
        if (group := next((members for own, members in groups if own == key), None)) is None:
            groups.append((key, group := []))
        group.append(run)
    return [members for _, members in groups]


def _chosen(options: dict[str, Any]) -> dict[str, Any]:
    """The options that a user or a preset set, and not those that follow from them."""
    chosen: dict[str, Any] = {}
    defaults = resolve({"preset": False})
    for name in _ORDER:
        if name in options and options[name] != getattr(defaults, name):
            chosen[name] = options[name]
            defaults = resolve(chosen | {"preset": False})
    return chosen


def _differs(name: str, settings: list[dict[str, Any]]) -> bool:
    return any(own.get(name) != settings[0].get(name) for own in settings)


def _label(settings: dict[str, Any], names: list[str]) -> str:
    def shown(name: str, value: Any) -> str:
        if name in ("env", "algo", "folder"):
            return str(value)
        if name == "code":
            return f"own {' '.join(value)}" if value else "no own code"
        if isinstance(value, dict):
            prefix = "eval " * name.startswith("eval")
            return prefix + (" ".join(f"{key}={value[key]}" for key in value) or "no kwargs")
        text = "x".join(map(str, value)) or "none" if isinstance(value, tuple) else value
        return f"{name.replace('_', '-')}={text}"

    return ", ".join(shown(name, settings[name]) for name in names if name in settings)
