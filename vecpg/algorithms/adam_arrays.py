"""Adam's state as the arrays of a checkpoint, whose keys are adam/<field>/<parameter>."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor, nn

from vecpg.engines.interface import AdamState
from vecpg.system.files import require_valid


def adam_to_arrays(policy: nn.Module, moments: Mapping[Tensor, AdamState]) -> dict[str, np.ndarray]:
    return {
        f"adam/{field}/{name}": np.asarray(array)
        for name, parameter in policy.named_parameters()
        if parameter in moments
        for field, array in moments[parameter]._asdict().items()
    }


def adam_from_arrays(
    policy: nn.Module, arrays: Mapping[str, np.ndarray]
) -> dict[Tensor, AdamState]:
    """The inverse of `adam_to_arrays`. It checks the arrays, as a file may be damaged."""
    parameters = dict(policy.named_parameters())
    moments: dict[Tensor, AdamState] = {}
    for name in {key.split("/", 2)[2] for key in arrays if key.startswith("adam/")}:
        mean, square, steps = (arrays[f"adam/{field}/{name}"] for field in AdamState._fields)
        has_shapes = mean.shape == square.shape == parameters[name].shape and steps.shape == ()
        require_valid(has_shapes, f"the shape of Adam's state for {name}")
        is_finite = all(np.isfinite(x.astype(np.float32)).all() for x in (mean, square, steps))
        is_in_range = is_finite and (square >= 0).all() and 0 <= steps < 2**62
        require_valid(is_in_range, f"Adam's state for {name}")
        moments[parameters[name]] = AdamState(mean, square, steps)
    return moments
