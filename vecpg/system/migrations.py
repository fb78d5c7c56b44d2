"""Bringing files of earlier formats up to date as they are read. The files stay as they are."""

from typing import Any


def migrate_archive(version: int, description: dict[str, Any], arrays: dict[str, Any]) -> None:
    """A policy or a checkpoint, in place."""
    import numpy as np

    if version < 2:
        numbers = arrays["observation_normaliser.numbers"]
        count, _, variance = arrays["observation_normaliser.moments"]
        # A feature that never varied was scaled by up to 1e8. Its one value still becomes 0.
        is_constant = (count > 0) & (variance == 0)
        numbers[1, is_constant] = np.minimum(numbers[1, is_constant], 1)
        arrays["observation_normaliser.origin"] = np.zeros(numbers.shape[1])
        if "run" in description:
            description["env"] = {"attributes": {}, "calls": []}  # its time limit is not known


def migrate_options(version: int, options: dict[str, Any]) -> None:
    """The table of a config.toml, in place."""
    if version < 2 and options.get("vectorization") in ("workers", "compiled"):
        # It is not known who chose the path. As auto's choice, it is taken only where it is right.
        options["auto_sampling"] = True
