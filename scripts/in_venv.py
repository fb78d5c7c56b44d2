#!/usr/bin/env python3
"""Run `python ARGUMENTS` in this checkout's .venv, which is made and filled when it needs to be.

Needs only Python 3.14 or newer, and prefers the one in .python-version, for which every extra has
a build. Example: python3 scripts/in_venv.py -m pytest
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".venv"
PYTHON = FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def base_python() -> str:
    """The interpreter to make .venv from."""
    version = (ROOT / ".python-version").read_text().strip()
    if preferred := shutil.which(f"python{version}"):
        return preferred
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit(f"vecpg needs Python 3.14 or newer; this is {sys.version.split()[0]}.")
    return sys.executable


def set_up(extra: str) -> None:
    names = ".python-version", "pyproject.toml", "constraints.txt"
    wanted = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in names)).hexdigest()
    stamp = FOLDER / f"{extra}.sha256"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not PYTHON.exists():
        subprocess.check_call([base_python(), "-m", "venv", FOLDER], cwd=ROOT)
    elif subprocess.call([PYTHON, "-c", "import sys; sys.exit(sys.version_info < (3, 14))"]):
        sys.exit(f"{FOLDER} has a Python older than 3.14. Delete that folder, and try again.")
    print(f"Installing vecpg into {FOLDER} ...", file=sys.stderr, flush=True)
    install = ["-m", "pip", "install", "--quiet", "-c", "constraints.txt", "-e", f".[{extra}]"]
    if subprocess.call([PYTHON, *install], cwd=ROOT):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(wanted)


if __name__ == "__main__":
    # The tests need a gigabyte more than training does.
    set_up("dev" if sys.argv[1:2] == ["-m"] and sys.argv[2:3] != ["vecpg"] else "all")
    if os.name == "nt":  # where exec would hand the console back at once
        sys.exit(subprocess.call([PYTHON, *sys.argv[1:]]))
    os.execv(PYTHON, [str(PYTHON), *sys.argv[1:]])
