"""What a trainer tells its user after some updates."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vecpg.system.files import are_counts, are_numbers, require

if TYPE_CHECKING:
    from vecpg.trainer.evaluation import Evaluation


@dataclass(frozen=True)
class Report:
    """Counts and times are totals so far. Episode means are of those that ended since the last
    report, and None if none did. `losses` are those of the latest update; `timeouts` and the
    envs' own `infos` are since the last report. `evaluation` is there if a periodic one was due."""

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
    def from_stored(cls, fields: dict[str, Any]) -> "Report":
        report = cls(**fields)
        counts = report.steps, report.gradient_steps
        counts += report.episodes_terminated, report.episodes_truncated  # type: ignore[assignment]
        is_sound = report.evaluation is None and are_counts(*counts)
        is_sound = is_sound and are_numbers(report.seconds, least=0)
        require(is_sound and are_numbers(*report.metrics.values()), "its last report")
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


def timeout_metrics(
    terminated: int, truncated: int, shifts: tuple[float, float] | None
) -> dict[str, float | None]:
    """The share of episodes that timed out, and the `TargetShifts` if they are known."""
    terminal, last_value = shifts or (None, None)
    share = truncated / (terminated + truncated) if terminated + truncated else None
    return {"share": share, "terminal_shift": terminal, "last_value_shift": last_value}
