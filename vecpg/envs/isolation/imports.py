"""Importing an env's module so that its random draws at import are the same in every process."""

import importlib
import sys
from types import ModuleType
from typing import Any

from gymnasium.envs.registration import load_env_creator

from vecpg.envs.isolation.global_generators import RngStreams


def import_repeatably(module: str) -> ModuleType:
    if module not in sys.modules:
        with RngStreams(0).in_effect():
            importlib.import_module(module)
    return importlib.import_module(module)


def load_entry_point(entry_point: object) -> Any:
    """What a spec's `module:name` refers to. An entry point that is no string is returned as is."""
    if not isinstance(entry_point, str):
        return entry_point
    import_repeatably(entry_point.partition(":")[0])
    return load_env_creator(entry_point)
