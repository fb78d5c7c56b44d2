"""A sweep's work that trains: finding the search space, and scoring one trial."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from vecpg.commands.parallel_runs import with_fresh_modules
from vecpg.commands.search_spaces import defaults_in, search_space
from vecpg.errors import DivergenceError

if TYPE_CHECKING:
    from vecpg.trainer.loop import Trainer

Options = dict[str, Any]


class Outcome(NamedTuple):
    means: list[float]  # of the final returns, after each seed
    ending: str | None = None  # why the trial stopped early
    is_out_of_time: bool = False


def survey(env: Any, code: Options, fixed: Options) -> tuple[Options, Options]:
    """The search space for this env, and the defaults' point in it. Bad input fails here."""
    with _trainer(env, code, fixed, 0) as trainer:
        space = search_space(trainer.config, trainer.policy, fixed)
        return space, defaults_in(space, trainer.config)


def run_trial(
    env: Any,
    code: Options,
    options: Options,
    seeds: range,
    medians: dict[int, float],
    deadline: float,
) -> Outcome:
    """It is pruned once its mean falls below the median that others had after as many seeds."""
    returns: list[float] = []
    means: list[float] = []
    for seed in seeds:
        try:
            with _trainer(env, with_fresh_modules(code), options, seed) as trainer:
                if time.time() > deadline or any(time.time() > deadline for _ in trainer):
                    return Outcome(means, "out of time", is_out_of_time=True)
        except DivergenceError:
            return Outcome(means, "diverged")
        returns.append(trainer.summary["eval_return"])
        means.append(statistics.fmean(returns))
        if len(means) < len(seeds) and means[-1] < medians.get(len(means), means[-1]):
            return Outcome(means, f"pruned at {means[-1]:,.2f}")
    return Outcome(means)


@contextmanager
def _trainer(env: Any, code: Options, options: Options, seed: int) -> Iterator["Trainer"]:
    from vecpg.trainer.loop import UnattendedTrainer

    with tempfile.TemporaryDirectory() as folder:
        options = options | {"seed": seed, "run_dir": folder, "cores": 1}
        with UnattendedTrainer(env, quiet=True, curves=False, **options, **code) as trainer:
            yield trainer
