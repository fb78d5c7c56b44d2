"""Many seeds as one run: a process per core, each training one seed after another."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from vecpg.commands.parallel_runs import ParallelRuns
from vecpg.config.defaults import resolve
from vecpg.config.options import Config, Role, check_option, options_with
from vecpg.config.origins import Origin, Settings
from vecpg.config.toml_file import read_options
from vecpg.envs.adapters.other_libraries import is_batched
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.runs.folder import RunFolder, last_metrics, read_summary
from vecpg.runs.plotting.aggregate import estimate
from vecpg.trainer.console import Console, headline
from vecpg.trainer.job import Job
from vecpg.trainer.report import Report

_RETURN = "charts/episodic_return"
_COMMON_KEYS = "env", "engine", "vectorization", "device"  # of the seeds' summaries
_SUMMED_KEYS = "steps", "gradient_steps", "episodes_terminated", "episodes_truncated"


def train_seeds(job: Job) -> list[Path]:
    """Train `num_seeds` seeds from `seed` up, and return their folders."""
    if is_batched(job.env):
        raise InputError("--num-seeds needs an id or a function that makes an env, not a VectorEnv")
    if job.process_group.size > 1:
        raise InputError("the ranks of torchrun train one policy; leave out --num-seeds")
    config = resolve(job.settings)
    source = EnvSource.for_training(job.env, config)
    seeds = range(config.seed, config.seed + (config.num_seeds or 1))
    check_option("seed", seeds[-1])

    # What `auto` comes to can depend on the spaces, which only the seeds will see.
    folder = RunFolder(source.name, replace(config, algo=job.settings.get("algo", "auto")))
    folders = [folder.path / f"seed-{seed}" for seed in seeds]
    tasks = [(_train_seed, seed, path) for seed, path in zip(seeds, folders, strict=True)]
    monitor = _SeedMonitor(source.name, job, config, folder, folders)
    try:
        processes = min(config.cores, len(seeds))
        with closing(ParallelRuns(source, job, processes)) as runs:
            if runs.reason and processes > 1:
                monitor.remarks.append(f"the seeds take turns in this process, {runs.reason}")
            list(runs.map(tasks, monitor.poll))
        monitor.conclude()
    finally:
        monitor.console.close_bar()
        folder.abandon()  # which removes it after bad input that only a seed could find
    return folders


def _train_seed(job: Job, seed: int, folder: Path) -> None:
    from vecpg.trainer.loop import train_to_the_end  # the parent does without torch

    job = job._replace(settings=job.settings.without({"num_seeds"}))
    job = job.with_options(seed=seed, run_dir=folder, cores=1, quiet=True)
    train_to_the_end(job.with_stored_options())


class _SeedMonitor:
    """Follows the seeds through their folders, and shows and stores them as one run."""

    def __init__(
        self, env_name: str, job: Job, config: Config, folder: RunFolder, seed_folders: list[Path]
    ) -> None:
        self._env_name, self._config = env_name, config
        self._folder, self._seed_folders = folder, seed_folders
        left_to_auto = {name for name, value in job.settings.items() if value == "auto"}
        settings = job.settings.without(options_with(Role.UNSTORED) | left_to_auto)
        self._given = settings.overridden_by({"seed": config.seed, "cores": config.cores})
        self._total_steps = config.total_timesteps * len(seed_folders)
        self.console = Console(self._total_steps, config.quiet)
        self.remarks: list[str] = []
        self._last_lines: dict[Path, dict[str, float]] = {}  # of each seed's metrics
        self._started: float | None = None
        if folder.is_new:
            folder.write_config(self._given)

    def poll(self) -> None:
        for folder in self._seed_folders:
            steps = self._last_lines.get(folder, {}).get("steps", 0)
            if steps < self._config.total_timesteps and (line := last_metrics(folder)):
                self._last_lines[folder] = line
        if not (lines := self._last_lines.values()):
            return
        if self._started is None:
            seconds = sum(line["seconds"] for line in lines) / min(self._config.cores, len(lines))
            self._started = time.perf_counter() - seconds
            self._introduce(next(iter(self._last_lines)))
        returns = [line[_RETURN] for line in lines if _RETURN in line]
        self._report = Report(
            steps=int(sum(line["steps"] for line in lines)),
            seconds=time.perf_counter() - self._started,
            episodic_return=sum(returns) / len(returns) if returns else None,
        )
        self.console.show(self._report)

    def conclude(self) -> None:
        from vecpg.runs.plotting.curves import draw_curves  # matplotlib is slow to import

        self.console.close_bar()
        config, folder, seconds = self._config, self._folder, self._report.seconds
        summaries = [read_summary(path) for path in self._seed_folders]
        returns = [of_seed["eval_return"] for of_seed in summaries]
        summary = {key: summaries[0][key] for key in _COMMON_KEYS}
        summary |= {key: sum(of_seed[key] for of_seed in summaries) for key in _SUMMED_KEYS}
        summary |= {"seconds": seconds, "steps_per_second": summary["steps"] / seconds}
        summary |= {"eval_return": None, "eval_returns": returns}
        self.console.print(f"Trained {len(summaries)} seeds in {seconds:,.2f} s")
        if config.eval_episodes:
            summary["eval_return"] = sum(returns) / len(returns)
            self.console.print(
                f"Evaluation: interquartile mean return {estimate(returns)} over {len(returns)} "
                f"seeds (from {min(returns):,.2f} to {max(returns):,.2f})"
            )
        earlier = read_summary(folder.path)
        if any(earlier.get(key) != summary[key] for key in ("steps", "eval_returns")):
            folder.write_config(self._settings_of(self._seed_folders[0]))
            folder.write_summary(summary)
            if config.curves:
                title = f"{self._env_name}, {config.algo}, {len(returns)} seeds"
                draw_curves(folder.path, title, self._seed_folders)
        self.console.print(f"Saved to {folder.display_path}")

    def _settings_of(self, seed_folder: Path) -> Settings:
        """Only a seed that has started knows what the defaults and `auto` came to."""
        return read_options(seed_folder).overridden_by(
            self._given.without(self._given.names_from(Origin.AUTO))
        )

    def _introduce(self, seed_folder: Path) -> None:
        settings = self._settings_of(seed_folder)
        is_done = read_summary(self._folder.path).get("steps", 0) >= self._total_steps
        if not is_done:  # a run that is done stays as it is
            self._folder.write_config(settings)
        self._config = replace(self._config, **settings, device_reason=None)
        self.console.print(headline(self._env_name, self._config, self.remarks))
        self.console.open_bar(0)
