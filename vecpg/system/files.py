"""Writing files atomically, and checking their format version and contents when reading."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from vecpg.errors import InputError, StorageError, VecpgError
from vecpg.system.migrations import migrate_archive

if TYPE_CHECKING:
    import numpy as np

JsonObject = dict[str, Any]

FORMAT_VERSION = 2

# Against zip bombs. vecpg does not compress, but a user may have compressed a copy.
_MAX_COMPRESSION_RATIO = 50
_UNPACKED_BYTES_ALLOWANCE = 1 << 26


class Archive(NamedTuple):
    """What a .npz file of vecpg's holds: one JSON text, and plain arrays."""

    description: JsonObject
    arrays: dict[str, np.ndarray]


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
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a StorageError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def atomic_write(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Write `path` atomically, through a temporary file. `durable` syncs that to the disk first."""
    draft = path.with_name(f".{path.name}.draft")
    with reporting_write_errors(path):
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
    members: dict[str, Any] = {"description": text, **archive.arrays}
    with atomic_write(path, durable=True) as file:
        np.savez(file, **members)


def read_archive(path: Path, with_arrays: bool = True) -> Archive:
    """Read a policy or a checkpoint. With its arrays, it is also migrated to the current format."""
    import numpy as np

    with reporting_damage(path):
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            assert archive.zip
            max_size = _MAX_COMPRESSION_RATIO * path.stat().st_size + _UNPACKED_BYTES_ALLOWANCE
            require_valid(
                sum(file.file_size for file in archive.zip.infolist()) <= max_size, "its size"
            )
            arrays = {name: archive[name] for name in (archive if with_arrays else ["description"])}
        text = arrays.pop("description")
        require_valid(text.dtype.kind == "U" and not text.shape, "its description")
        description = json.loads(str(text))
        version = checked_version(description.pop("format_version"), path)
        for name, array in arrays.items():
            require_valid(array.dtype.kind in "biufc" and array.dtype.isnative, name)
        if with_arrays:
            migrate_archive(version, description, arrays)
    return Archive(description, arrays)


def require_valid(is_valid: object, what: str) -> None:
    """Raise unless a part of a file is valid. Use it inside `reporting_damage`."""
    if not is_valid:
        raise ValueError(f"{what} failed validation")


def finite_floats(stored: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    """A file's array as float32. Like `require_valid`, it raises unless that is finite and fits."""
    import numpy as np

    floats = stored.astype(np.float32)
    require_valid(floats.shape == shape and np.isfinite(floats).all(), what)
    return floats


def are_counts(*values: object) -> bool:
    """Whether all are ints, not negative, and far from overflowing an int64."""
    return all(type(value) is int and 0 <= value < 2**62 for value in values)


def are_finite_numbers(*values: object, minimum: float = -math.inf) -> bool:
    """Whether all are finite ints or floats of at least `minimum`. A bool is neither."""
    return all(
        (type(value) is int or type(value) is float) and value >= minimum and abs(value) < 1e300
        for value in values
    )


@contextmanager
def reporting_damage(path: Path, wrap_vecpg_errors: bool = False) -> Iterator[None]:
    """Report any exception in the block as damage to `path`: NumPy and zipfile raise many kinds.

    vecpg's errors pass unchanged, unless `wrap_vecpg_errors`.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, VecpgError) and not wrap_vecpg_errors:
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged, or is not a file of vecpg's: {cause}") from error
