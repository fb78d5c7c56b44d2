"""What a run prints: its first line, its progress as a bar or as plain lines, and its result."""

import math
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from tqdm import tqdm

from vecpg.config.options import Config, as_flags
from vecpg.config.origins import Origin
from vecpg.trainer.report import Report, Summary

if TYPE_CHECKING:
    from vecpg.trainer.evaluation import Evaluation

_SECONDS_BETWEEN_LINES = 30


class Console:
    def __init__(self, total_steps: int, quiet: bool) -> None:
        self._total, self._quiet = total_steps, quiet
        self._bar: tqdm[NoReturn] | None = None
        self._return = "-"
        self._extras: dict[str, str] = {}
        self._shown = Report()

    def print(self, line: str) -> None:
        try:
            if not self._quiet:
                print(line, flush=True)
        except BrokenPipeError:  # as after `| head`; the run is worth more than its progress
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def note_new_envs(self, steps: int, lost_changes: list[str], reason: str | None = None) -> None:
        for remark in env_remarks(reason, lost_changes):
            self.print(f"The envs start afresh at step {steps:,}: {remark}")

    def open_bar(self, steps: int) -> None:
        if not self._quiet and sys.stderr.isatty() and sys.stdout.isatty():
            self._bar = tqdm(
                total=self._total, initial=steps, unit=" steps", unit_scale=True, dynamic_ncols=True
            )

    def show(self, report: Report) -> None:
        self._remember(report)
        extras = list(self._extras.values())
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join([f"return {self._return}", *extras]), refresh=False)
            self._bar.update(min(report.steps, self._total) - self._bar.n)
        elif self._is_due(report):
            self._shown = report
            self.print(
                f"{min(report.steps / self._total, 1):4.0%} {report.steps:>13,} steps   "
                f"return {self._return:>9}   {report.steps_per_second:>10,.0f} steps/s"
                + "".join(f"   {extra}" for extra in extras)
            )

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def conclude(
        self, summary: Summary, reached_target: float | None, evaluation: Evaluation | None
    ) -> None:
        if reached_target is not None:
            self.print(f"Reached the target, with a return of {reached_target:,.2f}")
        self.print(
            f"Trained {summary['steps']:,} steps in {summary['seconds']:,.2f} s "
            f"({summary['steps_per_second']:,.0f} steps/s)"
        )
        self.print(_timeouts_line(summary))
        if evaluation is not None:
            self.print(f"Evaluation: {evaluation.describe()}")

    def _remember(self, report: Report) -> None:
        """Keep the latest value of each figure, as a report may lack some."""
        if (mean_return := report.episodic_return) is not None:
            self._return = format(mean_return, ",.1f" if abs(mean_return) >= 10 else ".3g")
            score = report.infos.get("episode/r")  # as the env records it
            differs = score is not None and not math.isclose(score, mean_return, rel_tol=1e-4)
            if differs or (score is not None and "score" in self._extras):
                self._extras["score"] = f"score {score:,.4g}"
        if "is_success" in report.infos:
            self._extras["success"] = f"success {report.infos['is_success']:.0%}"
        if report.evaluation is not None:
            self._extras["evaluation"] = f"evaluation {report.evaluation:,.4g}"

    def _is_due(self, report: Report) -> bool:
        new_tenth = 10 * report.steps // self._total > 10 * self._shown.steps // self._total
        return new_tenth or report.seconds - self._shown.seconds >= _SECONDS_BETWEEN_LINES


def headline(
    env_name: str,
    config: Config,
    remarks: Sequence[str],
    mask_source: str | None = None,
    ranks: int = 1,
) -> str:
    """The first line of a run: what was chosen, and why."""
    envs = f"{ranks} ranks x {config.num_envs:,}" if ranks > 1 else f"{config.num_envs:,}"
    steps = "whole episodes" if config.whole_episodes else f"{config.num_steps:,} steps"
    workers = {None: None, 0: "in this process", 1: "1 process"}
    detail = config.autoreset or workers.get(config.num_workers, f"{config.num_workers} processes")
    cores = "1 core" if config.cores == 1 else f"{config.cores} cores"
    parts = [
        env_name,
        f"{config.algo}, {envs} envs x {steps}",
        _step_of(config),
        f"truncation {config.truncation}",
        f"sampling {config.vectorization}{_in_brackets(detail)}",
        f"engine {config.engine}",
        f"device {config.device}{_in_brackets(config.device_reason)}, {cores}",
    ]
    if mask_source:
        parts.append(f"action masks from {mask_source}")
    if config.actor_keys:
        parts.append(f"the actor sees {' '.join(config.actor_keys)}")
    if config.memory != "none":
        parts.append(f"memory {config.memory}")
    if config.num_seeds:
        parts.append(f"seeds {config.seed} to {config.seed + config.num_seeds - 1}")
    if preset := [name for name, origin in config.origins.items() if origin is Origin.PRESET]:
        parts.append("preset " + as_flags({name: getattr(config, name) for name in preset}))
    return " | ".join([*parts, *remarks])


def env_remarks(reason: str | None, lost_changes: list[str]) -> list[str]:
    """`reason` is why the envs stay in this process, if they do."""
    remarks = []
    if reason:
        remarks.append(
            f'the envs stay in this process, {reason}; vectorization="workers" would use all cores'
        )
    if lost_changes:
        remarks.append(f"new envs lack your earlier {', '.join(lost_changes)}")
    return remarks


def _step_of(config: Config) -> str:
    if config.optimizer == "natural":
        return f"natural steps of KL {config.target_kl:g}"
    if config.target_kl:
        return f"Adam, steered to KL {config.target_kl:g}"
    return f"Adam at {config.learning_rate:g}"


def _in_brackets(text: str | None) -> str:
    return f" ({text})" if text else ""


def _timeouts_line(summary: Summary) -> str:
    truncated, timeouts = summary["episodes_truncated"], summary["timeouts"]
    line = f"Timeouts: {truncated:,} of {truncated + summary['episodes_terminated']:,} episodes"
    if timeouts["share"]:
        line += f" ({timeouts['share']:.0%})"
    if timeouts["share"] and timeouts["terminal_shift"] is not None:
        line += (
            f"; terminal would move the targets by {timeouts['terminal_shift']:.2f} and "
            f"last-value by {timeouts['last_value_shift']:.2f} standard deviations of the advantage"
        )
    return line
