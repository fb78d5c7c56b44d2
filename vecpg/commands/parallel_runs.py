"""Whole runs side by side, for seeds and sweeps. Each sees the env as the caller's process does."""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle

from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.rollout.workers.placement import new_interpreters_if_equal
from vecpg.rollout.workers.processes import Processes, ResultBeforeRestart, require_portable
from vecpg.system import forking
from vecpg.trainer.job import Job

Task = tuple[object, ...]  # a function, and the arguments that it takes after the job


class ParallelRuns:
    """Calls functions of one job in other processes, or in turn in this one if it must.

    In that case, `reason` says why.
    """

    def __init__(self, source: EnvSource, job: Job, processes: int) -> None:
        self._runner = _Runner(source, job)
        state = self._runner.snapshot()
        obstacle = forking.fork_obstacle() or forking.autograd_obstacle()
        obstacle = obstacle or (state.uncopyable and f"{state.uncopyable} cannot be copied")
        if obstacle:
            self._processes = self._new_interpreters(processes)
        else:
            self._processes = Processes(processes, self._runner, fork=True)
        self.reason = f"as {obstacle}" if self._processes is None else None

    def map(
        self,
        tasks: Iterable[Task],
        watch: Callable[[], None] = lambda: None,
        ahead: int = sys.maxsize,
    ) -> Iterator[Any]:
        """Yield the tasks' results in order. `Processes.map` explains `watch` and `ahead`."""
        if self._processes is not None:
            yield from self._processes.map(tasks, watch, ahead)
            return
        for task in tasks:
            result = self._runner.run(*task)
            watch()
            yield result

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()

    def _new_interpreters(self, count: int) -> Processes | None:
        state = self._runner.snapshot(whole_packages=True)
        if state.has_user_code and not forking.is_command:
            return None

        def start() -> Processes:
            require_portable(self._runner, "")
            return Processes(count, self._runner, fork=False)

        def checksums_of(processes: Processes) -> object:
            return processes.ask("call_payload", [("checksums_of_packages",)])[0]

        return new_interpreters_if_equal(start, checksums_of, state)


class _Runner:
    """What each process has a copy of."""

    def __init__(self, source: EnvSource, job: Job) -> None:
        self._source, self._job = source, job

    def __call__(self, function: Callable[..., object], *arguments: object) -> object:
        """Run a task in a worker."""
        state = self.snapshot()
        result = self.run(function, *arguments)
        # The next run must not see what this one wrote to shared state.
        return ResultBeforeRestart(result) if state.changed() else result

    def checksums_of_packages(self) -> dict[str, int | None]:
        return self.snapshot(whole_packages=True).checksums

    def snapshot(self, whole_packages: bool = False) -> SharedState:
        return self._source.shared_state((), whole_packages, **self._job.code._asdict())

    def run(self, function: Any, *arguments: object) -> object:
        return function(with_fresh_modules(self._job), *arguments)


def with_fresh_modules(job: Job) -> Job:
    """Training changes a module in place. Pickle also copies an extra loss's ties to it."""
    parts = [*job.code.modules.values(), job.code.extra_loss]
    if not any(hasattr(part, "state_dict") for part in parts):
        return job
    try:
        copy = pickle.loads(cloudpickle.dumps(job.code._replace(eval_env=None)))
    except Exception as error:
        raise InputError(
            f"your modules cannot be copied for each run ({error}). Pass functions that make them."
        ) from error
    return job._replace(code=copy._replace(eval_env=job.code.eval_env))
