"""The questions that the benchmark asks, each as a list of settings."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.truncation import tabular
from benchmarks.truncation.trials import Setting, wide_cartpole
from vecpg.config.algorithms import AUTO_ALGO


class Study(NamedTuple):
    title: str
    settings: list[Setting]
    metrics: dict[str, str]  # the metrics to show, with their captions
    axis: str | None = None  # what the settings' labels are, where they are numbers
    algos: Sequence[str] = (AUTO_ALGO, "ppo")


# Steps of training.
_TABULAR = 60_000
# Far from both goals, staying beats walking by only 3 where a goal pays 50, so it is learned last.
_TWO_GOALS = 400_000
_CLASSIC = 120_000
_LIMIT = "time limit in training (steps)"
_EXACT = {
    "share_of_best": "discounted return, % of the best",
    "critic_error": "critic's error (RMS, reward units)",
}
_RETURNS = {
    "return": "return with no limit",
    "return_at_limit": "return within the limit",
    "critic_error": _EXACT["critic_error"],
}
# Without this, small tasks settle on their first habit whatever the treatment.
_EXPLORING = {"ent_coef": 0.1}


def on_env(env_id: str, limits: list[int], eval_limit: int, steps: int, **options: object) -> Study:
    options |= {"eval_max_episode_steps": eval_limit}
    return Study(
        f"{env_id}, evaluated at a limit of {eval_limit:,}",
        [Setting(limit, env_id, limit, steps, None, options) for limit in limits],
        {"return": "evaluation return", "timeouts": "% of training episodes that timed out"},
        _LIMIT,
    )


def _hazard(timeout_percent: float, limit: int) -> float:
    """The probability of terminating per step that leaves this percentage to time out."""
    return 1 - (timeout_percent / 100) ** (1 / limit)


def _cartpole(label: str, env: object, limit: int, **options: float) -> Setting:
    return Setting(label, env, limit, _CLASSIC, None, {"eval_max_episode_steps": 500, **options})


STUDIES = {
    "length": Study(
        "Harvest, where every episode times out",
        [
            Setting(limit, tabular.harvest, limit, _TABULAR, (), _EXPLORING)
            for limit in (5, 10, 25, 50, 200, 1000)
        ],
        _EXACT,
        _LIMIT,
    ),
    "pendulum": on_env("Pendulum-v1", [5, 10, 25, 50, 200, 1000], 200, _CLASSIC)._replace(
        metrics={"return": "evaluation return"}
    ),
    "share": Study(
        "Harvest at a limit of 10, where episodes also terminate at random",
        [
            Setting(percent, tabular.harvest, 10, _TABULAR, (_hazard(percent, 10),), _EXPLORING)
            for percent in (1, 10, 25, 50, 75, 100)
        ],
        _EXACT,
        "% of episodes that time out",
    ),
    "last-reward": Study(
        "A one-off prize on the last step before the timeout; other steps pay 1",
        [
            Setting(pay, tabular.prize, 5, _TABULAR, (pay,), _EXPLORING)
            for pay in (0, 1, 2, 4, 6, 12)
        ],
        _EXACT,
        "the last step's reward",
    ),
    "unseen": Study(
        "The prize of 6, by whether training ever acts in the state that the timeout ends in",
        [
            Setting(label, tabular.prize, 5, _TABULAR, (6, starts_after_prize), _EXPLORING)
            for label, starts_after_prize in [("sometimes", True), ("never", False)]
        ],
        _EXACT,
    ),
    "two-goals": Study(
        "Two goals that pay 50 and 20, at a limit of 3",
        [
            Setting("5x5 grid", tabular.two_goals, 3, _TWO_GOALS, (5, 5), _EXPLORING),
            Setting("13-cell corridor", tabular.two_goals, 3, _TWO_GOALS, (1, 13), _EXPLORING),
        ],
        _RETURNS,
    ),
    "last-moment": Study(
        "Last Moment, at a limit of 5",
        [Setting("Last Moment", tabular.last_moment, 5, _TABULAR, (), _EXPLORING)],
        {name: _RETURNS[name] for name in ("return_at_limit", "critic_error")},
    ),
    "cartpole": Study(
        "CartPole, evaluated at a limit of 500",
        [
            _cartpole("limit 20", "CartPole-v1", 20),
            _cartpole("limit 20, --no-norm-obs", "CartPole-v1", 20, norm_obs=False),
            _cartpole("limit 20, --no-norm-obs, wide starts", wide_cartpole, 20, norm_obs=False),
            _cartpole("limit 500", "CartPole-v1", 500),
        ],
        {
            "return": "evaluation return",
            "late_terminations": "% of late episodes that fall",
            "drift_penalty": "value at rest minus value adrift",
        },
    ),
    "hopper": on_env("Hopper-v5", [300], 1000, 400_000)._replace(algos=[AUTO_ALGO]),
}
