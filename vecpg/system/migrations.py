"""Bringing files of earlier formats up to date as they are read. The files stay as they are."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


def migrate_archive(
    version: int, description: dict[str, object], arrays: "dict[str, np.ndarray]"
) -> None:
    """Update the contents of a policy or a checkpoint, in place."""
    import numpy as np

    if version < 2:
        _, scale, _ = arrays["observation_normaliser.numbers"]
        count, _, variance = arrays["observation_normaliser.moments"]
        # Format 1 scaled a constant feature by up to 1e8. At any scale, its value normalises to 0.
        is_constant = (count > 0) & (variance == 0)
        scale[is_constant] = np.minimum(scale[is_constant], 1)
        arrays["observation_normaliser.origin"] = np.zeros(len(scale))
        if "run" in description:  # a checkpoint, which did not record the env's time limit either
            description["env"] = {"attributes": {}, "calls": []}


def migrate_options(version: int, options: dict[str, object]) -> None:
    """Update the table of a config.toml, in place."""
    if version < 2 and options.get("vectorization") in ("workers", "compiled"):
        # Format 1 did not record whether the user or `auto` chose the vectorization. Assume `auto`,
        # whose choice is checked again and used only if it is still valid.
        options["auto_sampling"] = True
