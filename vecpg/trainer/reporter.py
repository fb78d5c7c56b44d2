"""Turning a run's counts into reports and a summary."""

import warnings

from vecpg.algorithms.learner import Learner
from vecpg.algorithms.losses import Losses
from vecpg.rollout.episodes import EpisodeStatistics
from vecpg.trainer.evaluation import Evaluation
from vecpg.trainer.report import Report, Summary, timeout_metrics
from vecpg.trainer.schedule import Schedule
from vecpg.trainer.setup import Setup

_TIMEOUTS_BEFORE_WARNING = 8


class Reporter:
    def __init__(self, setup: Setup, learner: Learner, schedule: Schedule) -> None:
        self._setup, self._learner, self._schedule = setup, learner, schedule
        self._losses: Losses | None = None
        self._has_warned = False

    def note_update(self, losses: Losses | None) -> None:
        self._losses = losses or self._losses

    def report(self, episodes: EpisodeStatistics, evaluation: Evaluation | None) -> Report:
        """Report on the updates since the last report. All ranks take part."""
        recent = episodes.take(self._setup.process_group)
        shifts, earlier = self._learner.timeouts.take_recent(), self._schedule.last_report
        losses = self._losses._asdict() if self._losses else {}
        return Report(
            steps=self._schedule.steps,
            seconds=self._schedule.read_clock(),
            gradient_steps=self._learner.gradient_steps,
            episodes_terminated=earlier.episodes_terminated + recent.terminated,
            episodes_truncated=earlier.episodes_truncated + recent.truncated,
            episodic_return=recent.mean_return,
            episodic_length=recent.mean_length,
            learning_rate=self._learner.step_size,
            losses={name: value for name, value in losses.items() if value is not None},
            timeouts=timeout_metrics(recent.terminated, recent.truncated, shifts),
            infos=recent.infos,
            evaluation=evaluation,
        )

    def summary(self, evaluation: Evaluation | None, best_eval_return: float | None) -> Summary:
        setup, report = self._setup, self._schedule.last_report
        shifts = self._learner.timeouts.overall()
        return Summary(
            env=setup.envs.name,
            steps=report.steps,
            seconds=report.seconds,
            steps_per_second=report.steps_per_second,
            seconds_by_phase={"collect": self._schedule.collect_seconds, **self._learner.seconds},
            gradient_steps=report.gradient_steps,
            eval_return=None if evaluation is None else float(evaluation),
            eval_infos={} if evaluation is None else evaluation.infos,
            best_eval_return=best_eval_return,
            episodes_terminated=report.episodes_terminated,
            episodes_truncated=report.episodes_truncated,
            timeouts=timeout_metrics(report.episodes_terminated, report.episodes_truncated, shifts),
            engine=setup.config.engine,
            vectorization=setup.envs.config.vectorization,
            device=setup.config.device,
            ranks=setup.process_group.size,
        )

    def warn_of_unbounded_values(self) -> None:
        config, report = self._setup.config, self._schedule.last_report
        if self._has_warned or config.gamma < 1 or report.episodes_terminated:
            return
        bootstraps = config.truncation in ("bootstrap", "last-value")
        if bootstraps and report.episodes_truncated >= _TIMEOUTS_BEFORE_WARNING:
            self._has_warned = True
            warnings.warn(
                "no episode has terminated so far. If none ever does, values grow without bound "
                f"under --gamma 1 with --truncation {config.truncation}. Use --truncation "
                "finite-horizon, or a lower --gamma.",
                stacklevel=5,
            )
