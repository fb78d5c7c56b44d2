"""What a run writes for its user: config, metrics, TensorBoard, the best policy and the summary."""

from contextlib import suppress
from typing import TYPE_CHECKING

from vecpg.config.options import Config
from vecpg.config.toml_file import read_options, storable
from vecpg.errors import InputError, require_extra
from vecpg.policy.policy import Policy
from vecpg.policy.storage import to_archive
from vecpg.runs.folder import RunFolder, read_summary
from vecpg.system.files import (
    are_finite_numbers,
    read_archive,
    reporting_damage,
    reporting_write_errors,
    require_valid,
    write_archive,
)
from vecpg.system.run_files import BEST_POLICY_FILE
from vecpg.trainer.report import Report, Summary

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_EVAL_SETTINGS_KEY = "yardstick"  # in the best policy's file


class RunLog:
    """Claims the run's folder. Only rank 0 has one."""

    def __init__(self, env_name: str, config: Config) -> None:
        if config.tensorboard:
            require_extra("tensorboard", "--tensorboard", "tensorboard")
        self._env_name, self._config = env_name, config
        self.folder = RunFolder(env_name, config)
        self.best_return: float | None = None
        self.earlier_summary: dict[str, object] = {}  # of a resumed run that had ended
        self._logged_steps = 0
        self._board: SummaryWriter | None = None

    def read_earlier_results(self) -> None:
        """For a run that is resumed."""
        best_file = self.folder.path / BEST_POLICY_FILE
        with reporting_damage(best_file):
            best = read_archive(best_file).description if best_file.exists() else None
            if best is not None and best[_EVAL_SETTINGS_KEY] == _eval_settings(self._config):
                self.best_return = best["eval_return"]
                require_valid(are_finite_numbers(self.best_return), "its return")
        self.folder.log_size = self.folder.log_size_on_disk()
        with suppress(InputError):  # the run will write a new one
            self.earlier_summary = read_summary(self.folder.path)

    def begin(self, config: Config, log_size: int, logged_steps: int) -> None:
        """Write the config, and drop the lines that follow the checkpoint."""
        self.folder.write_config(config.in_effect())
        self.folder.truncate_log(log_size)
        self._logged_steps = logged_steps

    def reopen(self) -> None:
        self.folder.lock()
        if self.folder.log_size_on_disk() != self.folder.log_size:
            raise InputError(
                f"another process has changed {self.folder.display_path}. Make a new Trainer with "
                "resume=."
            )

    def write(self, report: Report, policy: Policy) -> None:
        self.folder.log(metrics := report.metrics)
        if self._config.tensorboard:
            self._write_to_board(metrics, report.steps)
        self._logged_steps, reached = report.steps, report.evaluation
        if reached is not None and (self.best_return is None or reached >= self.best_return):
            self.best_return, best = float(reached), to_archive(policy)
            best.description.update(eval_return=self.best_return, steps=report.steps)
            best.description[_EVAL_SETTINGS_KEY] = _eval_settings(self._config)
            write_archive(self.folder.path / BEST_POLICY_FILE, best)

    def flush(self) -> None:
        self.folder.sync_log()
        if self._board:
            self._board.flush()

    def write_summary(self, summary: Summary) -> None:
        """Also draws the curves."""
        config = self._config
        self.folder.write_summary(summary)
        if config.curves:
            from vecpg.runs.plotting.curves import draw_curves  # matplotlib is slow to import

            draw_curves(self.folder.path, f"{self._env_name}, {config.algo}, seed {config.seed}")

    def write_new_evaluation(self, summary: Summary) -> None:
        """For a run that was done already. Its other options stay those that it trained with."""
        if summary["eval_return"] in (None, self.earlier_summary.get("eval_return")):
            return
        options = self._config.in_effect()
        of_evaluation = options.only([name for name in options if name.startswith("eval_")])
        self.folder.write_config(read_options(self.folder.path).overridden_by(of_evaluation))
        self.write_summary(summary)

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._board = None
        self.folder.unlock()

    def _write_to_board(self, metrics: dict[str, float], steps: int) -> None:
        with reporting_write_errors(folder := self.folder.path / "tensorboard"):
            if not self._board:
                from torch.utils.tensorboard import SummaryWriter

                self._board = SummaryWriter(folder, purge_step=self._logged_steps + 1)
            for key, value in metrics.items():
                if "/" in key:
                    self._board.add_scalar(key, value, steps)


def _eval_settings(config: Config) -> str:
    """Returns are comparable only while this stays the same. Stored files hold this text."""
    env = [config.eval_env_id, config.eval_env_kwargs, config.eval_max_episode_steps]
    text = repr([*env, config.eval_seed])
    if config.eval_wrappers is not None:
        text += repr(storable({"eval_wrappers": config.eval_wrappers}))
    return text
