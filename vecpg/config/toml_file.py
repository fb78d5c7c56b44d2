"""Options as TOML: a run's config.toml, and the files that `--config` takes."""

import ast
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from vecpg.config.options import OPTIONS, check_options, flag
from vecpg.errors import InputError
from vecpg.system.files import FORMAT_VERSION, checked_version, replacing
from vecpg.system.migrations import migrate_options
from vecpg.system.run_files import CONFIG_FILE

_MAX_BYTES = 1 << 24
_KWARGS = ("env_kwargs", "eval_env_kwargs")
_WRAPPERS = ("wrappers", "eval_wrappers")
_LITERAL = "python_literal"  # the one key of a table that stands for a value TOML cannot hold
_GROUPS = {option.metadata["group"] for option in OPTIONS.values()}


class Unstored(str):
    """Stands for an env argument or a wrapper that was a Python object. Files hold no code."""


def write_options(path: Path, options: Mapping[str, Any]) -> None:
    with replacing(path, durable=True) as file:
        tomli_w.dump({"format_version": FORMAT_VERSION, **storable(options)}, file)


def storable(options: Mapping[str, Any]) -> dict[str, Any]:
    stored = dict(options)
    for key in stored.keys() & _KWARGS:
        stored[key] = {name: _storable(value) for name, value in options[key].items()}
    for key in stored.keys() & _WRAPPERS:
        stored[key] = list(map(_storable, options[key]))
    return stored


def read_options(path: Path, needs_env: bool = False) -> dict[str, Any]:
    """From a TOML file or a run folder. Keys are spelled as in Python or as flags.

    With `needs_env`, a file that vecpg wrote for an env from Python has an `Unstored` id.
    """
    path = path.expanduser()
    path = path / CONFIG_FILE if path.is_dir() else path
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MiB")
        table = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        hint = " Write a Windows path in single quotes." * (
            "\\" in str(error) or "hex" in str(error)
        )
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    own_env = {"env_id": Unstored("env")} if needs_env and "format_version" in table else {}
    migrate_options(checked_version(table.pop("format_version", FORMAT_VERSION), path), table)
    try:
        return own_env | _checked(table)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def unstored_in(value: Any) -> list[str]:
    entries = value.values() if isinstance(value, dict) else value
    return (
        [own for own in entries if isinstance(own, Unstored)]
        if type(value) in (dict, tuple)
        else []
    )


def require_stored(options: Mapping[str, Any]) -> None:
    if isinstance(options.get("env_id"), Unstored):
        raise InputError(
            "that run was trained on an env from Python, which a file does not store. Pass the env "
            "to vecpg.train again, or name it with --env-id."
        )
    for name, value in options.items():
        for text in unstored_in(value):
            raise InputError(
                f"the run's {name} had the Python object {text}, which a file does not store. "
                f"Pass {flag(name)} again."
            )


def _checked(table: dict[str, Any]) -> dict[str, Any]:
    tables = [table.pop(key) for key in _GROUPS if isinstance(table.get(key), dict)]
    options: dict[str, Any] = {}
    for key, value in (entry for own in [table, *tables] for entry in own.items()):
        if (name := key.replace("-", "_")) in options:
            raise InputError(f"{name} is set twice")
        options[name] = value
    for key in options.keys() & _WRAPPERS:
        if isinstance(options[key], list):
            options[key] = list(map(_restored, options[key]))
    options = check_options(options)
    if "config" in options:
        raise InputError("a config file cannot name another")
    for key in options.keys() & _KWARGS:
        options[key] = {name: _restored(value) for name, value in options[key].items()}
    return options


def _storable(value: Any) -> Any:
    if isinstance(value, Unstored):
        return {_LITERAL: str(value)}
    if callable(value):  # without an address, so that equal runs have equal files
        return {_LITERAL: f"<{getattr(value, '__name__', type(value).__name__)}>"}
    return value if _fits_toml(value) else {_LITERAL: repr(value)}


def _fits_toml(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _fits_toml(entry) for key, entry in value.items())
    if type(value) is list:
        return all(map(_fits_toml, value))
    return isinstance(value, str | float) or type(value) in (int, bool)


def _restored(value: Any) -> Any:
    if not (isinstance(value, dict) and list(value) == [_LITERAL]):
        return value
    try:
        return ast.literal_eval(value[_LITERAL])
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return Unstored(value[_LITERAL])
