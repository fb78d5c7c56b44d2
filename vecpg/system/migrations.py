"""Bringing files of earlier formats up to date as they are read. The files stay as they are."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


def migrate_archive(
    version: int, description: dict[str, Any], arrays: dict[str, np.ndarray]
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
            description["learner"]["rate_factor"] = 1.0


def migrate_options(version: int, options: dict[str, object]) -> None:
    """Update the table of a config.toml, in place."""
    if version < 2:
        chosen = options.keys() & _possibly_chosen_by_auto(options)
        options["chosen_by_auto"] = {name: options[name] for name in chosen}
        # Format 1 had only Adam at a set rate. A sweep's file lacks the options left at default.
        defaults = {"algo": "reinforce", "optimizer": "adam", "target_kl": 0.0, "min_std": 0.0}
        options |= defaults | options


def _possibly_chosen_by_auto(options: dict[str, object]) -> list[str]:
    """Format 1 did not record who chose a value. Auto's choices are kept only while valid."""
    chosen = ["engine"] if options.get("engine") == "compiled" else []
    path, workers, cores = (options.get(name) for name in ("vectorization", "num_workers", "cores"))
    has_extra_workers = isinstance(workers, int) and isinstance(cores, int) and workers > cores
    if path in ("workers", "compiled", "native") and not has_extra_workers:
        chosen += ["vectorization", "num_workers"]
    return chosen
