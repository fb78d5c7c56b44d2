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

from vecpg.config.algorithms import ALGORITHMS, WIDE_NETWORKS, Recipe, RolloutShape
from vecpg.config.devices import best_device, choose_engine
from vecpg.config.method import with_method
from vecpg.config.options import Config, check_options
from vecpg.config.origins import Origin, Settings
from vecpg.config.traits import NO_TRAITS, JobTraits
from vecpg.errors import InputError
from vecpg.system.distributed import SINGLE_PROCESS, ProcessGroup, local_rank, world_size
from vecpg.system.machine import usable_cores

DEFAULT_TIMESTEPS = 1_000_000
_MIN_STEPS = 16  # per env in a rollout
_WHOLE_EPISODE_STEPS = 60_000  # per env, by default: a few hundred episodes, and so updates
_MIN_NATURAL_STEPS = 100  # in a run
_MAX_ROLLOUT_FACTOR = 8
_CHOSEN_BY_USER = Origin.CALLER, Origin.FILE

# From this many action dimensions on, much of a step only fits the rollout's noise, and the target
# KL doubles to allow for that.
_DIMENSIONS_TO_DOUBLE_KL = 16
_MAX_TARGET_KL = 0.3
_WIDE_INPUT = 100  # from this many features on, the networks are wider
_MIN_HORIZON = 50  # steps


def resolve(
    options: Mapping[str, object],
    traits: JobTraits = NO_TRAITS,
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
    defaults = _defaults_for(ALGORITHMS[given["algo"]].recipes[given["optimizer"]], traits)
    defaults["clip_rewards"] = "ALE/" in given.get("env_id", "")
    merged = Settings(defaults, Origin.DEFAULT).overridden_by(_preset(given))
    if "ent_coef" in given:  # which then stays as it is, unless its final value is given too
        merged = merged.without({"final_ent_coef"})
    if given.keys() & {"ent_coef", "final_ent_coef"}:
        merged = merged.without({"ent_fraction"})
    merged = merged.overridden_by(given)
    if merged.get("ent_fraction", 1) < 1 and merged.get("final_ent_coef") is None:
        raise InputError("--ent-fraction needs a --final-ent-coef to move to")
    return merged


def _defaults_for(recipe: Recipe, traits: JobTraits) -> dict[str, Any]:
    defaults: dict[str, Any] = dict(recipe.defaults)
    if not traits.continuous:
        defaults |= recipe.discrete_defaults
    for dimensions, changes in recipe.continuous_defaults.items():
        if traits.continuous and traits.action_dimensions >= dimensions:
            defaults |= changes
    if traits.images:
        defaults |= recipe.image_defaults
    if recipe.follows_the_env and traits.observation_size >= _WIDE_INPUT:
        defaults |= WIDE_NETWORKS
    if recipe.follows_the_env and traits.time_limit:
        # A horizon beyond the time limit adds little but noise to the values.
        gamma = round(1 - 1 / max(traits.time_limit, _MIN_HORIZON), 3)
        defaults["gamma"] = min(gamma, defaults["gamma"])
    return defaults


def _with_sizes(settings: Settings, traits: JobTraits) -> Config:
    """Fill in the lengths of the run and its rollouts, and what follows from them."""
    config = Config.from_settings(settings)
    recipe, num_envs = config.algorithm.recipes[config.optimizer], config.num_envs * world_size()
    shape, best_samples = recipe.shape, _best_samples(recipe, traits)
    steps_per_env = (
        _WHOLE_EPISODE_STEPS if config.whole_episodes else shape.min_updates * _MIN_STEPS
    )
    total = config.total_timesteps or max(DEFAULT_TIMESTEPS, num_envs * steps_per_env)
    if config.optimizer == "natural":  # a short run needs more steps, as each has a set length
        while best_samples > shape.minibatch_size and total < _MIN_NATURAL_STEPS * best_samples:
            best_samples //= 2
    samples = best_samples
    if traits.continuous and traits.action_dimensions >= recipe.dimensions_to_halve_rollouts:
        samples //= 2
    num_steps = config.num_steps or _num_steps(shape, samples, num_envs, total)

    minibatches = min(max(num_steps * num_envs // shape.minibatch_size, 1), shape.max_minibatches)
    actor_minibatches = 1
    if config.algorithm.actor_takes_minibatches:
        minibatches = actor_minibatches = settings.get("num_minibatches", minibatches)
    critic_minibatches = 1 if traits.steps_together else minibatches
    eval_every = None if config.target_return is None else max(total // 50, 1)
    config = replace(
        config,
        num_steps=num_steps,
        total_timesteps=total,
        num_minibatches=actor_minibatches,
        critic_minibatches=config.critic_minibatches or critic_minibatches,
        cores=config.cores or max(usable_cores() // local_rank()[1], 1),
        report_steps=config.report_steps or min(max(total // 100, 1), 20_000),
        eval_every=config.eval_every or eval_every,
    )
    return _for_rollout_size(config, recipe, traits, num_steps * num_envs / best_samples)


def _num_steps(shape: RolloutShape, best_samples: int, num_envs: int, total: int) -> int:
    """More envs get larger rollouts rather than shorter ones, while enough updates remain."""
    samples = min(num_envs * shape.steps, 4 * best_samples, total // shape.min_updates)
    num_steps = max(max(samples, best_samples) // num_envs, _MIN_STEPS)
    return min(num_steps, -(-total // num_envs))  # no rollout is longer than the run


def _for_rollout_size(config: Config, recipe: Recipe, traits: JobTraits, size: float) -> Config:
    """A larger rollout bears a longer step, and needs fewer epochs. The best `size` is 1."""
    origins = config.origins
    if "target_kl" not in origins and origins.get("learning_rate") not in _CHOSEN_BY_USER:
        kl_per_dimension = recipe.kl_per_dimension if traits.continuous else recipe.kl_per_choice
        target_kl = kl_per_dimension * traits.action_dimensions * math.sqrt(size)
        if traits.action_dimensions >= _DIMENSIONS_TO_DOUBLE_KL:
            target_kl *= 2
        config = replace(config, target_kl=float(f"{min(target_kl, _MAX_TARGET_KL):.2g}"))
    if origins.get("critic_epochs") is Origin.DEFAULT and size > 1:
        config = replace(config, critic_epochs=max(round(config.critic_epochs / size), 2))
    return config


def _best_samples(recipe: Recipe, traits: JobTraits) -> int:
    """Per rollout. They double for each factor of four in action dimensions, which add noise."""
    if not recipe.follows_the_env:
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
