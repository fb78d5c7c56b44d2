"""The floor and the ceiling on the standard deviation of continuous actions."""

import math
from collections.abc import Callable

import numpy as np
import torch

from vecpg.policy.policy import Policy

# The entropy bonus would raise a standard deviation for ever. At twice the width of the bounds,
# which are -1 and 1, nearly every draw is clipped to one of them, and more explores no further.
_MAX_STD, _MAX_UNBOUNDED_STD = 4.0, 100.0


class StdLimits:
    """Without a floor, the noise shrinks long before the mean is right, and learning stalls."""

    def __init__(self, policy: Policy) -> None:
        self._log_std = policy.actor.log_std
        if self._log_std is not None:
            max_std = np.where(policy.action_codec.is_bounded, _MAX_STD, _MAX_UNBOUNDED_STD)
            ceiling = torch.tensor(np.log(max_std), dtype=torch.float32).to(policy.device)
            # One that starts higher may stay as high.
            ceiling = ceiling.maximum(self._log_std.detach())
            self._ceiling = ceiling.clamp(max=math.log(_MAX_UNBOUNDED_STD))

    def for_update(self, min_std: float) -> Callable[[], None]:
        """A function that applies the limits. The floor stops a fall, and never causes a rise."""
        log_std = self._log_std
        if log_std is None or not log_std.requires_grad:
            return lambda: None
        floor = log_std.data.clamp(max=math.log(min_std)) if min_std else None

        def apply() -> None:
            log_std.data.clamp_(floor, self._ceiling)

        return apply
