"""The parts of one run, and the order in which they start, save and end."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from vecpg.algorithms.losses import Losses
from vecpg.errors import EnvError, InputError, StorageError, VecpgError
from vecpg.policy.storage import to_archive
from vecpg.trainer.checkpoints import Checkpoints
from vecpg.trainer.console import Console, env_remarks, headline
from vecpg.trainer.evaluation import Evaluation
from vecpg.trainer.evaluator import Evaluator
from vecpg.trainer.job import Job
from vecpg.trainer.log import RunLog
from vecpg.trainer.report import Report, Summary
from vecpg.trainer.reporter import Reporter
from vecpg.trainer.rollouts import Rollouts
from vecpg.trainer.schedule import Schedule
from vecpg.trainer.setup import new_learner, set_up
from vecpg.trainer.signals import Signals


class Run:
    """`training_loop` drives it. Every rank has one; only rank 0 prints and writes files."""

    def __init__(self, job: Job, caller_runs_between_reports: bool) -> None:
        self.setup = setup = set_up(job, caller_runs_between_reports)
        self.config, self._process_group = setup.config, job.process_group
        self.schedule = schedule = Schedule(self.config)
        self.evaluation: Evaluation | None = None  # the final one
        quiet = self.config.quiet or job.process_group.rank > 0
        self._console = Console(self.config.total_timesteps, quiet)
        self._log: RunLog | None = None
        self._has_changed_folder = self._has_ended_in_order = self._is_save_due = False
        with ExitStack() as on_error:
            on_error.callback(setup.envs.close)
            self.evaluator = on_error.enter_context(closing(Evaluator(setup, job)))
            self.learner = learner = new_learner(setup, job.code.extra_loss)
            self.rollouts = Rollouts(setup, learner.actor, schedule, self._console)
            self._reporter = Reporter(setup, learner, schedule)
            self.folder: Path = self._process_group.on_rank_zero(self._claim_folder)
            if self._log:
                on_error.callback(self._log.folder.abandon)
            self._checkpoints = Checkpoints(setup, learner, schedule, self._log, self.folder)
            self._start_or_resume()
            on_error.pop_all()
        setup.policy.run_dir = self.folder

    @property
    def is_finished(self) -> bool:
        """Whether a loop has trained to the end, saved and evaluated."""
        return self._has_ended_in_order and self.schedule.is_done

    @contextmanager
    def session(self) -> Iterator[Signals]:
        """Open all that training needs. Afterwards save, evaluate, and close it again."""
        self.reopen_envs()
        with Signals(self._process_group.size > 1) as signals, closing(self):
            self._open()
            try:
                yield signals
            except BaseException as ending:
                self._finish(ending, signals)
                raise
            self._finish(None, signals)

    @contextmanager
    def training(self) -> Iterator[None]:
        """The stretch up to a report, in which no code of the caller's runs."""
        with self.setup.rngs.in_effect(), self.learner.holding_weights():
            self.schedule.resume_clock()
            if reason := self.setup.envs.change_by_caller():
                self.rollouts.move_envs_here(reason)
            yield

    def finish_update(self, losses: Losses | None, signals: Signals) -> None:
        """Count the rollout's steps, and stop or save if any rank wants to."""
        counts = np.array([self.rollouts.commit(), self._checkpoints.is_due, signals.received or 0])
        self._process_group.all_reduce(counts)
        steps, self._is_save_due, must_stop = counts.tolist()
        self._reporter.note_update(losses)
        self.schedule.steps += steps
        if must_stop:
            signals.deliver()
        if self._is_save_due and not self.schedule.is_report_due:  # or the report will save
            self._save()

    def report(self, evaluation: Evaluation | None = None) -> Report:
        report = self._reporter.report(self.rollouts.collector.episodes, evaluation)
        self.schedule.last_report = report
        if evaluation is not None:
            self.schedule.eval_return = float(evaluation)
        if self._log:
            self._log.write(report, self.setup.policy)
        self._console.show(report)
        self._reporter.warn_of_unbounded_values()
        if self._is_save_due:
            self._save()
        report = replace(report, seconds=self.schedule.read_clock())  # logging counts too
        self.schedule.last_report = report
        return report

    def summary(self) -> Summary:
        return self._reporter.summary(self.evaluation, self._log.best_return if self._log else None)

    def reopen_envs(self) -> None:
        """After an earlier loop has closed them. All but the running episodes carries over."""
        if self.setup.envs.is_open:
            return
        old_state = self.rollouts.collector.mark()
        self.setup.envs.open()
        lost_changes = self.rollouts.start()  # with a new collector
        self.rollouts.collector.rewind(old_state)
        self._console.note_new_envs(self.schedule.steps, lost_changes)

    def close(self) -> None:
        self.evaluator.close()
        self.setup.envs.close()
        if self._log:
            self._log.close()

    def _claim_folder(self) -> Path:
        self._log = RunLog(self.setup.envs.name, self.config)
        return self._log.folder.path

    def _start_or_resume(self) -> None:
        checkpoint = self._checkpoints.restore()
        lost_changes = self.rollouts.start()
        if checkpoint:
            self._checkpoints.restore_collector(checkpoint, self.rollouts.collector)
        setup, envs, ranks = self.setup, self.setup.envs, self._process_group.size
        remarks = env_remarks(envs.reason, lost_changes)
        self._console.print(headline(envs.name, self.config, remarks, setup.mask_source, ranks))
        if self.schedule.steps:
            remark = ", where it is done already" if self.schedule.is_done else ""
            self._console.print(f"Resuming from step {self.schedule.steps:,}{remark}")
        if not checkpoint:
            self._begin()
            self._save()

    def _open(self) -> None:
        """A resumed run begins only here, and not at all if it had ended and is done."""
        self.evaluation = None
        if self._log:
            self._log.reopen()
        if not self._has_changed_folder:
            has_summary = bool(self._log and self._log.earlier_summary)
            had_ended = self._process_group.on_rank_zero(lambda: has_summary)
            if not (had_ended and self.schedule.is_done):
                self._begin()
        self._console.open_bar(self.schedule.last_report.steps)

    def _begin(self) -> None:
        """Nothing in the folder changes before this."""
        self._has_changed_folder, config = True, self.config
        if self.schedule.steps and self.setup.policy.normalises_observations is False:
            config = replace(config, norm_obs=False)  # format 1 could record true after --init-from
        if self._log:
            self._log.begin(config, self._checkpoints.log_size, self.schedule.last_report.steps)
        self.schedule.resume_clock()

    def _save(self) -> None:
        self._is_save_due = False
        self._checkpoints.save(self.rollouts.collector)

    def _finish(self, ending: BaseException | None, signals: Signals) -> None:
        """`ending` is what ended the loop early: a `break`, a signal or an error."""
        signals.is_deferring, self._has_ended_in_order = True, False
        is_orderly = ending is None or isinstance(ending, GeneratorExit)
        self.learner.close()
        self._console.close_bar()
        try:
            self._save_at_end(ending, signals)
            signals.is_deferring = False
            if is_orderly and not signals.received and self.config.eval_episodes and self._log:
                self.evaluation = self.evaluator.final()
        except VecpgError as error:
            ending = error
            raise
        finally:
            self._conclude(ending)
        self._has_ended_in_order = is_orderly
        if signals.received and ending is None:
            signals.deliver()

    def _save_at_end(self, ending: BaseException | None, signals: Signals) -> None:
        """Save, unless the weights may be half updated.

        They are whole after a `break`, after a signal that waited, and after an error in
        collecting. An update finds an env's errors before it changes any weight.
        """
        failed_before_update = isinstance(ending, EnvError)
        failed_before_update |= isinstance(ending, InputError) and not self.rollouts.awaits_update
        was_stopped = ending is None or isinstance(ending, GeneratorExit | KeyboardInterrupt)
        self.rollouts.discard()
        are_weights_whole = (was_stopped or failed_before_update) and not signals.broke_in
        if not (are_weights_whole and self._has_changed_folder):
            return
        if failed_before_update and not self._checkpoints.are_weights_finite():
            return
        if failed_before_update and self._process_group.size > 1:
            # A checkpoint needs all ranks, and the others may not know of the error.
            self._checkpoints.save_policy(to_archive(self.setup.policy))
            return
        self._is_save_due = False
        # A report that needs an evaluation is left for whoever resumes.
        has_unreported_steps = self.schedule.steps > self.schedule.last_report.steps
        if has_unreported_steps and not self.schedule.is_evaluation_due:
            self.report()
        self.schedule.resume_clock()
        self._save()

    def _conclude(self, ending: BaseException | None) -> None:
        """Print how the run went, and write its summary."""
        schedule, summary = self.schedule, self.summary()
        ended_early = schedule.is_done and schedule.progress < 1
        reached_target = schedule.eval_return if ended_early else None
        self._console.conclude(summary, reached_target, self.evaluation)
        if not self._log:
            return
        display_path = self._log.folder.display_path
        try:
            if self._has_changed_folder:
                self._log.write_summary(summary)
            else:
                self._log.write_new_evaluation(summary)
            if not isinstance(ending, StorageError):
                self._console.print(f"Saved to {display_path}")
        except StorageError:
            if not isinstance(ending, VecpgError):  # which this error would only hide
                raise
        if isinstance(ending, VecpgError):
            ending.add_note(
                f"The last checkpoint is from step {self._checkpoints.saved_steps:,}. "
                f"--resume {display_path} goes on from there."
            )
