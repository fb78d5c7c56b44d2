"""The kernel cache: renewed after an edit, and harmless when damaged or unwritable."""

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
    """Run a kernel in a new process, check its result, and return the stderr."""
    result = python(
        "-c", prelude + COMPUTE, env=ENVIRONMENT | {"NUMBA_CACHE_DIR": "cache"} | variables
    )
    assert result.stdout == "1.75\n", result.stderr
    return result.stderr


def test_a_damaged_kernel_is_compiled_and_stored_again():
    assert "Compiling" in compute()
    (file,) = Path("cache").rglob("*.nbc")
    one_bit_flipped = bytearray(file.read_bytes())
    one_bit_flipped[len(one_bit_flipped) // 2] ^= 1
    for content in (b"", one_bit_flipped):
        file.write_bytes(content)
        assert "Compiling" in compute()
    assert compute() == ""


def test_an_unwritable_cache_gives_advice():
    Path("file").touch()
    assert "set NUMBA_CACHE_DIR" in compute(NUMBA_CACHE_DIR="file/cache")


def test_a_full_disk_leaves_no_partial_file():
    pytest.importorskip("resource")
    assert "Cannot write" in compute("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (99, 99))")
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_an_edit_to_any_source_file_renews_the_kernels():
    shutil.copytree(ROOT / "vecpg", "vecpg", ignore=shutil.ignore_patterns("__pycache__"))
    compute()  # imports the copy, which is in the working directory
    with Path("vecpg", "formulas.py").open("a") as formulas:  # a callee, not the kernel's own file
        formulas.write("def gae_step(a, b, c, d): return 7.0\n")
    result = python("-c", COMPUTE, env=ENVIRONMENT | {"NUMBA_CACHE_DIR": "cache"})
    assert result.stdout == "7.0\n", result.stderr
