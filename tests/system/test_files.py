"""Atomic writes, and the migration of files in earlier formats."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import vecpg
from vecpg.config.origins import Origin
from vecpg.config.toml_file import read_options
from vecpg.system.files import atomic_write, read_archive


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else():
    path = Path("file")
    path.write_bytes(b"old")
    with pytest.raises(vecpg.StorageError, match="cannot write file"), atomic_write(path) as file:
        file.write(b"new")
        raise OSError("No space left on device")
    assert path.read_bytes() == b"old"
    assert os.listdir() == ["file"]


@pytest.mark.parametrize(
    ("version", "scales", "origin"),
    [(1, [1, 0.5, 1e8, 4], [0] * 4), (2, [1e8, 0.5, 1e8, 4], [7] * 4)],
)
def test_only_format_1_loses_the_huge_scale_of_a_constant_feature(version, scales, origin):
    """The features are: constant, constant with a small scale, never observed, and varying."""
    arrays = {
        "observation_normaliser.moments": [[9, 9, 0, 9], [3, 3, 0, 3], [0, 0, 0, 1 / 16]],
        "observation_normaliser.numbers": [[3, 3, 0, 3], [1e8, 0.5, 1e8, 4], [10] * 4],
    }
    if version == 2:
        arrays["observation_normaliser.origin"] = origin
    np.savez("policy.npz", description=json.dumps({"format_version": version}), **arrays)
    migrated = read_archive(Path("policy.npz")).arrays
    assert migrated["observation_normaliser.numbers"].tolist() == [[3, 3, 0, 3], scales, [10] * 4]
    assert migrated["observation_normaliser.origin"].tolist() == origin


@pytest.mark.parametrize(
    ("version", "text", "chosen"),
    [
        (
            1,
            "vectorization = 'workers'\nnum_workers = 2\ncores = 2",
            ["vectorization", "num_workers"],
        ),
        (1, "vectorization = 'workers'\nnum_workers = 8\ncores = 2", []),
        (1, "vectorization = 'compiled'\nengine = 'compiled'", ["vectorization", "engine"]),
        (1, "vectorization = 'native'\nautoreset = 'same-step'", ["vectorization"]),
        (1, "vectorization = 'sync'\nengine = 'torch'", []),
        (2, "vectorization = 'workers'", []),
    ],
)
def test_a_fast_path_in_a_format_1_config_counts_as_autos_choice(version, text, chosen):
    path = Path("config.toml")
    path.write_text(f"format_version = {version}\n{text}")
    assert read_options(path).names_from(Origin.AUTO) == chosen
