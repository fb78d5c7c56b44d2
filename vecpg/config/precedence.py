"""Merging a run's options: those of a stored run, then a config file's, then the caller's."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vecpg.config.algorithms import ALGORITHMS, algorithms_taking
from vecpg.config.options import OPTIONS, POLICY_OPTIONS, Role, check_options, flag, options_with
from vecpg.config.origins import Origin, Settings
from vecpg.config.toml_file import Unstored, read_options, require_stored, unstored_in
from vecpg.errors import InputError
from vecpg.system.distributed import ProcessGroup, local_rank
from vecpg.system.files import read_archive, reporting_damage
from vecpg.system.gpus import gpu_count
from vecpg.system.machine import usable_cores
from vecpg.system.run_files import CONFIG_FILE, holds_run, policy_file, seed_folders

DEFAULT_ENV = "CartPole-v1"

_STEP_OPTIONS = {"algo", "learning_rate", "target_kl"}  # `auto` chooses the optimiser by these


class FromPython(NamedTuple):
    """What a job has beside its options. No file can tell whether it is the same as before."""

    env: object = None  # None if the env is given by its id
    has_torch_code: bool = False


def merge_sources(given: Settings, python: FromPython, process_group: ProcessGroup) -> Settings:
    """Put the caller's options on top of the files that they name, which only rank 0 needs."""
    if "config" in given:
        read = partial(read_options, Path(given["config"]), needs_env=True)
        given = _override(process_group.on_rank_zero(read), given.without({"config"}), python)
    stored = None
    if given.get("resume"):
        stored = process_group.on_rank_zero(partial(_run_to_resume, given))
    if stored is not None:
        given = _resume(stored, given, python)
    elif "init_from" in given:
        given = _start_from_policy(given, python.env, process_group)
    if isinstance(given.get("resume"), str):
        given = given.overridden_by({"run_dir": given["resume"], "resume": True})
    require_stored(given)
    if python.env is None:
        given = Settings({"env_id": DEFAULT_ENV}, Origin.DEFAULT).overridden_by(given)
    return given


def _override(stored: Settings, given: Settings, python: FromPython) -> Settings:
    """`given` on top of `stored`, without the stored values that it outdates."""
    changed = {name for name in given if given[name] != stored.get(name, OPTIONS[name].default)}
    changed |= given.keys() & {"learning_rate"} - stored.keys()  # no value of it is a default
    outdated = _outdated_choices(stored, given, changed, python)
    outdated |= _outdated_by_method(stored, given, changed, python)
    if python.env is not None:
        outdated.add("env_id")
    if "whole_episodes" in changed:
        outdated.add("num_steps")
    if given.get("eval_episodes") == 0:
        outdated |= {"eval_every", "target_return"}
    if given.get("device") == "cpu":
        outdated.add("cuda_graphs")
    return stored.without(outdated).overridden_by(given)


def _outdated_by_method(
    stored: Settings, given: Settings, changed: set[str], python: FromPython
) -> set[str]:
    """Those stored options that belong to an algorithm or an optimiser which may now change."""
    outdated = set()
    if "algo" in changed:
        algos = set(ALGORITHMS) if given["algo"] == "auto" else {given["algo"]}
        outdated |= {name for name in stored if not algos.issubset(algorithms_taking(name))}
    if stored.origins.get("optimizer") is Origin.AUTO and changed & _STEP_OPTIONS:
        outdated.add("optimizer")
        if "learning_rate" in changed:  # which is then the rate, with nothing to steer it
            outdated.add("target_kl")
    if stored.get("optimizer") == "natural" and (python.has_torch_code or "memory" in changed):
        outdated |= {"critic_epochs", "critic_minibatches"}  # it may now step with the actor
    if "optimizer" in changed and given["optimizer"] == "natural":
        outdated |= {"learning_rate", "target_kl"}
    return outdated


