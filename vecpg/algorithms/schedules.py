"""The coefficients of an update, as they change over a run. `progress` goes from 0 to 1."""

import math

from vecpg.config.options import Config
from vecpg.engines.interface import Objective
from vecpg.system.files import are_finite_numbers, require_valid

# Under KL control: how far the actor's rate may leave `learning_rate`, and change at one update.
_MIN_FACTOR, _MAX_FACTOR = 1e-3, 10.0
_MAX_FALL, _MAX_RISE = 0.5, 1.25


class Schedules:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._controls_rate = config.optimizer == "adam" and config.target_kl > 0
        self.rate_factor = 1.0  # on the actor's rate, which KL control sets

    def objective(self, progress: float) -> Objective:
        config = self._config
        ent_coef = config.ent_coef
        if config.final_ent_coef is not None:
            done = min(progress / config.ent_fraction, 1.0)
            ent_coef += (config.final_ent_coef - ent_coef) * done
        clip_coef = config.clip_coef if config.algorithm.clips_ratio else math.inf
        return Objective(clip_coef, ent_coef, config.max_grad_norm)

    def target_kl(self, progress: float) -> float:
        return self._config.target_kl * self._annealing(progress)

    def actor_rate(self, progress: float) -> float:
        return self._config.learning_rate * self.rate_factor * self._annealing(progress)

    def critic_rate(self, progress: float) -> float:
        return self._config.critic_learning_rate * self._annealing(progress)

    def min_std(self, progress: float) -> float:
        return self._config.min_std * self._annealing(progress)

    def follow_kl(self, kl: float, progress: float) -> None:
        """Move Adam's rate towards the one whose updates make the target KL."""
        if self._controls_rate and kl > 0 and (target := self.target_kl(progress)):
            change = min(max(math.sqrt(target / kl), _MAX_FALL), _MAX_RISE)
            self.rate_factor = min(max(self.rate_factor * change, _MIN_FACTOR), _MAX_FACTOR)

    def restore(self, rate_factor: float) -> None:
        is_valid = are_finite_numbers(rate_factor) and _MIN_FACTOR <= rate_factor <= _MAX_FACTOR
        require_valid(is_valid, "the factor on its learning rate")
        self.rate_factor = rate_factor if self._controls_rate else 1.0

    def _annealing(self, progress: float) -> float:
        return max(1 - progress, 0.0) if self._config.anneal_lr else 1.0
