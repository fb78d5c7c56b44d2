"""Options as TOML: a run's config.toml, and the files that `--config` takes."""

import ast
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from vecpg.config.options import OPTIONS, check_options, flag
from vecpg.config.origins import Origin, Settings
from vecpg.errors import InputError
from vecpg.system.files import FORMAT_VERSION, atomic_write, checked_version
from vecpg.system.migrations import migrate_options
from vecpg.system.run_files import CONFIG_FILE

_MAX_BYTES = 1 << 24
_KWARGS = ("env_kwargs", "eval_env_kwargs")
_WRAPPERS = ("wrappers", "eval_wrappers")
_LITERAL = "python_literal"  # the one key of a table that stands for a value TOML cannot hold
_CHOSEN_BY_AUTO = "chosen_by_auto"  # a table that repeats the values that vecpg chose


class Unstored(str):
    """Stands for an env argument or a wrapper that was a Python object. Files hold no code."""


def write_options(path: Path, options: Mapping[str, object]) -> None:
    table: dict[str, object] = {"format_version": FORMAT_VERSION}
    if isinstance(options, Settings) and (chosen := options.names_from(Origin.AUTO)):
        table[_CHOSEN_BY_AUTO] = dict(options.only(chosen))
    with atomic_write(path, durable=True) as file:
        tomli_w.dump(table | storable(options), file)


def storable(options: Mapping[str, Any]) -> dict[str, object]:
    """The options with only such values as TOML can hold."""
    stored = dict(options)
    for key in stored.keys() & _KWARGS:
        stored[key] = {name: _storable(value) for name, value in options[key].items()}
    for key in stored.keys() & _WRAPPERS:
        stored[key] = list(map(_storable, options[key]))
    return stored


def read_options(path: Path, needs_env: bool = False) -> Settings:
    """Read a TOML file, or that of a run folder. Keys are spelled as in Python or as flags.

    With `needs_env`, a file that vecpg wrote for an env from Python gives an `Unstored` id.
    """
    path = path.expanduser()
    path = path / CONFIG_FILE if path.is_dir() else path
    table = _read_table(path)
    unstored_env = {"env_id": Unstored("env")} if needs_env and "format_version" in table else {}
    migrate_options(checked_version(table.pop("format_version", FORMAT_VERSION), path), table)
    chosen_by_auto = table.pop(_CHOSEN_BY_AUTO, {})
    if not isinstance(chosen_by_auto, dict):
        raise InputError(f"{path}: {_CHOSEN_BY_AUTO} must be a table of options")
    try:
        options = unstored_env | _checked(_flattened(table))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    # A value that someone has edited since is their own choice.
    origins = {
        name: Origin.AUTO if chosen_by_auto.get(name) == value else Origin.FILE
        for name, value in options.items()
    }
    return Settings(options, origins)


def is_from_earlier_format(path: Path) -> bool:
    return _read_table(path).get("format_version", FORMAT_VERSION) != FORMAT_VERSION


def unstored_in(value: object) -> list[str]:
    """The Python objects that a stored option's arguments or wrappers lack."""
    if isinstance(value, dict):
        value = tuple(value.values())
    entries = value if isinstance(value, tuple) else ()
    return [entry for entry in entries if isinstance(entry, Unstored)]


def require_stored(options: Mapping[str, object]) -> None:
    if isinstance(options.get("env_id"), Unstored):
        raise InputError(
            "that run was trained on an env from Python, which a file does not store. Pass the env "
            "to vecpg.train again, or name it with --env-id."
        )
    for name, value in options.items():
        if missing := unstored_in(value):
            raise InputError(
                f"the run's {name} had the Python object {missing[0]}, which a file does not "
                f"store. Pass {flag(name)} again."
            )


def _read_table(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MiB")
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        is_bad_escape = "\\" in str(error) or "hex" in str(error)
        hint = " Write a Windows path in single quotes." if is_bad_escape else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _flattened(table: dict[str, object]) -> dict[str, object]:
    """A file may put options into tables that are named as the groups of --help are."""
    groups = {option.group for option in OPTIONS.values()}
    options: dict[str, object] = {}
    for key, value in table.items():
        entries = value if key in groups and isinstance(value, dict) else {key: value}
        for spelling, entry in entries.items():
            if (name := spelling.replace("-", "_")) in options:
                raise InputError(f"{name} is set twice")
            options[name] = entry
    return options


def _checked(options: dict[str, object]) -> dict[str, object]:
    for key in options.keys() & _WRAPPERS:
        if isinstance(wrappers := options[key], list):
            options[key] = list(map(_restored, wrappers))
    checked = dict(check_options(options))
    if "config" in checked:
        raise InputError("a config file cannot name another")
    for key in checked.keys() & _KWARGS:
        checked[key] = {name: _restored(value) for name, value in checked[key].items()}
    return checked


def _storable(value: object) -> object:
    if isinstance(value, Unstored):
        return {_LITERAL: str(value)}
    if callable(value):  # without an address, so that equal runs have equal files
        return {_LITERAL: f"<{getattr(value, '__name__', type(value).__name__)}>"}
    return value if _fits_toml(value) else {_LITERAL: repr(value)}


def _fits_toml(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _fits_toml(entry) for key, entry in value.items())
    if type(value) is list:
        return all(map(_fits_toml, value))
    return isinstance(value, str | float) or type(value) in (int, bool)


def _restored(value: object) -> object:
    if not (isinstance(value, dict) and list(value) == [_LITERAL]):
        return value
    try:
        return ast.literal_eval(value[_LITERAL])
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return Unstored(value[_LITERAL])