def _outdated_choices(
    stored: Settings, given: Settings, changed: set[str], python: FromPython
) -> set[str]:
    """Those stored choices of sampling, engine and device that are to be made afresh."""
    by_auto, sampling = set(stored.names_from(Origin.AUTO)), options_with(Role.SAMPLING)
    path, outdated = stored.get("vectorization"), set()
    if python.env is not None or python.has_torch_code or changed & options_with(Role.STEERS_AUTO):
        outdated |= by_auto - sampling if path == "workers" else by_auto  # workers suit any job
    if changed & {"vectorization", "num_workers"}:  # another path takes none of this one's options
        outdated |= sampling
    elif given.keys() & {"vectorization", "num_workers"}:  # the same path, but now the caller's
        outdated |= sampling & by_auto
    if hasattr(python.env, "step") and not callable(python.env):  # a vector env that is made
        outdated |= {"num_envs", "vectorization", "num_workers"}
        if "autoreset_mode" in getattr(python.env, "metadata", {}):
            outdated.add("autoreset")
    elif path == "native" and "vectorization" in outdated:
        outdated.add("autoreset")  # it described that vector env
    return outdated


def _run_to_resume(given: Settings) -> Settings | None:
    """Its options; None if there is no run yet, and this command is to start it."""
    named, run_dir = given["resume"], given.get("run_dir", "")
    if named is True and not run_dir:
        raise InputError("--resume needs a run's folder, after it or as --run-dir")
    folder = Path(run_dir if named is True else named).expanduser()
    if run_dir and Path(run_dir).expanduser().resolve() != folder.resolve():
        raise InputError(
            "--resume goes on in the run's own folder, so leave out --run-dir. To start a new run "
            "from its policy, use --init-from."
        )
    if holds_run(folder):
        return read_options(folder, needs_env=True)
    if run_dir:
        return None
    raise InputError(
        f"there is no run to resume in {folder}. To start it there when there is none, use "
        f"--run-dir {folder} --resume."
    )


def _resume(stored: Settings, given: Settings, python: FromPython) -> Settings:
    if given.get("algo") == "auto":
        given = given.without({"algo"})
    unset = {name: None for name, option in OPTIONS.items() if option.default is None}
    fixed = {
        name: value
        for name, value in (unset | stored).items()
        if Role.RESUMABLE not in OPTIONS[name].roles
        and not (unstored_in(value) or isinstance(value, Unstored))
    }
    _refuse_changes(fixed, given, "a resumed run keeps it; --init-from starts a new one")
    # The run may have moved to a machine with fewer cores, or without a GPU.
    if stored.get("cores", 0) > usable_cores() // local_rank()[1]:
        by_auto = {"num_workers"}.intersection(stored.names_from(Origin.AUTO))
        stored = stored.without({"cores", *by_auto})
    if stored.get("device", "cpu").startswith("cuda") and not gpu_count():
        given = Settings({"device": "cpu"}, Origin.AUTO).overridden_by(given)
    if given.get("total_timesteps", 0) > stored.get("total_timesteps", math.inf):
        stored = stored.without({"target_return"})  # which would end the longer run at once
    return _override(stored, given, python)


def _start_from_policy(given: Settings, env: object, process_group: ProcessGroup) -> Settings:
    path = Path(given["init_from"]).expanduser()
    network, task = process_group.on_rank_zero(partial(_network_and_task, path))
    _refuse_changes(network, given, "--init-from takes the network as it is")
    if env is not None or given.get("env_id", task.get("env_id")) != task.get("env_id"):
        task = task.without(options_with(Role.ENV))
    return network.overridden_by(task).overridden_by(given)


def _network_and_task(path: Path) -> tuple[Settings, Settings]:
    """The options of a stored policy's network, and those of the task that it was trained on."""
    file = policy_file(next(iter(seed_folders(path)), path))
    if not file.is_file():
        raise InputError(f"--init-from needs a run's folder or a policy file; there is no {file}")
    with reporting_damage(file):
        stored = read_archive(file).description["settings"]
    with reporting_damage(file, wrap_vecpg_errors=True):
        network = check_options({name: stored.get(name) for name in POLICY_OPTIONS})
    has_config = (file.parent / CONFIG_FILE).is_file()
    run = read_options(file.parent, needs_env=True) if has_config else Settings({})
    return Settings(network, Origin.FILE), run.only(options_with(Role.INHERITED))


def _refuse_changes(fixed: Mapping[str, object], given: Settings, reason: str) -> None:
    for name in sorted(fixed.keys() & given.keys()):
        if given[name] != fixed[name]:
            raise InputError(
                f"that run has {flag(name)} {fixed[name]}, not {given[name]}, and {reason}"
            )
