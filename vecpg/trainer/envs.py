"""A run's envs over its life: opened, watched for changes, moved into this process, closed."""

from dataclasses import replace
from typing import Any

from vecpg.config.options import Config
from vecpg.envs.adapters.autoreset import VectorAdapter
from vecpg.envs.adapters.other_libraries import unwrapped_env
from vecpg.envs.group import EnvGroup
from vecpg.envs.interface import ResetResult
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.envs.source import EnvSource
from vecpg.errors import InputError
from vecpg.rollout.vectorization import open_envs
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.trainer.env_access import EnvChanges


class TrainingEnvs:
    def __init__(
        self,
        source: object,
        config: Config,
        caller_runs_between_reports: bool,
        has_user_modules: bool,
    ) -> None:
        self.source = source  # an `EnvSource`, or the user's vector env
        self.config = config  # its sampling options say how the envs are stepped now
        self.changes = EnvChanges()
        self.reason: str | None = None  # why they stay in this process, if workers were faster
        self._caller_runs, self._has_user_modules = caller_runs_between_reports, has_user_modules
        self._shared_state: SharedState | None = None
        self._current: Any = None
        self.open()

    @property
    def is_open(self) -> bool:
        return self._current is not None

    @property
    def current(self) -> Any:
        if self._current is None:
            raise InputError("these envs are closed")
        return self._current

    @property
    def name(self) -> str:
        if isinstance(self.source, EnvSource):
            return self.source.name
        spec = getattr(self.source, "spec", None)
        return getattr(spec, "id", None) or type(unwrapped_env(self.source)).__name__

    @property
    def device(self) -> object:
        """Where the envs keep their tensors, once they are reset; None if they use arrays."""
        return self.current.device if isinstance(self.current, VectorAdapter) else None

    def open(self) -> None:
        opened = open_envs(self.source, self.config, self._caller_runs, self._has_user_modules)
        self._current, self.config, self.reason, self._shared_state = opened

    def peek(self, seed: int) -> ResetResult | None:
        """The first reset, which shows any masks. Compiled envs have none, and give None."""
        if not isinstance(envs := self.current, WorkerPool | EnvGroup | VectorAdapter):
            return None
        first_reset = envs.peek(seed)
        if isinstance(envs, WorkerPool) and self.config.auto_sampling:
            envs.check_shared_state()
        if reason := self.change_by_envs():
            self.move_here(reason)
            return self.peek(seed)
        return first_reset

    def change_by_caller(self) -> str | None:
        """Why the envs must move into this process after the caller's code has run, or None."""
        if not self._caller_runs:
            return None
        if self.config.vectorization == "compiled":
            self.current.require_unchanged()
        if not (self._shared_state and (name := self._shared_state.changed())):
            return None
        if not self.config.auto_sampling:
            raise InputError(
                f"{name} has changed, which the env's compiled twin cannot follow. Use "
                "vectorization='auto' or 'sync'."
            )
        return f"as {name} has changed"

    def change_by_envs(self) -> str | None:
        """Why the envs must move into this process after they have run in workers, or None."""
        name = self._current.shared_change if isinstance(self._current, WorkerPool) else None
        return name and f"as they all write to {name}"

    def move_here(self, reason: str) -> None:
        assert isinstance(self.source, EnvSource)
        made = self._current.take_back() if isinstance(self._current, WorkerPool) else []
        self.close()
        self.source.make_more(made, range(len(made), self.config.num_envs))
        self._current = EnvGroup(made, self.source.reads_masks)
        self.config = replace(self.config, vectorization="workers", num_workers=0, autoreset=None)
        self.reason, self._shared_state = reason, None

    def close(self) -> None:
        envs, self._current = self._current, None
        if envs is not None:
            envs.close()
