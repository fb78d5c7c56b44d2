"""What `vecpg sweep` varies, and over which ranges."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vecpg.config.algorithms import algorithms_taking
from vecpg.config.options import Config
from vecpg.config.origins import Settings

if TYPE_CHECKING:
    from optuna import Trial
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    from vecpg.policy.policy import Policy

SearchSpace = dict[str, "CategoricalDistribution | FloatDistribution"]  # by option
Point = dict[str, float]  # in a search space

# These matter by their distance from 1, so the search is over 1 minus the option.
_COMPLEMENTS = "gamma", "gae_lambda"
_LOG_RANGES = {
    "target_kl": (1e-3, 0.1),
    "learning_rate": (1e-4, 1e-2),
    "critic_learning_rate": (1e-4, 1e-2),
    "gamma": (1e-4, 0.1),
    "gae_lambda": (0.01, 0.3),
    "initial_std": (0.1, 1.5),
}
_CHOICES: dict[str, list[float]] = {
    "min_std": [0.0, 0.1, 0.2, 0.4],
    "ent_coef": [0.0, 0.01, 0.03, 0.1],
    "final_ent_coef": [0.0, 0.01],
    "ent_fraction": [0.4, 1.0],
    "critic_epochs": [2, 6, 12],
    "update_epochs": [2, 4, 10, 20],
    "num_minibatches": [2, 4, 8, 16, 32],
    "clip_coef": [0.1, 0.2, 0.3],
}


def search_space(config: Config, policy: Policy, fixed: Settings) -> SearchSpace:
    """A distribution for each option that is not fixed, widened to hold the option's default."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    # Every rollout must have at least as many samples as minibatches.
    min_steps = -(-fixed.get("num_minibatches", 1) // config.num_envs)
    lengths = [max(config.num_steps * quarters // 4, 1) for quarters in (1, 2, 4, 8)]
    lengths = [length for length in lengths if length >= min_steps]
    min_samples = config.num_envs * fixed.get("num_steps", lengths[0])
    choices = dict(_CHOICES)
    choices["num_minibatches"] = [n for n in _CHOICES["num_minibatches"] if n <= min_samples]
    if not config.whole_episodes:
        choices["num_steps"] = [*lengths]

    left_out = fixed.keys() | _without_effect(config, policy, fixed)
    space: SearchSpace = {}
    for name, (low, high) in _LOG_RANGES.items():
        default = _coordinate(name, config) or low
        space[name] = FloatDistribution(min(low, default), max(high, default), log=True)
    for name, values in choices.items():
        space[name] = CategoricalDistribution(sorted({*values, _coordinate(name, config)}))
    return {
        name: distribution
        for name, distribution in space.items()
        if name not in left_out and config.algo in algorithms_taking(name)
    }


def _without_effect(config: Config, policy: Policy, fixed: Settings) -> set[str]:
    """The options that would do nothing in this job, or would change its method."""
    names = {"learning_rate" if config.target_kl else "target_kl"}
    if config.optimizer != "natural":
        names.add("critic_epochs")
    if config.final_ent_coef is None or "ent_coef" in fixed:
        names |= {"final_ent_coef", "ent_fraction"}
    if policy.actor.log_std is None:
        names |= {"initial_std", "min_std"}
    if config.init_from:
        names.add("initial_std")
    return names


def suggest(trial: Trial, space: SearchSpace) -> Point:
    """The point that the trial's sampler picks."""
    from optuna.distributions import FloatDistribution

    for name, values in space.items():
        if isinstance(values, FloatDistribution):
            trial.suggest_float(name, values.low, values.high, log=values.log)
        else:
            trial.suggest_categorical(name, values.choices)
    return trial.params


def default_point(space: SearchSpace, config: Config) -> Point:
    return {name: max(_coordinate(name, config), getattr(space[name], "low", 0)) for name in space}


def to_options(point: Mapping[str, float]) -> dict[str, float]:
    """Rounded to three digits, so that what ran is what the user reads."""

    def option(name: str, value: float) -> float:
        value = float(f"{value:.3g}") if isinstance(value, float) else value
        return round(1 - value, 8) if name in _COMPLEMENTS else value

    return {name: option(name, value) for name, value in point.items()}


def _coordinate(name: str, config: Config) -> float:
    value: float = getattr(config, name) or 0.0
    return 1 - value if name in _COMPLEMENTS else value
