"""A run's envs over its life: opened, watched for changes, moved into this process, closed."""

from dataclasses import replace
from typing import Any

from vecpg.config.options import Config
from vecpg.envs.group import EnvGroup
from vecpg.envs.isolation.shared_state import SharedState
from vecpg.errors import InputError
from vecpg.rollout.vectorization import open_envs
from vecpg.rollout.workers.pool import WorkerPool
from vecpg.trainer.env_access import Changes

SAMPLING_OPTIONS = "vectorization", "autoreset", "num_workers", "auto_sampling"


class TrainingEnvs:
    """`current` is None while they are closed. `reason` says why they stay in this process."""

    def __init__(self, source: Any, config: Config, in_loop: bool, has_user_modules: bool) -> None:
        """`in_loop`: whether the caller's code runs between reports."""
        self.source, self.changes, self._config = source, Changes(), config
        self._in_loop, self._has_user_modules = in_loop, has_user_modules
        self._shared_state: SharedState | None = None
        self.open()

    @property
    def choices(self) -> dict[str, Any]:
        """What the options of sampling came to."""
        return {name: getattr(self._config, name) for name in SAMPLING_OPTIONS}

    @property
    def are_in_auto_workers(self) -> bool:
        """Whether `auto` took them out of this process."""
        return isinstance(self.current, WorkerPool) and self._config.auto_sampling

    def open(self) -> None:
        opened = open_envs(self.source, self._config, self._in_loop, self._has_user_modules)
        self.current: Any = opened.envs
        _, self._config, self.reason, self._shared_state = opened

    def change_by_caller(self) -> str | None:
        """Why the envs must move into this process, now that the caller's code has run."""
        if hasattr(self.current, "require_unchanged"):
            self.current.require_unchanged()
        if not (self._shared_state and (name := self._shared_state.changed())):
            return None
        if not self._config.auto_sampling:
            raise InputError(
                f"{name} has changed, which the env's compiled twin cannot follow. Use "
                "vectorization='auto' or 'sync'."
            )
        return f"as {name} has changed"

    def change_by_envs(self) -> str | None:
        """The same, now that the envs have run in workers."""
        name = self.current.shared_change if isinstance(self.current, WorkerPool) else None
        return name and f"as they all write to {name}"

    def move_here(self, reason: str) -> None:
        made = self.current.take_back() if isinstance(self.current, WorkerPool) else []
        self.close()
        self.source.make_more(made, range(len(made), self._config.num_envs))
        self.current = EnvGroup(made, self.source.reads_masks)
        self._config = replace(self._config, vectorization="workers", num_workers=0, autoreset=None)
        self.reason, self._shared_state = reason, None

    def close(self) -> None:
        envs, self.current = self.current, None
        if envs is not None:
            envs.close()
