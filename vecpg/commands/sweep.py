"""`vecpg sweep`: a search for good options, on Optuna."""

import math
import statistics
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from vecpg.commands.parallel_runs import ParallelRuns, Task
from vecpg.commands.search_spaces import SearchSpace, suggest, to_options
from vecpg.commands.seeds import train_seeds
from vecpg.commands.sweep_trials import Outcome, find_search_space, run_trial
from vecpg.config.defaults import resolve
from vecpg.config.kinds import number, whole
from vecpg.config.options import Config, Role, as_flags, flag, options_with
from vecpg.config.toml_file import is_from_earlier_format, storable, write_options
from vecpg.envs.adapters.other_libraries import is_batched
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError, require_extra
from vecpg.runs.folder import read_summary, require_unused
from vecpg.system.files import reporting_write_errors
from vecpg.trainer.job import Job, TrainKeywords

if TYPE_CHECKING:
    from optuna import Study, Trial

BEST_FILE = "best.toml"

_JOURNAL_FILE, _FIXED_FILE = "trials.log", "fixed.toml"
_DEFAULT_TRIALS = 40
_TRIALS_BEFORE_PRUNING = 4
_FRESH_SEEDS = 1000  # above the first seed, and so above every trial's


class Sweep(NamedTuple):
    """The result of `sweep`.

    Attributes:
        options: The winning trial's options, with those that were fixed.
        eval_returns: The winner's returns on fresh seeds. Its score in the search is too hopeful.
        config_file: The same options as a file for `config=`.
        study: Optuna's study, with every trial.
    """

    options: dict[str, Any]
    eval_returns: list[float]
    config_file: Path
    study: Study


def sweep(
    env: object = None,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    seeds_per_trial: int = 3,
    final_seeds: int = 5,
    storage: str | None = None,
    **options: Unpack[TrainKeywords],
) -> Sweep:
    """Search for the options with the best final evaluation.

    The same call with the same `run_dir` goes on with the search, also from another machine.

    Args:
        env: The env, in any form that `vecpg.train` takes but a vector env.
        trials: Trials in all, with those of an earlier start (default: 40 without `seconds`).
        seconds: The time to search for (default: no limit).
        seeds_per_trial: The number of runs that a trial's score is the mean of.
        final_seeds: The number of fresh seeds that the winner is trained on.
        storage: The URL of an Optuna database that machines share (default: a file in `run_dir`).
        **options: Keyword arguments of `vecpg.train`. These stay fixed.
    """
    require_extra("sweep", "sweep", "optuna")
    if trials is not None:
        trials = whole(1, 100_000).check("--trials", trials)
    if seconds is not None:
        number(0, above=True).check("--seconds", seconds)
    seeds_per_trial = whole(1, _FRESH_SEEDS).check("--seeds-per-trial", seeds_per_trial)
    final_seeds = whole(0, 1000).check("--final-seeds", final_seeds)
    job = Job.from_arguments(env, options)
    has_run_options = "num_seeds" in job.settings or "resume" in job.settings
    if is_batched(env) or job.process_group.size > 1 or has_run_options:
        raise InputError("a sweep takes no vector env, torchrun, num_seeds or resume")
    config = resolve(job.settings)
    if not config.eval_episodes:
        raise InputError("a sweep scores by evaluation, so it needs --eval-episodes of 1 or more")
    source = EnvSource.for_training(job.env, config)
    name = f"{source.name}-{job.settings.get('algo', 'auto')}"
    new_folder = f"runs/{name.replace('/', '_')}-sweep-{time.strftime('%Y%m%d-%H%M%S')}"
    fixed = job.settings.without(options_with(Role.UNSTORED) | {"cores", "seed"})
    search = _Search(
        job=job._replace(settings=fixed),
        config=config,
        name=name,
        folder=Path(config.run_dir or new_folder).expanduser().absolute(),
        storage=storage,
        seeds=range(config.seed, config.seed + seeds_per_trial),
        trials=trials or (None if seconds else _DEFAULT_TRIALS),
        deadline=time.time() + (seconds or math.inf),
    )
    return search.conclude(search.run(source), final_seeds)


