"""A cache that is damaged or cannot be written only costs a compilation."""

import shutil
from pathlib import Path

import pytest
from helpers import ENVIRONMENT, ROOT, python

COMPUTE = """
import numpy as np
from vecpg.returns import discounted_returns
ones, never = np.ones((2, 1)), np.zeros((2, 1), bool)
print(discounted_returns(ones, ones, never, never, 0.5)[0, 0])
"""


def compute(prelude="", **variables):
    """What it says beside the right answer."""
    result = python(
        "-c", prelude + COMPUTE, env=ENVIRONMENT | {"NUMBA_CACHE_DIR": "cache"} | variables
    )
    assert result.stdout == "1.75\n", result.stderr
    return result.stderr


def test_a_damaged_kernel_is_compiled_and_stored_again():
    assert "Compiling" in compute()
    (file,) = Path("cache").rglob("*.nbc")
    whole = file.read_bytes()
    for content in (b"", whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]):
        file.write_bytes(content)
        assert "Compiling" in compute()
    assert compute() == ""


def test_a_cache_that_cannot_be_written():
    Path("file").touch()
    assert "set NUMBA_CACHE_DIR" in compute(NUMBA_CACHE_DIR="file/cache")


def test_a_full_disk():
    pytest.importorskip("resource")
    assert "Cannot write" in compute("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (99, 99))")
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_an_edit_to_any_source_file_renews_the_kernels():
    shutil.copytree(ROOT / "vecpg", "vecpg", ignore=shutil.ignore_patterns("__pycache__"))
    formulas = Path("vecpg", "formulas.py")
    formulas.write_text(formulas.read_text().replace("vecpg.kernels.jit", "Numba"))
    compute()
    formulas.write_text(
        formulas.read_text().replace("return error + decay", "return -error + decay")
    )
    result = python("-c", COMPUTE, env=ENVIRONMENT | {"NUMBA_CACHE_DIR": "cache"})
    assert result.stdout == "-1.75\n"
