"""Finding runs, grouping the seeds of each experiment, and labelling the groups."""

from collections.abc import Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from vecpg.config.defaults import resolve
from vecpg.config.options import OPTIONS
from vecpg.config.toml_file import read_options, unstored_in
from vecpg.errors import InputError
from vecpg.runs.folder import read_summary
from vecpg.system.files import JsonObject, read_archive, reporting_damage
from vecpg.system.run_files import CHECKPOINT_FILE, METRICS_FILE, POLICY_FILE

Settings = dict[str, object]

# Seeds of one experiment may differ in these. They separate runs only if a seed occurs twice.
_INCIDENTAL = (
    "cores",
    "num_workers",
    "report_steps",
    "preset",
    "eval_episodes",
    "checkpoint_seconds",
    "tensorboard",
)
# Their defaults follow an env's spaces or time limit, which a run's options do not record.
_FOLLOW_THE_ENV = (
    "critic_minibatches",
    "num_minibatches",
    "critic_epochs",
    "update_epochs",
    "ent_fraction",
    "final_ent_coef",
    "min_std",
    "initial_std",
    "critic_learning_rate",
    "target_kl",
    "gae_lambda",
    "ent_coef",
    "hidden_sizes",
    "num_steps",
    "gamma",
)
# All options, starting with those that other defaults depend on.
_OPTION_ORDER = list(dict.fromkeys(["algo", "num_envs", "whole_episodes", *OPTIONS]))


class Run(NamedTuple):
    folder: Path
    options: Settings
    summary: JsonObject  # empty while the run is going on
    search_path: Path  # the argument of `plot` that it was found under
    user_code: tuple[str, ...]  # what the user's code supplied or did, such as "encoder"

    @property
    def settings(self) -> Settings:
        """What tells this run's experiment from others: its options, `env`, `code` and `folder`."""
        env = self.options.get("env_id") or str(self.summary.get("env", "env"))
        settings = {"env": env, "code": self.user_code, **self.options}
        # Files cannot tell one Python object from another, so such runs are told apart by folder.
        has_objects = any(map(unstored_in, self.options.values()))
        if has_objects or self.user_code or "env_id" not in self.options:
            settings["folder"] = self.search_path
        return settings


def find_runs(paths: Iterable[str | PathLike[str]]) -> list[Run]:
    """The runs in, or anywhere below, these folders. Each is listed once."""
    found: dict[Path, tuple[Path, Path]] = {}
    for path in map(Path, paths):
        # Shorter paths first, so that seed-2 comes before seed-10.
        logs = sorted(path.rglob(METRICS_FILE), key=lambda log: (len(str(log)), log))
        if not logs:
            raise InputError(f"there is no run in {path}: it has no {METRICS_FILE}")
        found |= {log.parent.resolve(): (log.parent, path) for log in logs}
    return [
        Run(folder, read_options(folder), read_summary(folder), path, _user_code(folder))
        for folder, path in found.values()
    ]


def group_runs(runs: list[Run]) -> tuple[dict[str, list[Run]], str]:
    """Group the runs that differ only in their seed.

    Returns the groups by label, and a title with the env and the algorithm if all share them.
    """
    groups = []
    for group in _split(runs, ignoring=["seed", *_INCIDENTAL]):
        has_repeated_seed = len({run.options.get("seed") for run in group}) < len(group)
        groups += _split(group, ignoring=["seed"]) if has_repeated_seed else [group]
    first_runs = [group[0] for group in groups]
    differing = _differing_settings(first_runs)
    title = ", ".join(
        str(first_runs[0].settings.get(name)) for name in ("env", "algo") if name not in differing
    )

    labelled: dict[str, list[Run]] = {}
    for label, group in zip(_labels(first_runs, differing), groups, strict=True):
        label, seeds = label or title, set()
        for run in group:
            seed = run.options.get("seed")
            # A repeated seed is no independent sample, so it gets a curve to itself.
            key = f"{label} ({run.folder})" if seed in seeds else label
            labelled.setdefault(key, []).append(run)
            seeds.add(seed)
    return labelled, title


def _user_code(folder: Path) -> tuple[str, ...]:
    for file in (folder / CHECKPOINT_FILE, folder / POLICY_FILE):
        with suppress(InputError), reporting_damage(file):  # a plot needs neither file
            description = read_archive(file, with_arrays=False).description
            env = description.get("env", {})
            uses = {
                "extra_loss": description.get("learner", {}).get("extra_loss"),
                "eval_env": env.get("eval_env"),
                "changes to the envs": env.get("attributes") or env.get("calls"),
            }
            return (*map(str, description["own_modules"]), *(name for name in uses if uses[name]))
    return ()


def _split(runs: list[Run], ignoring: list[str]) -> list[list[Run]]:
    """Group the runs whose other settings are equal. Settings hold dicts, so cannot be hashed."""
    keys: list[Settings] = []
    groups: list[list[Run]] = []
    for run in runs:
        key = {name: value for name, value in run.settings.items() if name not in ignoring}
        if key not in keys:
            keys.append(key)
            groups.append([])
        groups[keys.index(key)].append(run)
    return groups


def _differing_settings(runs: list[Run]) -> list[str]:
    first, *others = (run.settings for run in runs)
    return [
        name
        for name in ["env", "code", *_OPTION_ORDER]
        if name not in ("seed", "env_id")  # `env` stands for the id
        and any(other.get(name) != first.get(name) for other in others)
    ]


def _labels(runs: list[Run], differing: list[str]) -> list[str]:
    """A label for each run. It names as few of the differing settings as tell all runs apart."""
    explicit = {"env", "code", *(name for run in runs for name in _explicit_options(run.options))}
    short = [name for name in differing if name in explicit and name not in _INCIDENTAL]
    if {"env", "algo", "max_episode_steps"}.intersection(short):
        for name in _FOLLOW_THE_ENV:
            if _tells_apart(fewer := [other for other in short if other != name], runs):
                short = fewer
    names = next(
        (names for names in (short, differing) if _tells_apart(names, runs)), [*differing, "folder"]
    )
    return [_label(run.settings, names) for run in runs]


def _tells_apart(names: list[str], runs: list[Run]) -> bool:
    return len({_label(run.settings, names) for run in runs}) == len(runs)


def _explicit_options(options: Settings) -> Settings:
    """The options that a user or a preset set, without the defaults that follow from those."""
    explicit: Settings = {}
    defaults = resolve({"preset": False})
    method = {"preset": False, "algo": options.get("algo")}  # other options must not imply another
    for name in _OPTION_ORDER:
        if name in options and options[name] != getattr(defaults, name):
            explicit[name] = options[name]
            defaults = resolve(explicit | method)
    return explicit


def _label(settings: Settings, names: list[str]) -> str:
    return ", ".join(_format_setting(name, settings[name]) for name in names if name in settings)


def _format_setting(name: str, value: object) -> str:
    if name in ("env", "algo", "folder"):
        return str(value)
    if isinstance(value, dict):
        kwargs = " ".join(f"{key}={value[key]}" for key in value) or "no kwargs"
        return f"eval {kwargs}" if name.startswith("eval") else kwargs
    if isinstance(value, tuple):
        if name == "code":
            return f"own {' '.join(value)}" if value else "no own code"
        value = "x".join(map(str, value)) or "none"
    return f"{name.replace('_', '-')}={value}"
