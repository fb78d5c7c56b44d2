"""From the options that a user gave to a full `Config`.

Later sources win: the algorithm's defaults, the env's preset, the user's options.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from vecpg.config.devices import JobTraits, best_device
from vecpg.config.options import OPTIONS, Config, check_options, flag
from vecpg.errors import InputError
from vecpg.system.distributed import local_rank, world_size
from vecpg.system.machine import usable_cores

DEFAULT_TIMESTEPS = 1_000_000
_WHOLE_EPISODE_STEPS = 60_000  # per env, by default: a few hundred episodes, and so updates

ALGORITHM_DEFAULTS: dict[str, dict[str, Any]] = {
    "reinforce": {},
    "a2c": {"gae_lambda": 0.95, "learning_rate": 2e-3},
    "ppo": {
        "gae_lambda": 0.95,
        "update_epochs": 10,
        "learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
    },
}

_CONTINUOUS_DEFAULTS: dict[str, dict[str, Any]] = {"ppo": {"initial_std": 0.5}}
_IMAGE_DEFAULTS: dict[str, dict[str, Any]] = {
    algo: {"learning_rate": rate, "critic_learning_rate": rate, "ent_coef": 0.01}
    for algo, rate in [("reinforce", 7e-4), ("a2c", 7e-4), ("ppo", 2.5e-4)]
}
_IMAGE_DEFAULTS["ppo"] |= {"update_epochs": 4}
_UNKNOWN = JobTraits()
_RESHAPING = {"num_steps", "whole_episodes"}


class _Shape(NamedTuple):
    """How an algorithm's rollouts scale, so that its defaults hold for any number of envs."""

    samples: int  # per rollout, unless that would leave fewer than `least_steps`
    least_steps: int
    least_updates: int
    minibatch: int  # samples, unless that would take more than `most_minibatches`
    most_minibatches: int


_SHAPES = {
    "reinforce": _Shape(2048, 16, 480, 256, 16),
    "a2c": _Shape(1024, 16, 600, 256, 32),
    "ppo": _Shape(2048, 16, 60, 256, 32),
}


def resolve(options: Mapping[str, Any], traits: JobTraits = _UNKNOWN) -> Config:
    """Check the options, alone and together, and fill in the rest."""
    given = check_options(options)
    algo = given.get("algo", Config.algo)
    _refuse_ignored(given, algo, traits)
    chosen = ALGORITHM_DEFAULTS[algo] | _by_traits(algo, traits) | preset_for(given) | given
    chosen.setdefault("clip_rewards", "ALE/" in given.get("env_id", ""))
    config = Config(**chosen)

    shape, envs = _SHAPES[algo], config.num_envs * world_size()
    steps = config.num_steps or max(shape.samples // envs, shape.least_steps)
    total = config.total_timesteps or DEFAULT_TIMESTEPS
    if "total_timesteps" not in chosen:
        per_env = shape.least_updates * shape.least_steps
        total = max(total, envs * (_WHOLE_EPISODE_STEPS if config.whole_episodes else per_env))
    elif not config.num_steps:
        steps = min(steps, -(-total // envs))
    minibatches = min(max(steps * envs // shape.minibatch, 1), shape.most_minibatches)
    if algo == "ppo":
        minibatches = chosen.get("num_minibatches", minibatches)
    config = replace(
        config,
        num_steps=steps,
        total_timesteps=total,
        num_minibatches=minibatches if algo == "ppo" else 1,
        critic_minibatches=config.critic_minibatches
        or (1 if traits.steps_together else minibatches),
        cores=config.cores or max(usable_cores() // local_rank()[1], 1),
        report_steps=config.report_steps or min(max(total // 100, 1), 20_000),
    )
    if config.target_return is not None and not config.eval_every:
        config = replace(config, eval_every=max(total // 50, 1))
    if config.device == "auto":
        config = replace(config, device=best_device(config, traits)[0])
    return replace(config, engine=_engine(config, traits))


def _by_traits(algo: str, traits: JobTraits) -> dict[str, Any]:
    own = _CONTINUOUS_DEFAULTS.get(algo, {}) if traits.continuous else {}
    return own | _IMAGE_DEFAULTS[algo] if traits.images else own


def preset_for(given: Mapping[str, Any]) -> dict[str, Any]:
    """What the env's preset adds to the options that were given."""
    if not given.get("preset", True):
        return {}
    name = given.get("env_id", "").rpartition(":")[2]
    own: Any = next((table for table in _presets() if fnmatchcase(name, table["ids"])), {})
    preset = check_options(own.get(given.get("algo", Config.algo), {}))
    own_envs = preset.get("num_envs", Config.num_envs)
    is_reshaped = given.get("num_envs", own_envs) != own_envs or given.keys() & _RESHAPING
    # A preset's rollout length and minibatches suit only its own shape.
    left_out = {*given, *(("num_steps", "num_minibatches") if is_reshaped else ())}
    return {name: value for name, value in preset.items() if name not in left_out}


@cache
def _presets() -> list[dict[str, Any]]:
    files = resources.files("vecpg.config").joinpath("presets").iterdir()
    return [tomllib.loads(own.read_text("utf-8")) for own in files if own.name.endswith(".toml")]


def _refuse_ignored(given: Mapping[str, Any], algo: str, traits: JobTraits) -> None:
    for name, value in given.items():
        algos = OPTIONS[name].metadata["algos"]
        # Such as --update-epochs 1, which says what REINFORCE and A2C do anyway.
        is_so_anyway = name != "clip_coef" and value == OPTIONS[name].default
        if algo not in algos and not is_so_anyway:
            raise InputError(
                f"{algo} would ignore {flag(name)}. "
                f"Leave it out, or use --algo {' or '.join(algos)}."
            )
    if traits.steps_together and given.get("critic_minibatches", 1) > 1:
        raise InputError(
            "with shared weights or an extra loss, the critic steps together with the actor. "
            "Leave out --critic-minibatches, or use --algo ppo."
        )
    if given.get("eval_episodes") == 0 and given.keys() & {"eval_every", "target_return"}:
        raise InputError("--eval-every and --target-return need --eval-episodes of 1 or more")
    if given.get("whole_episodes") and "num_steps" in given:
        raise InputError(
            "--whole-episodes would ignore --num-steps, as each rollout lasts one episode. "
            "Leave one of them out."
        )


def _engine(config: Config, traits: JobTraits) -> str:
    needs_torch = traits.needs_torch or ("memory" if config.memory != "none" else None)
    if config.cuda_graphs and config.device == "cpu":
        raise InputError("--cuda-graphs needs --device cuda")
    if config.engine == "compiled" and (needs_torch or config.device != "cpu"):
        raise InputError(
            "--engine compiled runs on the CPU, and trains plain MLPs. Use --engine torch for "
            f"{needs_torch or config.device}."
        )
    if config.engine != "auto":
        return config.engine
    return "torch" if needs_torch or config.device != "cpu" else "compiled"
