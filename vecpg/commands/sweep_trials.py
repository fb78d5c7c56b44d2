"""A sweep's work that trains: finding the search space, and scoring one trial."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from vecpg.commands.parallel_runs import with_fresh_modules
from vecpg.commands.search_spaces import Point, SearchSpace, default_point, search_space
from vecpg.errors import DivergenceError
from vecpg.trainer.job import Job

if TYPE_CHECKING:
    from vecpg.trainer.run import Run


class Outcome(NamedTuple):
    means: list[float]  # of the final returns so far, after each seed
    early_end: str | None = None  # why the trial stopped early
    is_out_of_time: bool = False


def find_search_space(job: Job) -> tuple[SearchSpace, Point]:
    """The search space for this job, and the defaults' point in it. Bad input fails here."""
    with _scratch_run(job, seed=0) as run:
        space = search_space(run.config, run.setup.policy, job.settings)
        return space, default_point(space, run.config)


def run_trial(
    job: Job, options: Point, seeds: range, medians: dict[int, float], deadline: float
) -> Outcome:
    """It is pruned once its mean falls below the median that others had after as many seeds."""
    from vecpg.trainer.loop import training_loop  # the parent does without torch

    returns: list[float] = []
    means: list[float] = []
    for seed in seeds:
        try:
            with (
                _scratch_run(with_fresh_modules(job).with_options(**options), seed) as run,
                closing(training_loop(run)) as reports,
            ):
                if time.time() > deadline or any(time.time() > deadline for _ in reports):
                    return Outcome(means, "out of time", is_out_of_time=True)
        except DivergenceError:
            return Outcome(means, "diverged")
        assert run.evaluation is not None
        returns.append(run.evaluation)
        means.append(statistics.fmean(returns))
        if len(means) < len(seeds) and means[-1] < medians.get(len(means), means[-1]):
            return Outcome(means, f"pruned at {means[-1]:,.2f}")
    return Outcome(means)


@contextmanager
def _scratch_run(job: Job, seed: int) -> Iterator[Run]:
    from vecpg.trainer.run import Run

    with tempfile.TemporaryDirectory() as folder:
        job = job.with_options(seed=seed, run_dir=folder, cores=1, quiet=True, curves=False)
        with closing(Run(job, caller_runs_between_reports=False)) as run:
            yield run
