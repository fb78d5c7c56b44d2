"""Where a run's options come from: the run that it resumes or starts from, a file, the flags."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from vecpg.config.options import OPTIONS, POLICY_OPTIONS, Config, check_options, flag
from vecpg.config.toml_file import Unstored, read_options, require_stored, unstored_in
from vecpg.errors import InputError
from vecpg.system.distributed import ProcessGroup, join_process_group, local_rank
from vecpg.system.files import damage_in, read_archive
from vecpg.system.gpus import gpu_count
from vecpg.system.machine import usable_cores
from vecpg.system.run_files import CONFIG_FILE, POLICY_FILE, holds_run, seed_folders

DEFAULT_ENV = "CartPole-v1"

Options = dict[str, Any]

_OF_THE_ENV = {"env_id", "env_kwargs", "max_episode_steps", "wrappers", "timeout_key"}
_OF_THE_SAMPLING = {"vectorization", "num_workers", "autoreset", "auto_sampling"}
_FREE_ON_RESUME = {
    *(name for name, own in OPTIONS.items() if own.metadata["group"] in ("run", "evaluation")),
    *("total_timesteps", "learning_rate", "critic_learning_rate", "engine", "device"),
    *("cuda_graphs", "num_envs", "action_masks", *_OF_THE_SAMPLING),
} - {"seed", "num_seeds", "init_from"}


def layered(env: Any, options: Options) -> tuple[Options, ProcessGroup]:
    """The checked options from all sources, with `env` among them if it is an id.

    Under torchrun, only rank 0 needs to have the files.
    """
    given = check_options(options)
    if env is not None and "env_id" in given:
        raise InputError("pass an env or an env_id, not both")
    given |= {"env_id": env} if isinstance(env, str) else {}
    if isinstance(env, list | tuple) and env and given.setdefault("num_envs", len(env)) != len(env):
        raise InputError(f"the list has {len(env)} envs, so leave out num_envs={given['num_envs']}")
    process_group = join_process_group(given.get("rank_timeout", Config.rank_timeout))
    is_own = not isinstance(env, str | None)
    if "config" in given:
        given = _over(
            process_group.on_rank_zero(partial(read_options, Path(given.pop("config")), True)),
            given,
            env,
        )
    if (
        given.get("resume")
        and (stored := process_group.on_rank_zero(partial(_stored_run, given))) is not None
    ):
        given = _resumed(stored, given, env)
    elif "init_from" in given:
        network, task = process_group.on_rank_zero(
            partial(_starting_point, Path(given["init_from"]).expanduser())
        )
        _refuse_changes(network, given, "--init-from takes the network as it is")
        if is_own or given.get("env_id", task.get("env_id")) != task.get("env_id"):
            task = {name: task[name] for name in task.keys() - _OF_THE_ENV}
        given = network | task | given
    if isinstance(given.get("resume"), str):
        given |= {"run_dir": given["resume"], "resume": True}
    require_stored(given)
    return (given if is_own else {"env_id": DEFAULT_ENV} | given), process_group


def _over(stored: Options, given: Options, env: Any) -> Options:
    """`given` on top of `stored`, without what it makes meaningless there."""
    changed = {name for name in given if given[name] != stored.get(name, OPTIONS[name].default)}
    dropped = set() if isinstance(env, str | None) else {"env_id"}
    changed |= dropped
    if hasattr(env, "step") and not callable(env):  # a vector env that is already made
        dropped |= {"num_envs", "vectorization", "num_workers", "auto_sampling"}
        dropped |= {"autoreset"} if "autoreset_mode" in getattr(env, "metadata", {}) else set()
    if given.get("eval_episodes") == 0:
        dropped |= {"eval_every", "target_return"}
    if "algo" in changed:
        dropped |= {name for name in stored if given["algo"] not in OPTIONS[name].metadata["algos"]}
    if "whole_episodes" in changed:
        dropped.add("num_steps")
    if given.keys() & {"vectorization", "num_workers"} and "auto_sampling" not in given:
        dropped.add("auto_sampling")
    if changed & {"vectorization", "num_workers"}:
        dropped |= _OF_THE_SAMPLING
    # What `auto` chose for one job may not be valid for the changed one.
    if changed & {*_OF_THE_ENV, "device", "engine", "memory", "autoreset"} - {"max_episode_steps"}:
        dropped |= {name for name in ("engine", "vectorization") if stored.get(name) == "compiled"}
        is_native = stored.get("vectorization") == "native" and "num_envs" not in dropped
        dropped |= _OF_THE_SAMPLING if is_native else set()
    if given.get("device") == "cpu":
        dropped.add("cuda_graphs")
    return {name: stored[name] for name in stored if name not in dropped} | given


def _stored_run(given: Options) -> Options | None:
    """None if there is no run yet, and this command is to start it."""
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
        return read_options(folder, True)
    if run_dir:
        return None
    raise InputError(
        f"there is no run to resume in {folder}. To start it there when there is none, use "
        f"--run-dir {folder} --resume."
    )


def _resumed(stored: Options, given: Options, env: Any) -> Options:
    unset = {name: None for name, option in OPTIONS.items() if option.default is None}
    fixed = {
        name: value
        for name, value in (unset | stored).items()
        if name not in _FREE_ON_RESUME and not (unstored_in(value) or isinstance(value, Unstored))
    }
    _refuse_changes(fixed, given, "a resumed run keeps it; --init-from starts a new one")
    # The machine may be another one.
    if stored.get("cores", 0) > usable_cores() // local_rank()[1]:
        del stored["cores"]
        if stored.get("num_workers"):
            del stored["num_workers"]
    if stored.get("device", "cpu").startswith("cuda") and not gpu_count():
        given = {"device": "cpu"} | given
    if given.get("total_timesteps", 0) > stored.get("total_timesteps", math.inf):
        stored.pop("target_return", None)  # which would end the longer run at once
    return _over(stored, given, env)


def _refuse_changes(fixed: Options, given: Options, reason: str) -> None:
    for name in sorted(fixed.keys() & given.keys()):
        if given[name] != fixed[name]:
            raise InputError(
                f"that run has {flag(name)} {fixed[name]}, not {given[name]}, and {reason}"
            )


def _starting_point(path: Path) -> tuple[Options, Options]:
    """The options of a stored policy's network, and those of the task that it was trained on."""
    path = next(iter(seed_folders(path)), path)
    file = path / POLICY_FILE if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"--init-from needs a run's folder or a policy file; there is no {file}")
    with damage_in(file):
        settings = read_archive(file).description["settings"]
    with damage_in(file, including_input_errors=True):
        network = check_options({name: settings.get(name) for name in POLICY_OPTIONS})
    stored = read_options(file.parent, True) if (file.parent / CONFIG_FILE).is_file() else {}
    names = *_OF_THE_ENV, "algo", "truncation", "action_masks", "gamma"
    return network, {name: stored[name] for name in names if name in stored}
