"""`trainer.envs`: reaching the envs in training, and carrying what was set over to new ones."""

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from vecpg.envs.adapters.autoreset import VectorAdapter
from vecpg.envs.group import one_each
from vecpg.errors import InputError
from vecpg.system.files import Archive, require

_STATES = "envs/states"


class Changes:
    """What the caller did to the envs, as far as it can be done again."""

    def __init__(self) -> None:
        self.attributes: dict[str, Any] = {}
        self.calls: list[str] = []  # of methods that take arguments or return nothing
        self.states: Any = None  # of compiled envs, once the caller has had them
        self._dropped: list[str] = []

    def replay(self, envs: Any) -> list[str]:
        """Repeat the changes on new envs. Returns those that are lost."""
        dropped, self._dropped = [*self._dropped, *(f'call("{name}")' for name in self.calls)], []
        self.calls = []
        for name, values in list(self.attributes.items()):
            try:
                one_each(values, envs.num_envs)
                _reachable(envs).set_attr(name, values)
            except (InputError, AttributeError):  # other envs, or another number of them
                dropped.append(f'set_attr("{name}")')
                del self.attributes[name]
        if self.states is not None:
            if getattr(envs, "states", np.zeros(0)).shape == self.states.shape:
                envs.states[...], self.states = self.states, envs.states
            else:
                dropped.append("states")
                self.states = None
        return dropped

    def stored(self, is_alone: bool) -> Archive:
        """Files hold no code, so only literals. One rank's values may not suit the others."""
        texts = {
            name: _literal(value) if is_alone else None for name, value in self.attributes.items()
        }
        has_states = self.states is not None and is_alone
        arrays = {_STATES: self.states} if has_states else {}
        return Archive({"attributes": texts, "calls": self.calls}, arrays)

    def restore(self, stored: Archive) -> None:
        for name, text in stored.description["attributes"].items():
            if text is None:
                self._dropped.append(f'set_attr("{name}")')
            else:
                self.attributes[name] = ast.literal_eval(text)
        self.calls = list(map(str, stored.description["calls"]))
        self.states = stored.arrays.get(_STATES)
        require(self.states is None or self.states.dtype == np.float64, _STATES)


class EnvAccess:
    """Gymnasium's `call`, `get_attr` and `set_attr`, and any other attribute of the envs."""

    _current: Callable[[], Any]
    _changes: Changes

    def __init__(self, current: Callable[[], Any], changes: Changes) -> None:
        vars(self).update(_current=current, _changes=changes)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = self._envs().call(name, *args, **kwargs)
        is_command = args or kwargs or all(result is None for result in results)
        if is_command and name not in self._changes.calls:
            self._changes.calls.append(name)
        return results

    def set_attr(self, name: str, values: Any) -> None:
        envs = self._envs()
        one_each(values, envs.num_envs)
        envs.set_attr(name, values)
        self._changes.attributes.pop(name, None)  # to keep them in the order of setting
        self._changes.attributes[name] = values

    @property
    def states(self) -> Any:
        self._changes.states = self._envs().states
        return self._changes.states

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "states":
            self.states[...] = value
        else:
            setattr(self._envs(), name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._envs(), name)

    def _envs(self) -> Any:
        if (envs := self._current()) is None:
            raise InputError("these envs are closed")
        return _reachable(envs)


def _reachable(envs: Any) -> Any:
    return envs.envs if isinstance(envs, VectorAdapter) else envs


def _literal(value: Any) -> str | None:
    """Text that reads back as the value, if there is any."""

    def plain(entry: Any) -> Any:
        if type(entry) in (list, tuple):
            return type(entry)(map(plain, entry))
        return entry.item() if isinstance(entry, np.generic) else entry

    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if ast.literal_eval(text := repr(plain(value))) == plain(value):
            return text
    return None
