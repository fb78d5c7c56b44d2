"""Each algorithm in one place: how it updates, which options it takes, and its defaults."""

import math
from collections.abc import Mapping
from typing import NamedTuple


class RolloutShape(NamedTuple):
    """How an algorithm's rollouts scale, so that its defaults hold for any number of envs."""

    samples: int  # per rollout
    steps: int  # per env, for which a rollout may grow to four times those samples
    min_updates: int  # in a run of default length
    minibatch_size: int  # unless that would take more than `max_minibatches`
    max_minibatches: int


class Recipe(NamedTuple):
    """An algorithm's defaults under one optimiser, where they differ from those in `Config`."""

    shape: RolloutShape
    defaults: Mapping[str, float]
    discrete_defaults: Mapping[str, float] = {}  # if no action is continuous
    # Otherwise these, each from its number of action dimensions on. Later ones win.
    continuous_defaults: Mapping[int, Mapping[str, object]] = {}
    image_defaults: Mapping[str, float] = {}
    kl_per_dimension: float = 0.0  # the target KL for each action dimension
    kl_per_choice: float = 0.0  # instead, if no action is continuous
    # From this many action dimensions on, some continuous, rollouts have half the samples.
    dimensions_to_halve_rollouts: float = math.inf

    @property
    def follows_the_env(self) -> bool:
        """Whether the rollout's size, the networks' width and gamma depend on the env."""
        return self.kl_per_dimension > 0


class Algorithm(NamedTuple):
    clips_ratio: bool  # whether a sample's weight is PPO's clipped one, or just its advantage
    actor_takes_minibatches: bool  # otherwise the actor takes one step per rollout
    options: frozenset[str]  # those that it takes and that some other algorithm does not
    recipes: Mapping[str, Recipe]  # for each optimiser that it can use


def _learning_rates(rate: float) -> dict[str, float]:
    return {"learning_rate": rate, "critic_learning_rate": rate}


WIDE_NETWORKS = {"hidden_sizes": (128, 128)}
_STD_WITH_FLOOR = {"initial_std": 0.5, "min_std": 0.2}
# Many actions make returns noisy, so advantages lean on a short horizon and a steady critic.
_FOR_MANY_ACTIONS = {"initial_std": 0.4, "gamma": 0.99, "critic_learning_rate": 1e-3}
_NATURAL = Recipe(
    RolloutShape(1024, 64, min_updates=240, minibatch_size=256, max_minibatches=32),
    defaults={"gamma": 0.995, "critic_epochs": 6},
    discrete_defaults={
        "critic_learning_rate": 1e-3,
        # Sparse rewards need a bonus at first, and a precise landing needs none later.
        "ent_coef": 0.01,
        "final_ent_coef": 0.0,
        "ent_fraction": 0.4,
    },
    continuous_defaults={1: _STD_WITH_FLOOR, 4: WIDE_NETWORKS, 8: _FOR_MANY_ACTIONS},
    kl_per_dimension=0.005,
    kl_per_choice=0.003,  # with more, a policy turns deterministic before it finds a rare reward
)
_ONE_ADAM_STEP_ON_IMAGES = {**_learning_rates(7e-4), "ent_coef": 0.01}

ALGORITHMS = {
    "reinforce": Algorithm(
        clips_ratio=False,
        actor_takes_minibatches=False,
        options=frozenset({"baseline", "whole_episodes", "critic_epochs", "critic_minibatches"}),
        recipes={
            # Its returns bootstrap only where a rollout ends, so long rollouts make them noisy.
            "natural": _NATURAL._replace(shape=_NATURAL.shape._replace(samples=512, steps=32)),
            "adam": Recipe(
                RolloutShape(2048, 16, min_updates=480, minibatch_size=256, max_minibatches=16),
                defaults={},
                image_defaults=_ONE_ADAM_STEP_ON_IMAGES,
            ),
        },
    ),
    "a2c": Algorithm(
        clips_ratio=False,
        actor_takes_minibatches=False,
        options=frozenset({"gae_lambda", "critic_epochs", "critic_minibatches"}),
        recipes={
            "natural": _NATURAL._replace(
                defaults={**_NATURAL.defaults, "gae_lambda": 0.95},
                continuous_defaults={
                    1: {**_STD_WITH_FLOOR, "gae_lambda": 0.9},
                    4: WIDE_NETWORKS,
                    8: {**_FOR_MANY_ACTIONS, "gae_lambda": 0.85},
                },
            ),
            "adam": Recipe(
                RolloutShape(1024, 16, min_updates=600, minibatch_size=256, max_minibatches=32),
                defaults={"gae_lambda": 0.95, "learning_rate": 2e-3},
                image_defaults=_ONE_ADAM_STEP_ON_IMAGES,
            ),
        },
    ),
    "ppo": Algorithm(
        clips_ratio=True,
        actor_takes_minibatches=True,
        options=frozenset({"gae_lambda", "update_epochs", "num_minibatches", "clip_coef"}),
        recipes={
            "adam": Recipe(
                RolloutShape(2048, 16, min_updates=60, minibatch_size=256, max_minibatches=32),
                defaults={
                    **_learning_rates(1e-3),
                    "gamma": 0.995,
                    "gae_lambda": 0.95,
                    "update_epochs": 10,
                },
                continuous_defaults={
                    1: _STD_WITH_FLOOR,
                    # More epochs shrink the noise before a gait is found. Half the epochs on
                    # rollouts of half the size learn sooner.
                    4: {
                        **WIDE_NETWORKS,
                        "update_epochs": 5,
                        "gae_lambda": 0.9,
                        "critic_learning_rate": 2e-3,
                    },
                    8: {**_FOR_MANY_ACTIONS, "gae_lambda": 0.85},
                },
                image_defaults={
                    **_learning_rates(2.5e-4),
                    "gamma": 0.99,
                    "ent_coef": 0.01,
                    "update_epochs": 4,
                },
                kl_per_dimension=0.01,
                kl_per_choice=0.01,
                dimensions_to_halve_rollouts=4,
            )
        },
    ),
}
# What `--algo auto` takes: where the natural step is available, and where it is not.
AUTO_ALGO, AUTO_ALGO_FOR_ANY_NETWORK = "a2c", "ppo"


def algorithms_taking(option: str) -> tuple[str, ...]:
    """Those that list the option, or all of them if none does."""
    named = tuple(name for name, algorithm in ALGORITHMS.items() if option in algorithm.options)
    return named or tuple(ALGORITHMS)
