"""What `vecpg sweep` varies, and over which ranges."""

from typing import TYPE_CHECKING, Any

from vecpg.config.options import OPTIONS, Config

if TYPE_CHECKING:
    from vecpg.policy.policy import Policy

# These matter by their distance from 1, so the search is over 1 minus the option.
_COMPLEMENTS = "gamma", "gae_lambda"
_LOG_RANGES = {
    "learning_rate": (1e-4, 1e-2),
    "critic_learning_rate": (1e-4, 1e-2),
    "gamma": (1e-4, 0.1),
    "gae_lambda": (0.01, 0.3),
    "initial_std": (0.1, 1.5),
}
_CHOICES: dict[str, list[Any]] = {
    "ent_coef": [0.0, 0.001, 0.01, 0.03],
    "update_epochs": [2, 4, 10, 20],
    "num_minibatches": [2, 4, 8, 16, 32],
    "clip_coef": [0.1, 0.2, 0.3],
}


def search_space(config: Config, policy: "Policy", fixed: dict[str, Any]) -> dict[str, Any]:
    """Optuna's distributions, by option. Each is widened to hold the option's default."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    steps = [max(config.num_steps * quarters // 4, 1) for quarters in (1, 2, 4, 8)]
    least = -(-fixed.get("num_minibatches", 1) // config.num_envs)
    steps = [own for own in steps if own >= least]
    choices = _CHOICES | ({} if config.whole_episodes else {"num_steps": steps})
    least_samples = config.num_envs * fixed.get("num_steps", steps[0])
    choices["num_minibatches"] = [n for n in choices["num_minibatches"] if n <= least_samples]
    space: dict[str, Any] = {}
    for name, (low, high) in _LOG_RANGES.items():
        default = _point(name, config) or low
        space[name] = FloatDistribution(min(low, default), max(high, default), log=True)
    for name, values in choices.items():
        space[name] = CategoricalDistribution(sorted({*values, _point(name, config)}))
    is_idle = policy.actor.log_std is None or config.init_from
    return {
        name: own
        for name, own in space.items()
        if config.algo in OPTIONS[name].metadata["algos"]
        and name not in fixed
        and not (name == "initial_std" and is_idle)
    }


def suggest(trial: Any, space: dict[str, Any]) -> dict[str, Any]:
    """The point that the trial's sampler picks."""
    return {
        name: trial.suggest_categorical(name, values.choices)
        if hasattr(values, "choices")
        else trial.suggest_float(name, values.low, values.high, log=values.log)
        for name, values in space.items()
    }


def defaults_in(space: dict[str, Any], config: Config) -> dict[str, Any]:
    return {name: max(_point(name, config), getattr(own, "low", 0)) for name, own in space.items()}


def to_options(point: dict[str, Any]) -> dict[str, Any]:
    """Rounded to three digits, so that what ran is what the user reads."""

    def option(name: str, value: Any) -> Any:
        value = float(f"{value:.3g}") if isinstance(value, float) else value
        return round(1 - value, 8) if name in _COMPLEMENTS else value

    return {name: option(name, value) for name, value in point.items()}


def _point(name: str, config: Config) -> Any:
    value = getattr(config, name)
    return 1 - value if name in _COMPLEMENTS else value