@dataclass
class _Search:
    job: Job  # with the options that stay fixed
    config: Config  # of the command
    name: str
    folder: Path
    storage: str | None
    seeds: range
    trials: int | None
    deadline: float

    def run(self, source: EnvSource) -> Study:
        """Trials are drawn and recorded in their own order, so no timing changes the search."""
        cores = self.config.cores
        with closing(ParallelRuns(source, self.job, cores)) as runs:
            ((space, defaults),) = runs.map([(find_search_space,)])
            if not space:
                raise InputError("the options that you gave leave nothing to search. Give fewer.")
            study = self._claim()
            of_defaults = [t for t in study.get_trials(False) if "fixed_params" in t.system_attrs]
            if all(trial.state.name == "FAIL" for trial in of_defaults):
                study.enqueue_trial(defaults)
            parts = [self.name, f"searching {' '.join(space)}", f"--run-dir {self.folder}"]
            if runs.reason and cores > 1:
                parts.append(f"the trials take turns in this process, {runs.reason}")
            self._say(" | ".join(parts))
            running: deque[Trial] = deque()
            try:
                # With some trials in hand, a core that finishes early need not wait for the others.
                for outcome in runs.map(self._tasks(study, space, running), ahead=2 * cores - 1):
                    self._record(study, running.popleft(), outcome)
            finally:
                for trial in running:
                    _fail(study, trial)
        return study

    def _tasks(self, study: Study, space: SearchSpace, running: deque[Trial]) -> Iterator[Task]:
        import optuna

        while time.time() < self.deadline:
            if self.trials and _finished(study) + len(running) >= self.trials:
                return
            running.append(trial := study.ask())
            seed = (self.seeds[0] * 1_000_003 + trial.number) % 2**32
            with warnings.catch_warnings(action="ignore"):  # that the sampler's options are new
                study.sampler = optuna.samplers.TPESampler(
                    multivariate=True, constant_liar=True, seed=seed
                )
            options = to_options(suggest(trial, space))
            yield run_trial, options, self.seeds, _medians(study), self.deadline

    def _record(self, study: Study, trial: Trial, outcome: Outcome) -> None:
        from optuna.trial import TrialState

        for seeds, mean in enumerate(outcome.means, 1):
            trial.report(mean, seeds)
        result = outcome.early_end or f"{outcome.means[-1]:,.2f}"
        if outcome.is_out_of_time:
            _fail(study, trial)
        elif outcome.early_end:
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, outcome.means[-1])
        if outcome.means or not outcome.is_out_of_time:
            self._say(
                f"trial {trial.number:>3}  {result:>18}  {as_flags(to_options(trial.params))}"
            )

    def conclude(self, study: Study, final_seeds: int) -> Sweep:
        """Write the winner's options, and train it on fresh seeds."""
        if not any(trial.state.name == "COMPLETE" for trial in study.trials):
            raise InputError("no trial finished. Raise --seconds, or lower --total-timesteps.")
        best, file = study.best_trial, self.folder / BEST_FILE
        winner = self.job.with_options(**to_options(best.params))
        write_options(file, winner.settings)
        self._say(f"Trial {best.number} won with {best.value:,.2f}. Train it with --config {file}")
        folders = []
        if final_seeds:
            final = winner.with_options(
                seed=self.seeds[0] + _FRESH_SEEDS,
                num_seeds=final_seeds,
                cores=self.config.cores,
                run_dir=self.folder / f"trial-{best.number}",
                resume=True,
                quiet=self.config.quiet,
                curves=self.config.curves,
            )
            folders = train_seeds(final)
        eval_returns = [read_summary(folder)["eval_return"] for folder in folders]
        return Sweep(dict(winner.settings), eval_returns, file, study)

    def _claim(self) -> Study:
        """The study, unless its trials had other fixed options and so would not be comparable."""
        with reporting_write_errors(self.folder):
            if not (self.folder / _FIXED_FILE).exists():
                require_unused(self.folder)
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / _FIXED_FILE).touch()
        if is_from_earlier_format(self.folder / _FIXED_FILE):
            raise InputError(
                "another version of vecpg started that sweep, and new trials would not compare "
                f"with its own. Its {BEST_FILE} still works; to search on, start a new sweep."
            )
        study = self._study()
        fixed = {name: repr(value) for name, value in storable(self.job.settings).items()}
        fixed |= {"seed": str(self.seeds[0]), "seeds_per_trial": str(len(self.seeds))}
        stored = study.user_attrs.get("fixed", fixed)
        for name in sorted(fixed | stored):
            if fixed.get(name) != stored.get(name):
                raise InputError(
                    f"that sweep has other fixed options: its {flag(name)} is "
                    f"{stored.get(name, 'not given')}. Give the same, or start a new sweep."
                )
        study.set_user_attr("fixed", fixed)
        write_options(self.folder / _FIXED_FILE, self.job.settings)
        return study

    def _study(self) -> Study:
        import optuna
        from optuna.storages.journal import JournalFileBackend

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = JournalFileBackend(str(self.folder / _JOURNAL_FILE)) if not self.storage else None
        try:
            return optuna.create_study(
                storage=optuna.storages.JournalStorage(journal) if journal else self.storage,
                study_name=self.name,
                direction="maximize",
                load_if_exists=True,
            )
        except Exception as error:  # each database driver has errors of its own
            raise InputError(f"cannot open the sweep's storage: {error}") from error

    def _say(self, line: str) -> None:
        if not self.config.quiet:
            print(line, flush=True)


def _finished(study: Study) -> int:
    return sum(trial.state.name in ("COMPLETE", "PRUNED") for trial in study.get_trials(False))


def _fail(study: Study, trial: Trial) -> None:
    from optuna.trial import TrialState

    study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)


def _medians(study: Study) -> dict[int, float]:
    """By the number of seeds so far: the median of the complete trials' mean returns."""
    means = [t.intermediate_values for t in study.get_trials(False) if t.state.name == "COMPLETE"]
    if len(means) < _TRIALS_BEFORE_PRUNING:
        return {}
    return {seeds: statistics.median(mean[seeds] for mean in means) for seeds in means[0]}
