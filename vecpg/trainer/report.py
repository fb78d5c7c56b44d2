"""What a trainer tells its user after some updates."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from vecpg.system.files import are_counts, are_finite_numbers, require_valid

if TYPE_CHECKING:
    from vecpg.trainer.evaluation import Evaluation


@dataclass(frozen=True)
class Report:
    """The state of a run after some updates. Counts and times are totals so far.

    Attributes:
        episodic_return: The mean over the episodes that ended since the last report, or None.
        episodic_length: The mean length of those episodes, or None.
        learning_rate: The actor's in the latest update; for the natural step, its target KL.
        losses: Those of the latest update.
        timeouts: Since the last report: their share of the episodes, and how far the inexact
            treatments would have moved the value targets.
        infos: The means of the numbers that envs reported as episodes ended, since the last report.
        evaluation: The periodic evaluation, if one was due.
    """

    steps: int = 0
    seconds: float = 0.0
    gradient_steps: int = 0
    episodes_terminated: int = 0
    episodes_truncated: int = 0
    episodic_return: float | None = None
    episodic_length: float | None = None
    learning_rate: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    timeouts: dict[str, float | None] = field(default_factory=dict)
    infos: dict[str, float] = field(default_factory=dict)
    evaluation: "Evaluation | None" = None

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Report:
        report = cls(**fields)
        episodes = report.episodes_terminated, report.episodes_truncated
        is_valid = (
            report.evaluation is None
            and are_counts(report.steps, report.gradient_steps, *episodes)
            and are_finite_numbers(report.seconds, minimum=0)
            and are_finite_numbers(*report.metrics.values())
        )
        require_valid(is_valid, "its last report")
        return report

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0

    @property
    def metrics(self) -> dict[str, float]:
        """The line for metrics.jsonl, under CleanRL's keys."""
        metrics = {
            "steps": self.steps,
            "seconds": self.seconds,
            "gradient_steps": self.gradient_steps,
            "episodes_terminated": self.episodes_terminated,
            "episodes_truncated": self.episodes_truncated,
            "charts/episodic_return": self.episodic_return,
            "charts/episodic_length": self.episodic_length,
            "charts/learning_rate": self.learning_rate,
            "charts/SPS": self.steps_per_second,
            **{f"losses/{name}": value for name, value in self.losses.items()},
            **{f"timeouts/{name}": value for name, value in self.timeouts.items()},
            **{f"infos/{name}": value for name, value in self.infos.items()},
        }
        if (evaluation := self.evaluation) is not None:
            metrics |= {f"eval/{name}": value for name, value in evaluation.infos.items()}
            metrics["eval/episodic_return"] = float(evaluation)
            metrics["eval/episodic_length"] = float(evaluation.lengths.mean())
        return {key: value for key, value in metrics.items() if value is not None}


class Summary(TypedDict):
    """What summary.json holds. docs/runs.md explains the keys."""

    env: str
    steps: int
    seconds: float
    steps_per_second: float
    seconds_by_phase: dict[str, float]
    gradient_steps: int
    eval_return: float | None
    eval_infos: dict[str, float]
    best_eval_return: float | None
    episodes_terminated: int
    episodes_truncated: int
    timeouts: dict[str, float | None]
    engine: str
    vectorization: str
    device: str
    ranks: int


def timeout_metrics(
    terminated: int, truncated: int, shifts: tuple[float, float] | None
) -> dict[str, float | None]:
    """The share of episodes that timed out, and the `TargetShifts` if they are known."""
    terminal, last_value = shifts or (None, None)
    share = truncated / (terminated + truncated) if terminated + truncated else None
    return {"share": share, "terminal_shift": terminal, "last_value_shift": last_value}
