"""From the options that a user gave to a full `Config`.

Later sources win: the algorithm's defaults, the env's preset, the user's options.
"""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from importlib import resources
from typing import Any

from vecpg.config.algorithms import ALGORITHMS, Recipe
from vecpg.config.devices import best_device, choose_engine
from vecpg.config.method import with_method
from vecpg.config.options import Config, check_options
from vecpg.config.origins import Origin, Settings
from vecpg.config.traits import JobTraits
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup, local_rank, world_size
from vecpg.system.machine import usable_cores

DEFAULT_TIMESTEPS = 1_000_000
_WHOLE_EPISODE_STEPS = 60_000  # per env, by default: a few hundred episodes, and so updates
_NO_TRAITS = JobTraits()
_MAX_ROLLOUT_FACTOR = 8
_USERS = Origin.CALLER, Origin.FILE
_MAX_TARGET_KL = 0.15
_WIDE_INPUT, _WIDE_SIZES = 100, (128, 128)  # from this many features on, the networks are wider


def resolve(
    options: Mapping[str, object],
    traits: JobTraits = _NO_TRAITS,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Config:
    """Check the options, alone and together, and fill in the rest.

    A run does this twice: to open its envs, and with the traits of those envs and its policy.
    """
    config = _with_sizes(with_defaults(check_options(options), traits), traits)
    if config.device == "auto":
        # Rank 0 decides, as ranks on different devices could not sum their gradients.
        device, reason = process_group.on_rank_zero(partial(best_device, config, traits))
        config = replace(config, device=device, device_reason=reason)
    return replace(config, engine=choose_engine(config, traits))


def with_defaults(given: Settings, traits: JobTraits) -> Settings:
    """Choose the method, and add its defaults for such a job and the env's preset."""
    given = with_method(given, traits)
    recipe = ALGORITHMS[given["algo"]].recipes[given["optimizer"]]
    settings: dict[str, object] = {"clip_rewards": "ALE/" in given.get("env_id", "")}
    settings |= recipe.defaults
    if traits.images:
        settings |= recipe.image_defaults
    else:
        settings |= recipe.continuous_defaults if traits.continuous else recipe.discrete_defaults
    if recipe.kl_per_dimension and traits.observation_size >= _WIDE_INPUT:
        settings["hidden_sizes"] = _WIDE_SIZES
    merged = Settings(settings, Origin.DEFAULT).overridden_by(_preset(given))
    if "ent_coef" in given:  # which then stays as it is, unless its final value is given too
        merged = merged.without({"final_ent_coef"})
    return merged.overridden_by(given)


def _with_sizes(settings: Settings, traits: JobTraits) -> Config:
    """Fill in the lengths of the run and its rollouts, and what follows from them."""
    config = Config.from_settings(settings)
    recipe, num_envs = config.algorithm.recipes[config.optimizer], config.num_envs * world_size()
    shape, samples = recipe.shape, _best_samples(recipe, traits)
    num_steps = config.num_steps or max(samples // num_envs, shape.min_steps)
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
    target_kl = config.target_kl
    if "target_kl" not in settings and settings.origins.get("learning_rate") not in _USERS:
        # A larger rollout has less noise, and so bears a longer step.
        size_factor = math.sqrt(num_steps * num_envs / samples)
        target_kl = recipe.kl_per_dimension * traits.action_dimensions * size_factor
        target_kl = float(f"{min(target_kl, _MAX_TARGET_KL):.2g}")
    eval_every = None if config.target_return is None else max(total // 50, 1)
    return replace(
        config,
        num_steps=num_steps,
        total_timesteps=total,
        target_kl=target_kl,
        num_minibatches=actor_minibatches,
        critic_minibatches=config.critic_minibatches or critic_minibatches,
        cores=config.cores or max(usable_cores() // local_rank()[1], 1),
        report_steps=config.report_steps or min(max(total // 100, 1), 20_000),
        eval_every=config.eval_every or eval_every,
    )


def _best_samples(recipe: Recipe, traits: JobTraits) -> int:
    """Per rollout. They double for each factor of four in action dimensions, which add noise."""
    if not recipe.kl_per_dimension:
        return recipe.shape.samples
    doublings = int(math.log2(max(traits.action_dimensions, 1)) / 2)
    return recipe.shape.samples * min(1 << doublings, _MAX_ROLLOUT_FACTOR)


def _preset(given: Settings) -> Settings:
    env_name = given.get("env_id", "").rpartition(":")[2]
    matches = [table for table in _presets() if fnmatchcase(env_name, table["ids"])]
    if not matches or not given.get("preset", True):
        return Settings({})
    options = matches[0].get(given["algo"], {})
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
