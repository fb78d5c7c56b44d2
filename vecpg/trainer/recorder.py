"""A trainer's account of itself: its counts, reports, log, checkpoints and summary."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vecpg.algorithms.learner import Learner, Losses
from vecpg.errors import InputError, StorageError, VecpgError, diverged
from vecpg.policy.storage import restore, to_archive
from vecpg.rollout.collector import Collector
from vecpg.system.files import Archive, are_counts, are_numbers, damage_in, require
from vecpg.system.run_files import CHECKPOINT_FILE
from vecpg.trainer.evaluation import Evaluation
from vecpg.trainer.progress import Progress, closing_lines, dropped_remark, headline, staying_remark
from vecpg.trainer.report import Report, timeout_metrics
from vecpg.trainer.setup import Setup
from vecpg.trainer.store import Store

_TIMEOUTS_BEFORE_WARNING = 8


class Recorder:
    """Every rank counts. Only rank 0 has a `Store`, and prints."""

    def __init__(self, setup: Setup, learner: Learner, has_eval_env: bool) -> None:
        self._has_eval_env = has_eval_env
        self._name, self._config, self._process_group = (
            setup.name,
            setup.config,
            setup.process_group,
        )
        self._learner, self._setup, config = learner, setup, setup.config
        self._progress = Progress(
            replace(config, quiet=config.quiet or bool(self._process_group.rank))
        )
        self.report, self.steps, self.collect_seconds = Report(), 0, 0.0
        self.evaluation: Evaluation | None = None
        self._seconds = self._rate = 0.0
        self._losses: Losses | None = None
        self._latest_return: float | None = None  # of a periodic evaluation
        self._store: Store | None = None
        self._collector_state: Any = None
        self._has_warned = self._has_begun = False
        self._saved_at = time.monotonic()
        try:
            self.path, checkpoint = self._process_group.on_rank_zero(self._claim)
            self.is_resumed = checkpoint is not None
            if checkpoint:
                with damage_in(file := self.path / CHECKPOINT_FILE):
                    self._restore(checkpoint, file)
        except BaseException:
            self.close()
            raise

    def introduce(self, dropped: list[str]) -> None:
        """Print the first line. `dropped` are the caller's changes that the envs no longer have."""
        setup = self._setup
        remarks = [staying_remark(setup.envs.reason)] if setup.envs.reason else []
        remarks += [dropped_remark(dropped)] if dropped else []
        line = headline(self._name, self._config, setup.preset, **setup.notes, remarks=remarks)
        self._progress.say(line)
        if self.steps:
            done = ", where it is done already" * self.is_done
            self._progress.say(f"Resuming from step {self.steps:,}{done}")

    def remark_on_new_envs(self, dropped: list[str], reason: str | None = None) -> None:
        remarks = [staying_remark(reason)] if reason else []
        for remark in remarks + ([dropped_remark(dropped)] if dropped else []):
            self._progress.say(f"The envs start afresh at step {self.steps:,}: {remark}")

    def _claim(self) -> tuple[Path, Any]:
        self._store = Store(self._name, self._config)
        return self._store.folder.path, self._store.read_checkpoint()

    def follow(self, collector: Collector) -> None:
        self._collector = collector
        if self._collector_state is not None:
            with damage_in(self.path / CHECKPOINT_FILE):
                collector.restore(self._collector_state, self._process_group)
        self._collector_state = None

    def begin(self) -> None:
        """Nothing in the folder changes before this."""
        self._has_begun = True
        if self._store:
            self._store.begin(self.report.steps)
        self.start_clock()
        if not self.is_resumed:
            self.save()

    def open(self) -> None:
        """A resumed run begins only here, and not at all if it had ended and is done."""
        self.evaluation = None
        if self._store:
            self._store.reopen()
        if not self._has_begun:
            has_ended = self._process_group.on_rank_zero(
                lambda: bool(self._store and self._store.earlier_summary)
            )
            if not (self.is_done and has_ended):
                self.begin()
        self._progress.open(self.report.steps)

    def start_clock(self) -> None:
        self._mark = time.perf_counter()

    def _read_clock(self) -> float:
        before, self._mark = self._mark, time.perf_counter()
        self._seconds += self._mark - before
        return self._seconds

    @property
    def progress(self) -> float:
        return self.steps / self._config.total_timesteps

    @property
    def is_done(self) -> bool:
        target, latest = self._config.target_return, self._latest_return
        has_reached = target is not None and latest is not None and latest >= target
        return has_reached or self.report.steps >= self._config.total_timesteps

    @property
    def is_report_due(self) -> bool:
        is_far = self.steps - self.report.steps >= self._config.report_steps
        return is_far or self.steps >= self._config.total_timesteps or self.is_evaluation_due

    @property
    def is_evaluation_due(self) -> bool:
        if not (every := self._config.eval_every):
            return False
        return self.steps // every > self.report.steps // every or self.progress >= 1

    @property
    def is_save_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._config.checkpoint_seconds

    def count(self, steps: int, losses: Losses | None) -> None:
        self._rate = self._config.learning_rate * self._learner.lr_fraction(self.progress)
        self.steps, self._losses = self.steps + steps, losses or self._losses

    def record(self, evaluation: Evaluation | None = None, save: bool = False) -> None:
        """Report on the updates since the last report."""
        before, recent = self.report, self._collector.episodes.take(self._process_group)
        shifts, losses = self._learner.timeouts.take_recent(), self._losses
        self.report = Report(
            steps=self.steps,
            seconds=self._read_clock(),
            gradient_steps=self._learner.gradient_steps,
            episodes_terminated=before.episodes_terminated + recent.terminated,
            episodes_truncated=before.episodes_truncated + recent.truncated,
            episodic_return=recent.mean_return,
            episodic_length=recent.mean_length,
            learning_rate=self._rate,
            losses={k: v for k, v in losses._asdict().items() if v is not None} if losses else {},
            timeouts=timeout_metrics(recent.terminated, recent.truncated, shifts),
            infos=recent.infos,
            evaluation=evaluation,
        )
        if evaluation is not None:
            self._latest_return = float(evaluation)
        if self._store:
            self._store.log(self.report, self._learner.policy)
        self._progress.show(self.report)
        self._warn_of_endless_values()
        if save:
            self.save()
        self.report = replace(self.report, seconds=self._read_clock())  # logging counts too

    def save(self) -> None:
        """A checkpoint may fall between two reports, so that the clock never shifts a report."""
        if not self._is_finite():
            raise diverged("the weights")
        self._read_clock()
        state = {
            "report": asdict(replace(self.report, evaluation=None)),
            "counts": [self.steps, self._seconds, self.collect_seconds, self._latest_return],
            "collector": self._collector.state(self._process_group),
        }
        if self._store:
            env = self._setup.envs.changes.stored(is_alone=self._process_group.size == 1)
            env.description.update(time_limit=self._setup.time_limit, eval_env=self._has_eval_env)
            self._store.write_checkpoint(self._learner, state, env)
        self._saved_at = time.monotonic()

    def _restore(self, checkpoint: Archive, file: Path) -> None:
        (description, arrays), policy = checkpoint, self._learner.policy
        restore(policy, checkpoint, file, is_same_task=True)
        limit, state = self._setup.time_limit, description["run"]
        if (stored_limit := description["env"].get("time_limit", limit)) != limit:
            raise InputError(
                f"that run's env has the time limit {stored_limit}, not {limit}, and a resumed run "
                "keeps it; --init-from starts a new one"
            )
        self._learner.restore(Archive(description["learner"], arrays))
        self._setup.envs.changes.restore(Archive(description["env"], arrays))
        self.report, self._collector_state = (
            Report.from_stored(state["report"]),
            dict(state["collector"]),
        )
        self.steps, self._seconds, self.collect_seconds, self._latest_return = state["counts"]
        require(are_counts(self.steps) and self.steps >= self.report.steps, "its count of steps")
        require(are_numbers(self._seconds, self.collect_seconds, least=0), "the time taken")
        require(self._latest_return is None or are_numbers(self._latest_return), "its last return")
        if self._store and policy.normalises_observations is False and self.steps:
            # --init-from could record true for a policy that never normalised.
            self._store.config = replace(self._store.config, norm_obs=False)

    def save_at_end(self) -> None:
        """A report that needs an evaluation is left for whoever goes on."""
        if not self._has_begun:
            return
        if self.steps > self.report.steps and not self.is_evaluation_due:
            self.record()
        self._collector_state = self._collector.state(self._process_group)
        self.start_clock()
        self.save()

    def save_after_fault(self) -> None:
        """A checkpoint needs all ranks, and the others may not know of the fault."""
        if not self._is_finite():
            return
        if self._process_group.size == 1:
            self.save_at_end()
        elif self._store:
            self._store.write_policy(to_archive(self._learner.policy), self.steps)

    def evaluated(self, evaluation: Evaluation) -> None:
        self._say_how_it_went()
        self.evaluation = evaluation
        self._progress.say(f"Evaluation: {evaluation.describe()}")

    @contextmanager
    def concluding(self, ending: BaseException | None) -> Iterator[None]:
        """Write the summary and the curves after the block, whatever happens in it."""
        self._progress.close()
        try:
            yield
        except VecpgError as error:
            ending = error
            raise
        finally:
            if self.evaluation is None:
                self._say_how_it_went()
            if self._store:
                # A second failure to write would only hide the first.
                with suppress(*[StorageError] * isinstance(ending, VecpgError)):
                    self._conclude(self._store)
                    if not isinstance(ending, StorageError):
                        self._progress.say(f"Saved to {self._store.folder.shown_path}")
                if isinstance(ending, VecpgError):
                    ending.add_note(self._store.resume_note())

    def _conclude(self, store: Store) -> None:
        """A run that was done already changes only if it has a new evaluation."""
        if not self._has_begun:
            if self.evaluation in (None, store.earlier_summary.get("eval_return")):
                return
            store.write_evaluation_options()
        store.conclude(self.summary())

    def summary(self) -> dict[str, Any]:
        report, config = self.report, self._config
        counts = report.episodes_terminated, report.episodes_truncated
        return {
            "env": self._name,
            "steps": report.steps,
            "seconds": report.seconds,
            "steps_per_second": report.steps_per_second,
            "seconds_by_phase": {"collect": self.collect_seconds, **self._learner.seconds},
            "gradient_steps": report.gradient_steps,
            "eval_return": None if self.evaluation is None else float(self.evaluation),
            "eval_infos": {} if self.evaluation is None else self.evaluation.infos,
            "best_eval_return": self._store and self._store.best_return,
            "episodes_terminated": report.episodes_terminated,
            "episodes_truncated": report.episodes_truncated,
            "timeouts": timeout_metrics(*counts, self._learner.timeouts.overall()),
            "engine": config.engine,
            "vectorization": self._setup.envs.choices["vectorization"],
            "device": config.device,
            "ranks": self._process_group.size,
        }

    def close(self) -> None:
        if self._store:
            self._store.close()

    def abandon(self) -> None:
        if self._store:
            self._store.abandon()

    def _is_finite(self) -> bool:
        return all(own.isfinite().all() for own in self._learner.policy.parameters())

    def _say_how_it_went(self) -> None:
        if self.is_done and self.progress < 1:
            self._progress.say(f"Reached the target, with a return of {self._latest_return:,.2f}")
        self._progress.say("\n".join(closing_lines(self.summary())))

    def _warn_of_endless_values(self) -> None:
        config, report = self._config, self.report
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
