"""What all saved files share: a format version, and never being seen half written."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from vecpg.errors import InputError, StorageError, VecpgError
from vecpg.system.migrations import migrate_archive

FORMAT_VERSION = 2

# vecpg compresses nothing. A copy that someone compressed may unpack to this much.
_MAX_INFLATION, _SPARE_BYTES = 50, 1 << 26


class Archive(NamedTuple):
    """What a .npz file of vecpg's holds: one JSON text, and plain arrays."""

    description: dict[str, Any]
    arrays: dict[str, Any]


def checked_version(version: object, path: Path) -> int:
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is damaged: its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this vecpg reads up to version "
            f"{FORMAT_VERSION}. Upgrade vecpg."
        )
    return version


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete, and if `durable` on the disk."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        try:
            with draft.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_archive(path: Path, archive: Archive) -> None:
    import numpy as np

    text = json.dumps({"format_version": FORMAT_VERSION, **archive.description})
    with replacing(path, durable=True) as file:
        np.savez(file, description=text, **archive.arrays)


def read_archive(path: Path, with_arrays: bool = True) -> Archive:
    """In today's format, whichever one it was written in."""
    import numpy as np

    with damage_in(path):
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            assert archive.zip
            size = sum(member.file_size for member in archive.zip.infolist())
            require(size <= _MAX_INFLATION * path.stat().st_size + _SPARE_BYTES, "its size")
            arrays = {name: archive[name] for name in (archive if with_arrays else ["description"])}
        text = arrays.pop("description")
        require(text.dtype.kind == "U" and not text.shape, "its description")
        description = json.loads(str(text))
        version = checked_version(description.pop("format_version"), path)
        for name, array in arrays.items():
            require(array.dtype.kind in "biufc" and array.dtype.isnative, name)
        if with_arrays:
            migrate_archive(version, description, arrays)
    return Archive(description, arrays)


def require(is_sound: object, what: str) -> None:
    """Check a part of a file, inside `damage_in`."""
    if not is_sound:
        raise ValueError(f"{what} cannot be right")


def are_counts(*values: Any) -> bool:
    return all(type(value) is int and 0 <= value < 2**62 for value in values)


def are_numbers(*values: Any, least: float = -math.inf) -> bool:
    return all(
        type(value) in (int, float) and least <= value and abs(value) < 1e300 for value in values
    )


@contextmanager
def damage_in(path: Path, including_input_errors: bool = False) -> Iterator[None]:
    """Whatever the block raises is blamed on the file: NumPy and zipfile raise a dozen kinds."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VecpgError) and not including_input_errors:
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged, or is not a file of vecpg's: {cause}") from error
