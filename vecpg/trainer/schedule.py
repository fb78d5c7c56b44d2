"""How far a run has come, in steps and in seconds, and what is due next."""

import time
from dataclasses import dataclass, field

from vecpg.config.options import Config
from vecpg.trainer.report import Report


@dataclass
class Schedule:
    config: Config
    steps: int = 0  # of all ranks
    last_report: Report = field(default_factory=Report)
    eval_return: float | None = None  # of the latest periodic evaluation
    seconds: float = 0.0  # spent in training, up to the last reading of the clock
    collect_seconds: float = 0.0
    _last_reading: float = field(default_factory=time.perf_counter)

    @property
    def progress(self) -> float:
        """From 0 to 1 over the run."""
        return self.steps / self.config.total_timesteps

    @property
    def is_done(self) -> bool:
        target, reached = self.config.target_return, self.eval_return
        if target is not None and reached is not None and reached >= target:
            return True
        return self.last_report.steps >= self.config.total_timesteps

    @property
    def is_report_due(self) -> bool:
        return (
            self.steps - self.last_report.steps >= self.config.report_steps
            or self.steps >= self.config.total_timesteps
            or self.is_evaluation_due
        )

    @property
    def is_evaluation_due(self) -> bool:
        if not (every := self.config.eval_every):
            return False
        return self.steps // every > self.last_report.steps // every or self.progress >= 1

    def resume_clock(self) -> None:
        """The time since the last reading does not count as training."""
        self._last_reading = time.perf_counter()

    def read_clock(self) -> float:
        now = time.perf_counter()
        self.seconds += now - self._last_reading
        self._last_reading = now
        return self.seconds
