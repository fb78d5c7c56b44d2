"""The training loop: collect, update, report."""

import atexit
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

import numpy as np

from vecpg.algorithms.learner import Losses
from vecpg.envs.source import EnvSource
from vecpg.errors import EnvError, InputError
from vecpg.policy.model import Module
from vecpg.policy.policy import Policy
from vecpg.rollout.buffer import RolloutBuffer
from vecpg.rollout.collector import Mark
from vecpg.trainer.env_access import EnvAccess
from vecpg.trainer.evaluation import Evaluation
from vecpg.trainer.evaluator import Evaluator
from vecpg.trainer.recorder import Recorder
from vecpg.trainer.report import Report
from vecpg.trainer.setup import Setup
from vecpg.trainer.signals import Interrupts

if TYPE_CHECKING:
    from vecpg.engines.torch.engine import ExtraLoss


class Trainer:
    """A run that yields a `Report` as it goes. It takes the arguments of `train`.

    Leaving the loop saves and evaluates the policy, and closes the envs that vecpg made. A new loop
    goes on from there with fresh episodes. Python cannot raise an error out of a `break`, so one
    that follows it is raised by `close`, by `with`, or by the next use of the trainer.
    """

    _caller_runs_between_reports = True

    def __init__(
        self,
        env: Any = None,
        *,
        eval_env: Any = None,
        encoder: Module = None,
        actor: Module = None,
        critic: Module = None,
        extra_loss: "ExtraLoss | None" = None,
        **options: Any,
    ) -> None:
        modules = {"encoder": encoder, "actor": actor, "critic": critic}
        self._pending_error: BaseException | None = None
        self._setup = setup = Setup(
            env, options, modules, extra_loss, self._caller_runs_between_reports
        )
        self.config, self.rank = setup.config, setup.process_group.rank
        with ExitStack() as on_error:
            on_error.callback(setup.envs.close)
            self._evaluator = Evaluator(setup, env, eval_env)
            on_error.callback(self._evaluator.close)
            self.learner = setup.new_learner(extra_loss)
            self._recorder = Recorder(setup, self.learner, eval_env is not None)
            on_error.callback(self._recorder.abandon)
            self._recorder.introduce(self._attach())
            if not self._recorder.is_resumed:
                self._recorder.begin()
            on_error.pop_all()
        setup.policy.run_dir = self._recorder.path
        self._loops: WeakSet[Generator[Report, None, None]] = WeakSet()
        self._has_ended = self._is_updating = self._is_closing = False

    def __iter__(self) -> Iterator[Report]:
        self._raise_pending_error()
        loop = self._loop()
        self._loops.add(loop)
        return loop

    def _loop(self) -> Generator[Report, None, None]:
        if self._has_ended and self._recorder.is_done:
            return
        self._reopen()
        ending: BaseException | None = None
        try:
            with (
                Interrupts(self._setup.process_group.size > 1) as interrupts,
                ExitStack() as at_end,
            ):
                at_end.callback(self._release)
                # Python would end a loop that is left open only once it can no longer save.
                at_end.callback(atexit.unregister, atexit.register(self.close))
                self._recorder.open()
                try:
                    while not self._recorder.is_done:
                        with self._setup.streams.in_effect(), self.learner.holding_weights():
                            self._train_until_report(interrupts)
                        yield self.report
                except BaseException as error:
                    ending = error
                    raise
                finally:
                    self._finish(ending, interrupts)
        except BaseException as error:
            if error is ending or not isinstance(ending, GeneratorExit):
                raise
            self._pending_error = error
            if not self._is_closing:  # the trainer may never be used again
                print(f"error: {error!s}" if str(error) else "Interrupted", file=sys.stderr)

    def _train_until_report(self, interrupts: Interrupts) -> None:
        recorder, process_group = self._recorder, self._setup.process_group
        recorder.start_clock()
        if self._caller_runs_between_reports and (reason := self._setup.envs.change_by_caller()):
            self._move_envs_here(reason)
        must_save = False
        while not recorder.is_report_due:
            steps = self.collector.episodes.steps
            losses = self._collect_and_update(interrupts)
            # Summed, so that all ranks report, save and stop at the same update.
            news = self.collector.episodes.steps - steps, recorder.is_save_due, interrupts.received
            process_group.all_reduce(table := np.array([own or 0 for own in news], np.int64))
            steps, must_save, must_stop = table.tolist()
            recorder.count(steps, losses)
            if must_stop:
                interrupts.deliver()
            if must_save and not recorder.is_report_due:
                recorder.save()
            interrupts.release()
        evaluation = self._evaluator.in_passing() if recorder.is_evaluation_due else None
        interrupts.held = True
        recorder.record(evaluation, save=must_save)
        interrupts.release()

    def _collect_and_update(self, interrupts: Interrupts) -> Losses | None:
        started, mark = time.perf_counter(), self.collector.mark()
        try:
            rollout = self._collect(mark)
            interrupts.held = self._is_updating = True
            self._recorder.collect_seconds += time.perf_counter() - started
            losses = self.learner.update(rollout, self._recorder.progress)
        except EnvError:  # which an update finds before it changes any weight
            self.collector.rewind(mark)
            self._is_updating = False
            raise
        self._is_updating = False
        return losses

    def _collect(self, mark: Mark) -> RolloutBuffer:
        rollout = self.collector.collect()
        if not (reason := self._setup.envs.change_by_envs()):
            return rollout
        self.collector.rewind(mark)  # each worker changed only its own copy
        self._move_envs_here(reason)
        return self.collector.collect()

    def _move_envs_here(self, reason: str) -> None:
        envs = self._setup.envs
        envs.move_here(reason)
        self._recorder.remark_on_new_envs(envs.changes.replay(envs.current), reason)
        self.collector.use_envs(envs.current, self._setup.episode_seed(self._recorder.steps))

    def _finish(self, ending: BaseException | None, interrupts: Interrupts) -> None:
        """`ending` is what ended the loop early: a `break`, a signal or a fault."""
        recorder, interrupts.held, self._has_ended = self._recorder, True, False
        is_break = ending is None or isinstance(ending, GeneratorExit)
        was_interrupted = bool(interrupts.received) or isinstance(ending, KeyboardInterrupt)
        self.learner.close()
        with recorder.concluding(ending):
            if not interrupts.broke_in and (is_break or isinstance(ending, KeyboardInterrupt)):
                recorder.save_at_end()
            elif isinstance(ending, EnvError | InputError) and not self._is_updating:
                recorder.save_after_fault()
            interrupts.held = False
            if is_break and not was_interrupted and self.config.eval_episodes and not self.rank:
                recorder.evaluated(self._evaluator.at_end())
        self._has_ended = is_break
        if interrupts.received and ending is None:
            interrupts.deliver()

    @property
    def policy(self) -> Policy:
        self._raise_pending_error()
        return self._setup.policy

    @property
    def run_dir(self) -> Path:
        self._raise_pending_error()
        return self._recorder.path

    @property
    def report(self) -> Report:
        """The latest one."""
        self._raise_pending_error()
        return self._recorder.report

    @property
    def evaluation(self) -> Evaluation | None:
        """The final evaluation, once the loop has ended. Only rank 0 has one."""
        self._raise_pending_error()
        return self._recorder.evaluation

    @property
    def summary(self) -> dict[str, Any]:
        """What summary.json holds."""
        self._raise_pending_error()
        return self._recorder.summary()

    @property
    def envs(self) -> Any:
        """The envs in training, with gymnasium's `call`, `get_attr` and `set_attr`."""
        self._raise_pending_error()
        self._reopen()
        envs = self._setup.envs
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
        self._release()
        self._raise_pending_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _raise_pending_error(self) -> None:
        error, self._pending_error = self._pending_error, None
        if error:
            raise error

    def _release(self) -> None:
        self._evaluator.close()
        self._setup.envs.close()
        self._recorder.close()

    def _reopen(self) -> None:
        if self._setup.envs.current is None:
            self._setup.envs.open()
            self._recorder.remark_on_new_envs(self._attach())

    def _attach(self) -> list[str]:
        """Returns those of the caller's changes to earlier envs that these lack."""
        envs = self._setup.envs
        dropped = envs.changes.replay(envs.current)
        self.collector = self._setup.new_collector(self.learner, self._recorder.steps)
        self.buffer = self.collector.buffer
        self._recorder.follow(self.collector)
        return dropped


class UnattendedTrainer(Trainer):
    """For a loop of vecpg's own, between whose reports no code of the user's runs."""

    _caller_runs_between_reports = False
