"""Many seeds as one run: a process per core, each training one seed after another."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import vecpg
from vecpg.commands.parallel_runs import ParallelRuns
from vecpg.config.defaults import preset_for, resolve
from vecpg.config.options import NOT_STORED, Config
from vecpg.config.toml_file import read_options
from vecpg.envs.adapters.other_libraries import is_batched
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.runs.folder import RunFolder, last_metrics, read_summary
from vecpg.runs.plotting.aggregate import estimate
from vecpg.system.distributed import world_size
from vecpg.trainer.progress import Progress, headline
from vecpg.trainer.report import Report

_RETURN = "charts/episodic_return"


def train_seeds(env: Any, given: dict[str, Any], code: dict[str, Any]) -> list[Path]:
    """Train `num_seeds` seeds from `seed` up, and return their folders.

    `given` is from `layered`, and `code` has the arguments of `train` that are no flags.
    """
    if is_batched(env):
        raise InputError("--num-seeds needs an id or a function that makes an env, not a VectorEnv")
    if world_size() > 1:
        raise InputError("the ranks of torchrun train one policy; leave out --num-seeds")
    config = resolve(given)
    source = EnvSource.for_training(env, config)
    seeds = range(config.seed, config.seed + (config.num_seeds or 1))
    own = given | {"num_seeds": None, "cores": 1, "quiet": True}
    resolve(own | {"seed": seeds[-1]})

    folder = RunFolder(source.name, config)
    folders = [folder.path / f"seed-{seed}" for seed in seeds]
    tasks = [
        (_train_one, own | {"seed": seed, "run_dir": path})
        for seed, path in zip(seeds, folders, strict=True)
    ]
    watch = _Watch(source.name, given, config, folder, folders)
    try:
        processes = min(config.cores, len(seeds))
        with closing(ParallelRuns(source, None if config.env_id else env, code, processes)) as runs:
            if runs.reason and processes > 1:
                watch.remarks.append(f"the seeds take turns in this process, {runs.reason}")
            list(runs.map(tasks, watch.look))
        watch.conclude()
    finally:
        watch.progress.close()
        folder.abandon()  # which removes it after bad input that only a seed could find
    return folders


def _train_one(env: Any, code: dict[str, Any], options: dict[str, Any]) -> None:
    vecpg.train(env, **options, **code)


class _Watch:
    """Follows the seeds through their folders, and shows them as one run."""

    def __init__(
        self, name: str, given: dict[str, Any], config: Config, folder: RunFolder, seeds: list[Path]
    ) -> None:
        self._name, self._config, self._folder, self._folders = name, config, folder, seeds
        self._preset = preset_for(given)
        self._given = {k: v for k, v in given.items() if k not in NOT_STORED and v != "auto"}
        self._given |= {"seed": config.seed, "cores": config.cores}
        self._total_steps = config.total_timesteps * len(seeds)
        self.progress = Progress(replace(config, total_timesteps=self._total_steps))
        self._finished: dict[Path, dict[str, float]] = {}
        self._started: float | None = None
        self.remarks: list[str] = []
        if folder.is_new:
            folder.write_config(self._given)

    def look(self) -> None:
        lines = dict(self._finished)
        for folder in self._folders:
            if folder not in lines and (line := last_metrics(folder)):
                lines[folder] = line
                if line["steps"] >= self._config.total_timesteps:
                    self._finished[folder] = line
        if not lines:
            return
        if self._started is None:  # only a seed knows what the defaults and `auto` came to
            seconds = sum(line["seconds"] for line in lines.values())
            self._started = time.perf_counter() - seconds / min(self._config.cores, len(lines))
            options = read_options(next(iter(lines))) | self._given
            self._options = options
            # A run that is done stays as it is.
            if read_summary(self._folder.path).get("steps", 0) < self._total_steps:
                self._folder.write_config(options)
            self._config = replace(self._config, **options)
            self.progress.say(
                headline(self._name, self._config, self._preset, remarks=self.remarks)
            )
            self.progress.open(0)
        returns = [line[_RETURN] for line in lines.values() if _RETURN in line]
        report = Report(
            steps=int(sum(line["steps"] for line in lines.values())),
            seconds=time.perf_counter() - self._started,
            episodic_return=sum(returns) / len(returns) if returns else None,
        )
        self.progress.show(report)
        self._seconds = report.seconds

    def conclude(self) -> None:
        from vecpg.runs.plotting.curves import draw_curves  # matplotlib is slow to import

        self.progress.close()
        config, folder = self._config, self._folder
        summaries = [read_summary(path) for path in self._folders]
        counts = "steps", "gradient_steps", "episodes_terminated", "episodes_truncated"
        summary = {key: summaries[0][key] for key in ("env", "engine", "vectorization", "device")}
        summary |= {key: sum(own[key] for own in summaries) for key in counts}
        summary |= {"seconds": self._seconds, "steps_per_second": summary["steps"] / self._seconds}
        returns = [own["eval_return"] for own in summaries]
        summary |= {"eval_return": None, "eval_returns": returns}
        self.progress.say(f"Trained {len(summaries)} seeds in {self._seconds:,.2f} s")
        if config.eval_episodes:
            summary["eval_return"] = sum(returns) / len(returns)
            self.progress.say(
                f"Evaluation: interquartile mean return {estimate(returns)} over {len(returns)} "
                f"seeds (from {min(returns):,.2f} to {max(returns):,.2f})"
            )
        earlier = read_summary(folder.path)
        if any(earlier.get(key) != summary[key] for key in ("steps", "eval_returns")):
            folder.write_config(self._options)
            folder.write_summary(summary)
            if config.curves:
                title = f"{self._name}, {config.algo}, {len(returns)} seeds"
                draw_curves(folder.path, title, self._folders)
        self.progress.say(f"Saved to {folder.shown_path}")
