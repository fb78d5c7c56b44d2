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
from typing import Any, NamedTuple

from vecpg.commands.parallel_runs import ParallelRuns, Task
from vecpg.commands.search_spaces import suggest, to_options
from vecpg.commands.seeds import train_seeds
from vecpg.commands.sweep_trials import Outcome, run_trial, survey
from vecpg.commands.train import USER_CODE
from vecpg.config.defaults import resolve
from vecpg.config.kinds import number, whole
from vecpg.config.options import NOT_STORED, as_flags, flag
from vecpg.config.precedence import layered
from vecpg.config.toml_file import storable, write_options
from vecpg.envs.adapters.other_libraries import is_batched
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError, require_extra
from vecpg.runs.folder import read_summary, require_unused
from vecpg.system.files import writing

BEST_FILE = "best.toml"

_JOURNAL_FILE, _FIXED_FILE = "trials.log", "fixed.toml"
_DEFAULT_TRIALS = 40
_TRIALS_BEFORE_PRUNING = 4
_FRESH_SEEDS = 1000  # above the first seed, and so above every trial's
_OF_THE_COMMAND = NOT_STORED | {"cores", "seed"}


class Sweep(NamedTuple):
    """`eval_returns` are the winner's on fresh seeds: its score in the search is too hopeful."""

    options: dict[str, Any]
    eval_returns: list[float]
    config_file: Path
    study: Any


def sweep(
    env: Any = None,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    seeds_per_trial: int = 3,
    final_seeds: int = 5,
    storage: str | None = None,
    **options: Any,
) -> Sweep:
    """Search for the options with the best final evaluation. Those that are given stay fixed.

    The same call with the same `run_dir` goes on with the search, also from another machine.
    """
    require_extra("sweep", "sweep", "optuna")
    trials = trials if seconds or trials is not None else _DEFAULT_TRIALS
    _check(trials=trials, seconds=seconds, seeds_per_trial=seeds_per_trial, final_seeds=final_seeds)
    code = {name: options.pop(name) for name in USER_CODE if name in options}
    given, process_group = layered(env, options)
    if is_batched(env) or process_group.size > 1 or given.keys() & {"num_seeds", "resume"}:
        raise InputError("a sweep takes no vector env, torchrun, num_seeds or resume")
    config = resolve(given)
    if not config.eval_episodes:
        raise InputError("a sweep scores by evaluation, so it needs --eval-episodes of 1 or more")
    source = EnvSource.for_training(env, config)
    default = (
        f"runs/{source.name.replace('/', '_')}-{config.algo}-sweep-{time.strftime('%Y%m%d-%H%M%S')}"
    )
    search = _Search(
        None if config.env_id else env,
        {name: given[name] for name in given if name not in _OF_THE_COMMAND},
        code,
        range(config.seed, config.seed + seeds_per_trial),
        Path(config.run_dir or default).expanduser().absolute(),
        storage,
        f"{source.name}-{config.algo}",
        trials,
        time.time() + (seconds or math.inf),
        config.quiet,
    )
    search.run(source, config.cores)
    return search.conclude(final_seeds, config.cores, config.curves)


def _check(**values: Any) -> None:
    kinds = {"trials": whole(1, 100_000), "seconds": number(0, above=True)}
    kinds |= {"seeds_per_trial": whole(1, _FRESH_SEEDS), "final_seeds": whole(0, 1000)}
    for name, value in values.items():
        if value is not None and not kinds[name].accepts(value):
            raise InputError(f"{flag(name)} must be {kinds[name].expected}; got {value!r}")


