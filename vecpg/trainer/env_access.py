"""`trainer.envs`: reaching the envs in training, and carrying what was set over to new ones."""

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from vecpg.envs.adapters.autoreset import VectorAdapter
from vecpg.envs.group import one_per_env
from vecpg.errors import InputError
from vecpg.system.files import Archive, require_valid

_STATES = "envs/states"


class EnvChanges:
    """What the caller did to the envs, as far as it can be done again."""

    def __init__(self) -> None:
        self.attributes: dict[str, object] = {}
        self.calls: list[str] = []  # of methods that take arguments or return nothing
        self.states: np.ndarray | None = None  # of compiled envs, once the caller has had them
        self._dropped: list[str] = []

    def replay(self, envs: Any) -> list[str]:
        """Repeat the changes on new envs. Returns those that are lost."""
        dropped = [*self._dropped, *(f'call("{name}")' for name in self.calls)]
        self._dropped, self.calls = [], []
        for name, values in list(self.attributes.items()):
            try:
                one_per_env(values, envs.num_envs)
                _reachable(envs).set_attr(name, values)
            except InputError, AttributeError:  # other envs, or another number of them
                dropped.append(f'set_attr("{name}")')
                del self.attributes[name]
        if self.states is not None:
            if getattr(envs, "states", np.zeros(0)).shape == self.states.shape:
                envs.states[...], self.states = self.states, envs.states
            else:
                dropped.append("states")
                self.states = None
        return dropped

    def to_archive(self, is_only_rank: bool) -> Archive:
        """Only literals, as files hold no code; and nothing of one rank's among several."""
        texts = {
            name: _literal(value) if is_only_rank else None
            for name, value in self.attributes.items()
        }
        arrays = {_STATES: self.states} if self.states is not None and is_only_rank else {}
        return Archive({"attributes": texts, "calls": self.calls}, arrays)

    def restore(self, stored: Archive) -> None:
        for name, text in stored.description["attributes"].items():
            if text is None:
                self._dropped.append(f'set_attr("{name}")')
            else:
                self.attributes[name] = ast.literal_eval(text)
        self.calls = list(map(str, stored.description["calls"]))
        self.states = stored.arrays.get(_STATES)
        require_valid(self.states is None or self.states.dtype == np.float64, _STATES)


class EnvAccess:
    """Gymnasium's `call`, `get_attr` and `set_attr`, and any other attribute of the envs."""

    _current: Callable[[], object]
    _changes: EnvChanges

    def __init__(self, current: Callable[[], object], changes: EnvChanges) -> None:
        vars(self).update(_current=current, _changes=changes)

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[object, ...]:
        results = self._envs_with("call").call(name, *args, **kwargs)
        is_command = args or kwargs or all(result is None for result in results)
        if is_command and name not in self._changes.calls:
            self._changes.calls.append(name)
        return results

    def get_attr(self, name: str) -> tuple[object, ...]:
        return self._envs_with("get_attr").get_attr(name)

    def set_attr(self, name: str, values: object) -> None:
        envs = self._envs_with("set_attr")
        one_per_env(values, envs.num_envs)
        envs.set_attr(name, values)
        self._changes.attributes.pop(name, None)  # to keep them in the order of setting
        self._changes.attributes[name] = values

    @property
    def states(self) -> np.ndarray:
        states: np.ndarray = self._envs().states
        self._changes.states = states
        return states

    def __setattr__(self, name: str, value: np.ndarray) -> None:
        if name == "states":
            self.states[...] = value
        else:
            setattr(self._envs(), name, value)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._envs(), name)

    def _envs_with(self, method: str) -> Any:
        if not hasattr(envs := self._envs(), method):
            raise InputError(
                "a native vector env has no single envs to reach. Pass vectorization='workers' or "
                "'sync'."
            )
        return envs

    def _envs(self) -> Any:
        return _reachable(self._current())


def _reachable(envs: object) -> Any:
    return envs.envs if isinstance(envs, VectorAdapter) else envs


def _literal(value: object) -> str | None:
    """Text that reads back as the value, if there is any."""

    def plain(entry: object) -> object:
        if type(entry) is list or type(entry) is tuple:
            return type(entry)(map(plain, entry))
        return entry.item() if isinstance(entry, np.generic) else entry

    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if ast.literal_eval(text := repr(plain(value))) == plain(value):
            return text
    return None
