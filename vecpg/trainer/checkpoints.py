"""A run's checkpoint and its policy file, written in an order that survives a kill at any point."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from vecpg.algorithms.learner import Learner
from vecpg.errors import InputError, diverged
from vecpg.policy.storage import restore, to_archive
from vecpg.rollout.collector import Collector
from vecpg.system.files import (
    Archive,
    are_counts,
    are_finite_numbers,
    read_archive,
    reporting_damage,
    require_valid,
    write_archive,
)
from vecpg.system.run_files import CHECKPOINT_FILE, POLICY_FILE
from vecpg.trainer.log import RunLog
from vecpg.trainer.report import Report
from vecpg.trainer.schedule import Schedule
from vecpg.trainer.setup import Setup


@dataclass
class Checkpoints:
    """All ranks take part in saving and restoring. Only the one that has the `log` touches files.

    A checkpoint holds the length of the log, so resuming drops exactly the lines after it.
    """

    setup: Setup
    learner: Learner
    schedule: Schedule
    log: RunLog | None
    folder: Path
    log_size: int = 0  # at the checkpoint that was restored
    saved_steps: int = 0
    _policy_steps: int = 0  # of the policy file, which a fault can leave ahead of the checkpoint
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.setup.config.checkpoint_seconds

    def save(self, collector: Collector) -> None:
        """It may fall between two reports, so that the clock never shifts a report."""
        if not self.are_weights_finite():
            raise diverged("the weights")
        setup, schedule = self.setup, self.schedule
        seconds = schedule.read_clock()
        run_state = {
            "report": asdict(replace(schedule.last_report, evaluation=None)),
            "counts": [schedule.steps, seconds, schedule.collect_seconds, schedule.eval_return],
            "collector": collector.state(setup.process_group),
        }
        if self.log:
            self.log.flush()
            policy, learner = to_archive(setup.policy), self.learner.state()
            env = setup.envs.changes.to_archive(is_only_rank=setup.process_group.size == 1)
            env.description.update(time_limit=setup.time_limit, eval_env=setup.has_eval_env)
            description = policy.description | {
                "learner": learner.description,
                "run": run_state,
                "env": env.description,
                "log_size": self.log.folder.log_size,
            }
            arrays = policy.arrays | learner.arrays | env.arrays
            write_archive(self.folder / CHECKPOINT_FILE, Archive(description, arrays))
            self.saved_steps = schedule.steps
            self.save_policy(policy)
        self._saved_at = time.monotonic()

    def save_policy(self, policy: Archive) -> None:
        """Write the policy file, unless it holds a later policy."""
        steps = self.schedule.steps
        if self.log and steps >= self._policy_steps:
            stamped = Archive(policy.description | {"steps": steps}, policy.arrays)
            write_archive(self.folder / POLICY_FILE, stamped)
            self._policy_steps = steps

    def are_weights_finite(self) -> bool:
        return all(weights.isfinite().all() for weights in self.setup.policy.parameters())

    def restore(self) -> Archive | None:
        """Load the folder's checkpoint, if it has one, into all but the collector."""
        checkpoint = self.setup.process_group.on_rank_zero(self._read)
        if checkpoint:
            with reporting_damage(self.folder / CHECKPOINT_FILE):
                self._restore(checkpoint)
        return checkpoint

    def restore_collector(self, checkpoint: Archive, collector: Collector) -> None:
        with reporting_damage(self.folder / CHECKPOINT_FILE):
            collector.restore(checkpoint.description["run"]["collector"], self.setup.process_group)

    def _read(self) -> Archive | None:
        assert self.log
        file, policy_file = self.folder / CHECKPOINT_FILE, self.folder / POLICY_FILE
        if not file.exists():
            if self.log.folder.log_size_on_disk() or policy_file.exists():
                raise InputError(
                    f"{file} is missing, so the run cannot go on. Start a new one from its policy "
                    "with --init-from."
                )
            return None
        self.log.read_earlier_results()
        with suppress(InputError):  # the checkpoint can replace the policy file
            policy = read_archive(policy_file).description
            steps = policy.get("steps", self.log.earlier_summary.get("steps", 0))
            self._policy_steps = steps if are_counts(steps) else 0
        return read_archive(file)

    def _restore(self, checkpoint: Archive) -> None:
        setup, schedule = self.setup, self.schedule
        description, arrays = checkpoint
        restore(setup.policy, checkpoint, self.folder / CHECKPOINT_FILE, is_same_task=True)
        stored_limit = description["env"].get("time_limit", setup.time_limit)
        if stored_limit != setup.time_limit:
            raise InputError(
                f"that run's env has the time limit {stored_limit}, not {setup.time_limit}, and a "
                "resumed run keeps it; --init-from starts a new one"
            )
        self.learner.restore(Archive(description["learner"], arrays))
        setup.envs.changes.restore(Archive(description["env"], arrays))

        report = Report.from_stored(description["run"]["report"])
        steps, seconds, collect_seconds, eval_return = description["run"]["counts"]
        require_valid(
            are_counts(steps, description["log_size"]) and steps >= report.steps, "its counts"
        )
        require_valid(are_finite_numbers(seconds, collect_seconds, minimum=0), "the time taken")
        require_valid(eval_return is None or are_finite_numbers(eval_return), "its last return")
        schedule.steps, schedule.last_report, schedule.eval_return = steps, report, eval_return
        schedule.seconds, schedule.collect_seconds = seconds, collect_seconds
        self.saved_steps, self.log_size = steps, description["log_size"]
