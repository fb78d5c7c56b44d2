#!/usr/bin/env python3
"""Train a policy. The same as `vecpg train`; see --help."""

import sys

from vecpg.commands.cli import console

if __name__ == "__main__":
    console(["train", *sys.argv[1:]])
