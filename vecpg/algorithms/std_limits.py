"""The floor and the ceiling on the standard deviation of continuous actions."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vecpg.engines.interface import Batch
from vecpg.engines.torch.placement import on_device
from vecpg.policy.policy import Policy
from vecpg.system.distributed import ProcessGroup

# The entropy bonus would raise a standard deviation for ever. At twice the width of the bounds,
# which are -1 and 1, nearly every draw is clipped to one of them, and more explores no further.
_MAX_STD, _MAX_UNBOUNDED_STD = 4.0, 100.0
# As a fraction of an unbounded action's size. Far more, and the noise would feed on itself.
_MAX_RELATIVE_FLOOR = 0.2


class UpdateLimits(NamedTuple):
    """The limits of one update. All are logarithms, and None if there is no such limit."""

    log_std: Tensor | None = None
    floor: Tensor | None = None
    ceiling: Tensor | None = None
    relative_floor: Tensor | None = None

    def apply(self) -> None:
        """Clamp what the update has changed. The floor is never above the value before it."""
        if self.log_std is not None:
            self.log_std.data.clamp_(self.floor, self.ceiling)

    def widen(self) -> None:
        """Raise each unbounded action's standard deviation to its relative floor."""
        if self.log_std is not None and self.relative_floor is not None:
            self.log_std.data.clamp_(self.relative_floor, self.ceiling)


class StdLimits:
    """Without a floor, the noise shrinks long before the mean is right, and learning stalls.

    An action without bounds has no unit, so its floor is relative to its size. A step of a set KL
    moves the mean by a fraction of the noise, and could otherwise never take it far.
    """

    def __init__(self, policy: Policy, process_group: ProcessGroup) -> None:
        self._log_std, self._process_group = policy.actor.log_std, process_group
        if self._log_std is not None:
            is_bounded = policy.action_codec.is_bounded
            self._is_unbounded = None if is_bounded.all() else on_device(~is_bounded, policy.device)
            max_std = np.where(is_bounded, _MAX_STD, _MAX_UNBOUNDED_STD)
            ceiling = torch.tensor(np.log(max_std), dtype=torch.float32).to(policy.device)
            # One that starts higher may stay as high.
            ceiling = ceiling.maximum(self._log_std.detach())
            self._ceiling = ceiling.clamp(max=math.log(_MAX_UNBOUNDED_STD))

    def for_update(self, min_std: float, batch: Batch) -> UpdateLimits:
        log_std = self._log_std
        if log_std is None or not log_std.requires_grad:
            return UpdateLimits()
        if not min_std:
            return UpdateLimits(log_std, ceiling=self._ceiling)
        floor, relative_floor = log_std.data.clamp(max=math.log(min_std)), None
        if self._is_unbounded is not None:
            sizes = self._action_sizes(batch, log_std)
            is_large = self._is_unbounded & (sizes > 1)
            relative_floor = (min(min_std, _MAX_RELATIVE_FLOOR) * sizes * is_large).log()
            floor = floor.maximum(relative_floor.minimum(log_std.data))
        return UpdateLimits(log_std, floor, self._ceiling, relative_floor)

    def _action_sizes(self, batch: Batch, log_std: Tensor) -> Tensor:
        """The root mean square of each continuous action, over all ranks."""
        actions = on_device(batch.actions[:, -len(log_std) :], log_std.device)
        valid = on_device(batch.valid, log_std.device)[:, None]
        sums = torch.cat([actions.square(), valid], 1).where(valid, 0.0).sum(0)
        self._process_group.all_reduce(sums)
        return (sums[:-1] / sums[-1].clamp(min=1)).sqrt()
