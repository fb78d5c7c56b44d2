"""The kinds of value that an option can hold: how each is checked, and read from a command line."""

import ast
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeGuard

from vecpg.errors import InputError

Wrapper = str | Callable[..., object]  # an import path, or a function of the env


class Kind(NamedTuple):
    expected: str  # completes "must be ..."
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], object]
    argparse: dict[str, Any]  # the arguments of `add_argument`

    def check(self, flag: str, value: object) -> Any:
        if not self.accepts(value):
            raise InputError(f"{flag} must be {self.expected}; got {value!r}")
        return self.convert(value)


def whole(low: int, high: int) -> Kind:
    def accepts(value: object) -> bool:
        return _is_number(value) and low <= value <= high and value == int(value)

    expected = f"a whole number from {low:,} to {high:,}"
    return Kind(expected, accepts, int, {"type": literal, "metavar": "N"})


def number(low: float, high: float = math.inf, *, above: bool = False) -> Kind:
    def accepts(value: object) -> bool:
        in_range = _is_number(value) and low <= value <= high and math.isfinite(value)
        return in_range and not (above and value == low)

    expected = f"a number {'above' if above else 'of at least'} {low}"
    expected += f" and at most {high}" if high < math.inf else ""
    return Kind(expected, accepts, float, {"type": literal, "metavar": "X"})


def one_of(*choices: str) -> Kind:
    shown = {"metavar": "{" + ",".join(choices) + "}"}
    return Kind(f"one of {', '.join(choices)}", lambda value: value in choices, str, shown)


def matching(pattern: str, expected: str, metavar: str) -> Kind:
    def accepts(value: object) -> bool:
        return re.fullmatch(pattern, str(value)) is not None

    return Kind(expected, accepts, str, {"metavar": metavar})


def several(kind: Kind, max_length: int) -> Kind:
    def accepts(value: object) -> bool:
        if not isinstance(value, list | tuple):
            return False
        return len(value) <= max_length and all(map(kind.accepts, value))

    def convert(values: Iterable[object]) -> tuple[object, ...]:
        return tuple(map(kind.convert, values))

    expected = f"a list of up to {max_length} entries, each {kind.expected}"
    return Kind(expected, accepts, convert, kind.argparse | {"nargs": "*"})


def literal(text: str) -> object:
    """The number, truth value, None or container that `text` spells; otherwise the text itself."""
    words = {"true": True, "false": False, "none": None, "null": None}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return text


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool)


def _are_keywords(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, str) for key in value)
    return isinstance(value, list) and all(re.match(r"\w+=", str(pair)) for pair in value)


def _keywords(value: Mapping[str, object] | list[str]) -> dict[str, object]:
    if isinstance(value, Mapping):
        return dict(value)
    return {key: literal(text) for key, text in (pair.split("=", 1) for pair in value)}


SWITCH = Kind("True or False", lambda value: isinstance(value, bool), bool, {})
PATH = Kind(
    "a path without control characters (in TOML, put a Windows path in single quotes)",
    lambda value: isinstance(value, str | os.PathLike) and not re.search("[\0-\x1f]", str(value)),
    os.fspath,
    {"metavar": "DIR"},
)
FILE = PATH._replace(argparse={"metavar": "FILE"})
RUN_OR_SWITCH = Kind(
    "a run's folder, or True",
    lambda value: isinstance(value, bool) or PATH.accepts(value),
    lambda value: value if isinstance(value, bool) else os.fspath(value),
    {"metavar": "RUN_DIR", "nargs": "?", "const": True},
)
KEY = Kind("a key", lambda value: isinstance(value, str | Integral), str, {"metavar": "KEY"})
WRAPPER = Kind(
    "an import path or a function",
    lambda value: callable(value) or isinstance(value, str),
    lambda value: value,
    {"metavar": "PATH"},
)
KEYWORDS = Kind(
    "KEY=VALUE pairs, or a dict",
    _are_keywords,
    _keywords,
    {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"},
)
