"""From the options that a user gave to a full `Config`.

Later sources win: the algorithm's defaults, the env's preset, the user's options.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from importlib import resources
from typing import Any

from vecpg.config.algorithms import ALGORITHMS, algorithms_taking
from vecpg.config.devices import JobTraits, best_device, choose_engine
from vecpg.config.options import OPTIONS, Config, check_options, flag
from vecpg.config.origins import Origin, Settings
from vecpg.errors import InputError
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup, local_rank, world_size
from vecpg.system.machine import usable_cores

DEFAULT_TIMESTEPS = 1_000_000
_WHOLE_EPISODE_STEPS = 60_000  # per env, by default: a few hundred episodes, and so updates
_NO_TRAITS = JobTraits()


def resolve(
    options: Mapping[str, object],
    traits: JobTraits = _NO_TRAITS,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Config:
    """Check the options, alone and together, and fill in the rest.

    A run does this twice: to open its envs, and with the traits of those envs and its policy.
    """
    given = check_options(options)
    refuse_ignored(given, traits)
    config = _with_sizes(with_defaults(given, traits), traits)
    if config.device == "auto":
        # Rank 0 decides, as ranks on different devices could not sum their gradients.
        device, reason = process_group.on_rank_zero(partial(best_device, config, traits))
        config = replace(config, device=device, device_reason=reason)
    return replace(config, engine=choose_engine(config, traits))


def with_defaults(given: Settings, traits: JobTraits) -> Settings:
    """Add the algorithm's defaults for such a job, and the env's preset."""
    algorithm = ALGORITHMS[given.get("algo", Config.algo)]
    defaults = {"clip_rewards": "ALE/" in given.get("env_id", ""), **algorithm.defaults}
    if traits.continuous:
        defaults |= algorithm.continuous_defaults
    if traits.images:
        defaults |= algorithm.image_defaults
    return Settings(defaults, Origin.DEFAULT).overridden_by(_preset(given)).overridden_by(given)


def refuse_ignored(given: Settings, traits: JobTraits = _NO_TRAITS) -> None:
    """Raise for an option that the others leave without effect."""
    algo = given.get("algo", Config.algo)
    for name, value in given.items():
        # Such as --update-epochs 1, which says what REINFORCE and A2C do anyway.
        is_so_anyway = name != "clip_coef" and value == OPTIONS[name].default
        if algo not in algorithms_taking(name) and not is_so_anyway:
            raise InputError(
                f"{algo} would ignore {flag(name)}. "
                f"Leave it out, or use --algo {' or '.join(algorithms_taking(name))}."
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


def _with_sizes(settings: Settings, traits: JobTraits) -> Config:
    """Fill in the lengths of the run and its rollouts, and what follows from them."""
    config = Config.from_settings(settings)
    shape, num_envs = config.algorithm.shape, config.num_envs * world_size()
    num_steps = config.num_steps or max(shape.samples // num_envs, shape.min_steps)
    total = config.total_timesteps
    if not total:
        min_steps = shape.min_updates * shape.min_steps
        steps_per_env = _WHOLE_EPISODE_STEPS if config.whole_episodes else min_steps
        total = max(DEFAULT_TIMESTEPS, num_envs * steps_per_env)
    elif not config.num_steps:  # no rollout is longer than the run
        num_steps = min(num_steps, -(-total // num_envs))

    minibatches = min(max(num_steps * num_envs // shape.minibatch_size, 1), shape.max_minibatches)
    actor_minibatches = 1
    if config.algorithm.actor_takes_minibatches:
        minibatches = actor_minibatches = settings.get("num_minibatches", minibatches)
    critic_minibatches = 1 if traits.steps_together else minibatches
    eval_every = None if config.target_return is None else max(total // 50, 1)
    return replace(
        config,
        num_steps=num_steps,
        total_timesteps=total,
        num_minibatches=actor_minibatches,
        critic_minibatches=config.critic_minibatches or critic_minibatches,
        cores=config.cores or max(usable_cores() // local_rank()[1], 1),
        report_steps=config.report_steps or min(max(total // 100, 1), 20_000),
        eval_every=config.eval_every or eval_every,
    )


def _preset(given: Settings) -> Settings:
    env_name = given.get("env_id", "").rpartition(":")[2]
    matches = [table for table in _presets() if fnmatchcase(env_name, table["ids"])]
    if not matches or not given.get("preset", True):
        return Settings({})
    options = matches[0].get(given.get("algo", Config.algo), {})
    preset = Settings(check_options(options), Origin.PRESET)
    # A preset's rollout length and minibatches suit only its own shape of rollout.
    num_envs = preset.get("num_envs", Config.num_envs)
    has_other_length = "num_steps" in given or "whole_episodes" in given
    if has_other_length or given.get("num_envs", num_envs) != num_envs:
        return preset.without({"num_steps", "num_minibatches"})
    return preset


@cache
def _presets() -> list[dict[str, Any]]:
    files = resources.files("vecpg.config").joinpath("presets").iterdir()
    return [tomllib.loads(file.read_text("utf-8")) for file in files if file.name.endswith(".toml")]
