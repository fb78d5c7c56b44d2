"""`vecpg.Trainer`: a run that the caller loops over."""

import atexit
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, Self, Unpack
from weakref import WeakSet

from vecpg.envs.source import EnvSource
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.rollout.collector import Collector
from vecpg.trainer.env_access import EnvAccess
from vecpg.trainer.evaluation import Evaluation
from vecpg.trainer.job import Job, TrainKeywords
from vecpg.trainer.loop import training_loop
from vecpg.trainer.report import Report, Summary
from vecpg.trainer.run import Run


class Trainer:
    """A run that yields a `Report` every `report_steps` steps.

    Leaving the loop saves and evaluates the policy, and closes the envs that vecpg made. A new loop
    goes on from there with fresh episodes. Python cannot raise an error out of a `break`, so one
    that follows it is raised by `close`, by `with`, or by the next use of the trainer.

    Args:
        env: The env, in any form that `vecpg.train` takes.
        **options: The keyword arguments of `vecpg.train`, except `num_seeds`.

    Attributes:
        config: The options in effect, with all defaults filled in.
        learner: The run's `Learner`.
        rank: This process's rank under torchrun, and otherwise 0.
    """

    def __init__(self, env: object = None, **options: Unpack[TrainKeywords]) -> None:
        job = Job.from_arguments(env, options)
        self._run = Run(job, caller_runs_between_reports=True)
        self.config, self.learner = self._run.config, self._run.learner
        self.rank = job.process_group.rank
        self._loops: WeakSet[Generator[Report]] = WeakSet()
        self._pending_error: BaseException | None = None
        self._is_closing = False

    def __iter__(self) -> Iterator[Report]:
        self._raise_pending_error()
        loop = self._reports()
        self._loops.add(loop)
        return loop

    @property
    def policy(self) -> Policy:
        return self._checked_run().setup.policy

    @property
    def run_dir(self) -> Path:
        return self._checked_run().folder

    @property
    def report(self) -> Report:
        """The latest report."""
        return self._checked_run().schedule.last_report

    @property
    def evaluation(self) -> Evaluation | None:
        """The final evaluation, once the loop has ended. Only rank 0 has one."""
        return self._checked_run().evaluation

    @property
    def summary(self) -> Summary:
        """What summary.json holds."""
        return self._checked_run().summary()

    @property
    def collector(self) -> Collector:
        return self._run.rollouts.collector

    @property
    def buffer(self) -> RolloutBuffer:
        """The latest rollout."""
        return self.collector.buffer

    @property
    def envs(self) -> Any:
        """The envs in training, with gymnasium's `call`, `get_attr` and `set_attr`."""
        self._checked_run().reopen_envs()
        envs = self._run.setup.envs
        if not isinstance(envs.source, EnvSource):  # the user's own vector env
            return envs.source
        return EnvAccess(lambda: envs.current, envs.changes)

    def close(self) -> None:
        """End a loop that is under way, as `break` would, and close the envs that vecpg made."""
        self._is_closing = True
        for loop in list(self._loops):
            loop.close()
        self._is_closing = False
        self.learner.close()
        self._run.close()
        self._raise_pending_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reports(self) -> Generator[Report]:
        atexit.register(self.close)  # Python would end an open loop only once it cannot save
        loop = training_loop(self._run)
        try:
            for report in loop:  # noqa: UP028, as `yield from` would close the loop by itself
                yield report
        finally:
            atexit.unregister(self.close)
            try:
                loop.close()  # which after a `break` saves and evaluates
            except BaseException as error:
                self._pending_error = error
                if not self._is_closing:  # the trainer may never be used again
                    print(f"error: {error}" if str(error) else "Interrupted", file=sys.stderr)

    def _checked_run(self) -> Run:
        self._raise_pending_error()
        return self._run

    def _raise_pending_error(self) -> None:
        error, self._pending_error = self._pending_error, None
        if error:
            raise error
