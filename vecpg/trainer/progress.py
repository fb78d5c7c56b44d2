"""Progress on the terminal: a bar, or plain lines when the output is a file or a pipe."""

import math
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tqdm import tqdm

from vecpg.config.options import Config, as_flags
from vecpg.trainer.report import Report

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, config: Config) -> None:
        self._total, self._quiet = config.total_timesteps, config.quiet
        self._bar: tqdm[NoReturn] | None = None
        self._return = "-"
        self._extras: dict[str, str] = {}
        self._shown = Report()

    def say(self, line: str) -> None:
        try:
            if not self._quiet:
                print(line, flush=True)
        except BrokenPipeError:  # as after `| head`; the run is worth more than its progress
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def open(self, steps: int) -> None:
        if not self._quiet and sys.stderr.isatty() and sys.stdout.isatty():
            self._bar = tqdm(
                total=self._total,
                initial=steps,
                unit=" steps",
                unit_scale=True,
                dynamic_ncols=True,
            )

    def show(self, report: Report) -> None:
        if report.episodic_return is not None:
            size = abs(report.episodic_return)
            self._return = format(report.episodic_return, ",.1f" if size >= 10 else ".3g")
        score, reached = report.infos.get("episode/r"), report.episodic_return
        if score is not None and reached is not None:  # noqa: SIM102
            if "score" in self._extras or not math.isclose(score, reached, rel_tol=1e-4):
                self._extras["score"] = f"score {score:,.4g}"  # as the env records it
        if "is_success" in report.infos:
            self._extras["success"] = f"success {report.infos['is_success']:.0%}"
        if report.evaluation is not None:
            self._extras["evaluation"] = f"evaluation {report.evaluation:,.4g}"
        extras = list(self._extras.values())
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join([f"return {self._return}", *extras]), refresh=False)
            self._bar.update(min(report.steps, self._total) - self._bar.n)
        elif self._is_due(report):
            self._shown = report
            self.say(
                f"{min(report.steps / self._total, 1):4.0%} {report.steps:>13,} steps   "
                f"return {self._return:>9}   {report.steps_per_second:>10,.0f} steps/s"
                + "".join(f"   {extra}" for extra in extras)
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _is_due(self, report: Report) -> bool:
        new_tenth = 10 * report.steps // self._total > 10 * self._shown.steps // self._total
        return new_tenth or report.seconds - self._shown.seconds >= _SECONDS_BETWEEN_LINES


def headline(
    name: str,
    config: Config,
    preset: dict[str, object],
    masks: str | None = None,
    ranks: int = 1,
    device: str | None = None,
    remarks: Sequence[str] = (),
) -> str:
    """The first line of a run: what was chosen. `device` is the reason for that choice."""
    steps = "whole episodes" if config.whole_episodes else f"{config.num_steps:,} steps"
    workers = {None: None, 0: "in this process", 1: "1 process"}
    detail = config.autoreset or workers.get(config.num_workers, f"{config.num_workers} processes")
    parts = [
        name,
        f"{config.algo}, {f'{ranks} ranks x ' * (ranks > 1)}{config.num_envs:,} envs x {steps}",
        f"truncation {config.truncation}",
        f"sampling {config.vectorization}" + (f" ({detail})" if detail else ""),
        f"engine {config.engine}",
        f"device {config.device}{f' ({device})' if device else ''}, "
        f"{config.cores} core{'s' * (config.cores > 1)}",
    ]
    if masks:
        parts.append(f"action masks from {masks}")
    if config.actor_keys:
        parts.append(f"the actor sees {' '.join(config.actor_keys)}")
    if config.memory != "none":
        parts.append(f"memory {config.memory}")
    if config.num_seeds:
        parts.append(f"seeds {config.seed} to {config.seed + config.num_seeds - 1}")
    if preset:
        parts.append("preset " + as_flags(preset))
    return " | ".join([*parts, *remarks])


def staying_remark(reason: str) -> str:
    return f'the envs stay in this process, {reason}; vectorization="workers" would use all cores'


def dropped_remark(changes: list[str]) -> str:
    return f"new envs lack your earlier {', '.join(changes)}"


def closing_lines(summary: dict[str, Any]) -> list[str]:
    episodes, timeouts = (
        summary["episodes_terminated"] + summary["episodes_truncated"],
        summary["timeouts"],
    )
    lines = [
        f"Trained {summary['steps']:,} steps in {summary['seconds']:,.2f} s "
        f"({summary['steps_per_second']:,.0f} steps/s)",
        f"Timeouts: {summary['episodes_truncated']:,} of {episodes:,} episodes",
    ]
    if timeouts["share"]:
        lines[1] += f" ({timeouts['share']:.0%})"
    if timeouts["share"] and timeouts["terminal_shift"] is not None:
        lines[1] += (
            f"; terminal would move the targets by {timeouts['terminal_shift']:.2f} and "
            f"last-value by {timeouts['last_value_shift']:.2f} standard deviations of the advantage"
        )
    return lines