@dataclass
class _Search:
    env: Any
    fixed: dict[str, Any]
    code: dict[str, Any]
    seeds: range
    folder: Path
    storage: str | None
    name: str
    trials: int | None
    deadline: float
    quiet: bool

    def run(self, source: EnvSource, cores: int) -> None:
        """Trials are drawn and recorded in their own order, so no timing changes the search."""
        with closing(ParallelRuns(source, self.env, self.code, cores)) as runs:
            ((self.space, first),) = runs.map([(survey, self.fixed)])
            if not self.space:
                raise InputError("the options that you gave leave nothing to search. Give fewer.")
            study = self._claim()
            earlier = [own for own in study.get_trials(False) if "fixed_params" in own.system_attrs]
            if all(own.state.name == "FAIL" for own in earlier):
                study.enqueue_trial(first)
            parts = [self.name, f"searching {' '.join(self.space)}", f"--run-dir {self.folder}"]
            if runs.reason and cores > 1:
                parts.append(f"the trials take turns in this process, {runs.reason}")
            self._say(" | ".join(parts))
            running: deque[Any] = deque()
            try:
                # With some trials in hand, a core that finishes early need not wait for the others.
                for outcome in runs.map(self._tasks(study, running), ahead=2 * cores - 1):
                    self._record(study, running.popleft(), outcome)
            finally:
                for trial in running:
                    _fail(study, trial)

    def _tasks(self, study: Any, running: deque[Any]) -> Iterator[Task]:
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
            options = self.fixed | to_options(suggest(trial, self.space))
            yield run_trial, options, self.seeds, _medians(study), self.deadline

    def _record(self, study: Any, trial: Any, outcome: Outcome) -> None:
        from optuna.trial import TrialState

        for seeds, mean in enumerate(outcome.means, 1):
            trial.report(mean, seeds)
        result = outcome.ending or f"{outcome.means[-1]:,.2f}"
        if outcome.is_out_of_time:
            _fail(study, trial)
        elif outcome.ending:
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, outcome.means[-1])
        if outcome.means or not outcome.is_out_of_time:
            self._say(
                f"trial {trial.number:>3}  {result:>18}  {as_flags(to_options(trial.params))}"
            )

    def conclude(self, final_seeds: int, cores: int, curves: bool) -> Sweep:
        study = self._study()
        if not any(trial.state.name == "COMPLETE" for trial in study.trials):
            raise InputError("no trial finished. Raise --seconds, or lower --total-timesteps.")
        best, file = study.best_trial, self.folder / BEST_FILE
        options = self.fixed | to_options(best.params)
        write_options(file, options)
        self._say(f"Trial {best.number} won with {best.value:,.2f}. Train it with --config {file}")
        own: dict[str, Any] = {
            "seed": self.seeds[0] + _FRESH_SEEDS,
            "num_seeds": final_seeds,
            "cores": cores,
        }
        own |= {"run_dir": str(self.folder / f"trial-{best.number}"), "resume": True}
        folders = (
            train_seeds(
                self.env, options | own | {"quiet": self.quiet, "curves": curves}, self.code
            )
            if final_seeds
            else []
        )
        return Sweep(options, [read_summary(run)["eval_return"] for run in folders], file, study)

    def _claim(self) -> Any:
        """The study, unless its trials had other fixed options and so would not be comparable."""
        with writing(self.folder):
            if not (self.folder / _FIXED_FILE).exists():
                require_unused(self.folder)
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / _FIXED_FILE).touch()
        study = self._study()
        ours = {name: repr(own) for name, own in storable(self.fixed).items()}
        ours |= {"seed": str(self.seeds[0]), "seeds_per_trial": str(len(self.seeds))}
        theirs = study.user_attrs.get("fixed", ours)
        for name in (own for own in sorted(ours | theirs) if ours.get(own) != theirs.get(own)):
            raise InputError(
                f"that sweep has other fixed options: its {flag(name)} is "
                f"{theirs.get(name, 'not given')}. Give the same, or start a new sweep."
            )
        study.set_user_attr("fixed", ours)
        write_options(self.folder / _FIXED_FILE, self.fixed)
        return study

    def _study(self) -> Any:
        import optuna
        from optuna.storages.journal import JournalFileBackend

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = JournalFileBackend(str(self.folder / _JOURNAL_FILE)) if not self.storage else None
        try:
            study = optuna.create_study(
                storage=optuna.storages.JournalStorage(journal) if journal else self.storage,
                study_name=self.name,
                direction="maximize",
                load_if_exists=True,
            )
        except Exception as error:  # each database driver has errors of its own
            raise InputError(f"cannot open the sweep's storage: {error}") from error
        return study

    def _say(self, line: str) -> None:
        if not self.quiet:
            print(line, flush=True)


def _finished(study: Any) -> int:
    return sum(trial.state.name in ("COMPLETE", "PRUNED") for trial in study.get_trials(False))


def _fail(study: Any, trial: Any) -> None:
    from optuna.trial import TrialState

    study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)


def _medians(study: Any) -> dict[int, float]:
    """By the number of seeds so far: the median of the complete trials' mean returns."""
    means = [t.intermediate_values for t in study.get_trials(False) if t.state.name == "COMPLETE"]
    if len(means) < _TRIALS_BEFORE_PRUNING:
        return {}
    return {seeds: statistics.median(mean[seeds] for mean in means) for seeds in means[0]}
