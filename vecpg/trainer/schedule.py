"""How far a run has come, in steps and in seconds, and what is due next."""

import time
from dataclasses import dataclass

from vecpg.config.options import Config


@dataclass
class Schedule:
    config: Config
    steps: int = 0  # of all ranks
    reported_steps: int = 0
    eval_return: float | None = None  # of the latest periodic evaluation

    @property
    def progress(self) -> float:
        """From 0 to 1 over the run."""
        return self.steps / self.config.total_timesteps

    @property
    def is_done(self) -> bool:
        target, reached = self.config.target_return, self.eval_return
        if target is not None and reached is not None and reached >= target:
            return True
        return self.reported_steps >= self.config.total_timesteps

    @property
    def is_report_due(self) -> bool:
        return (
            self.steps - self.reported_steps >= self.config.report_steps
            or self.steps >= self.config.total_timesteps
            or self.is_evaluation_due
        )

    @property
    def is_evaluation_due(self) -> bool:
        if not (every := self.config.eval_every):
            return False
        return self.steps // every > self.reported_steps // every or self.progress >= 1


class Clock:
    """The seconds spent in training. Time before a `resume` does not count."""

    def __init__(self) -> None:
        self.seconds = self.collect_seconds = 0.0
        self.resume()

    def resume(self) -> None:
        self._last_reading = time.perf_counter()

    def read(self) -> float:
        now = time.perf_counter()
        self.seconds += now - self._last_reading
        self._last_reading = now
        return self.seconds
