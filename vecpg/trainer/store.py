"""What a run of one seed writes into its folder, in an order that survives a kill at any point."""

from contextlib import suppress
from typing import Any

from vecpg.algorithms.learner import Learner
from vecpg.config.options import Config
from vecpg.config.toml_file import read_options, storable
from vecpg.errors import InputError, require_extra
from vecpg.policy.policy import Policy
from vecpg.policy.storage import to_archive
from vecpg.runs.folder import RunFolder, read_summary
from vecpg.system.files import (
    Archive,
    are_counts,
    are_numbers,
    damage_in,
    read_archive,
    require,
    write_archive,
    writing,
)
from vecpg.system.run_files import BEST_POLICY_FILE, CHECKPOINT_FILE, POLICY_FILE
from vecpg.trainer.report import Report

_OF_THE_EVALUATION = "eval_env_id", "eval_env_kwargs", "eval_max_episode_steps", "eval_seed"


class Store:
    """A checkpoint knows the length of the log, so resuming drops exactly the lines after it."""

    def __init__(self, name: str, config: Config) -> None:
        if config.tensorboard:
            require_extra("tensorboard", "--tensorboard", "tensorboard")
        self._name, self.config = name, config
        self.folder = RunFolder(name, config)
        # Returns from before and after a change of these cannot be compared.
        self.eval_settings = repr([getattr(config, name) for name in _OF_THE_EVALUATION])
        if config.eval_wrappers is not None:
            self.eval_settings += repr(storable({"eval_wrappers": config.eval_wrappers}))
        self._log_size = self._saved_steps = self._logged_steps = self._policy_steps = 0
        self.earlier_summary: dict[str, Any] = {}
        self._board: Any = None
        self.best_return: float | None = None

    def read_checkpoint(self) -> Archive | None:
        file, best = self.folder.path / CHECKPOINT_FILE, self.folder.path / BEST_POLICY_FILE
        if not file.exists():
            if self.folder.size_of_log() or (self.folder.path / POLICY_FILE).exists():
                raise InputError(
                    f"{file} is missing, so the run cannot go on. Start a new one from its policy "
                    "with --init-from."
                )
            return None
        with damage_in(best):
            if (
                best.exists()
                and (own := read_archive(best).description)["yardstick"] == self.eval_settings
            ):
                self.best_return = own["eval_return"]
                require(are_numbers(self.best_return), "its return")
        with damage_in(file):
            checkpoint = read_archive(file)
            self._log_size = checkpoint.description["log_size"]
            self._saved_steps = checkpoint.description["run"]["counts"][0]
            require(are_counts(self._log_size, self._saved_steps), "its counts")
        self.folder.log_size = self.folder.size_of_log()
        with suppress(InputError):  # the checkpoint can replace both of these files
            self.earlier_summary = read_summary(self.folder.path)
            policy = read_archive(self.folder.path / POLICY_FILE).description
            steps = policy.get("steps", self.earlier_summary.get("steps", 0))
            self._policy_steps = steps if are_counts(steps) else 0
        return checkpoint

    def begin(self, logged_steps: int) -> None:
        self.folder.write_config(self.config.in_effect())
        self.folder.cut_log(self._log_size)
        self._logged_steps = logged_steps

    def write_evaluation_options(self) -> None:
        """For a run that was only evaluated again. Its other options stay those it trained with."""
        options = self.config.in_effect()
        changed = {name: options[name] for name in options if name.startswith("eval_")}
        self.folder.write_config(read_options(self.folder.path) | changed)

    def reopen(self) -> None:
        self.folder.lock()
        if self.folder.size_of_log() != self.folder.log_size:
            raise InputError(
                f"another process has changed {self.folder.shown_path}. Make a new Trainer with "
                "resume=."
            )

    def log(self, report: Report, policy: Policy) -> None:
        self.folder.log(metrics := report.metrics)
        if self.config.tensorboard:
            self._log_to_board(metrics, report.steps)
        self._logged_steps, reached = report.steps, report.evaluation
        if reached is not None and (self.best_return is None or reached >= self.best_return):
            self.best_return, best = float(reached), to_archive(policy)
            best.description.update(
                eval_return=self.best_return, steps=report.steps, yardstick=self.eval_settings
            )
            write_archive(self.folder.path / BEST_POLICY_FILE, best)

    def write_checkpoint(self, learner: Learner, state: dict[str, Any], env: Archive) -> None:
        self.folder.sync_log()
        if self._board:
            self._board.flush()
        policy, own, steps = to_archive(learner.policy), learner.state(), state["counts"][0]
        parts = {"learner": own.description, "run": state, "env": env.description}
        extra = parts | {"log_size": self.folder.log_size}
        checkpoint = Archive(policy.description | extra, policy.arrays | own.arrays | env.arrays)
        write_archive(self.folder.path / CHECKPOINT_FILE, checkpoint)
        self._saved_steps = steps
        self.write_policy(policy, steps)

    def write_policy(self, policy: Archive, steps: int) -> None:
        """Unless a later one is stored, as after a fault that left no checkpoint."""
        if steps >= self._policy_steps:
            stamped = policy._replace(description=policy.description | {"steps": steps})
            write_archive(self.folder.path / POLICY_FILE, stamped)
            self._policy_steps = steps

    def resume_note(self) -> str:
        return (
            f"The last checkpoint is from step {self._saved_steps:,}. "
            f"--resume {self.folder.shown_path} goes on from there."
        )

    def conclude(self, summary: dict[str, Any]) -> None:
        config = self.config
        self.folder.write_summary(summary)
        if config.curves:
            from vecpg.runs.plotting.curves import draw_curves  # matplotlib is slow to import

            draw_curves(self.folder.path, f"{self._name}, {config.algo}, seed {config.seed}")

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._board = None
        self.folder.unlock()

    def abandon(self) -> None:
        """For a run that failed before it began."""
        self.folder.abandon()

    def _log_to_board(self, metrics: dict[str, float], steps: int) -> None:
        with writing(folder := self.folder.path / "tensorboard"):
            if not self._board:
                from torch.utils.tensorboard import SummaryWriter

                self._board = SummaryWriter(folder, purge_step=self._logged_steps + 1)
            for key in (own for own in metrics if "/" in own):
                self._board.add_scalar(key, metrics[key], steps)
