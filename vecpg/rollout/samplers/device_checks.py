"""The host's checks of observations, for tensors on a device that must not be waited for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vecpg.envs.checks import BadEnvOutput, LeafCheck, outside_limits
from vecpg.envs.tensors import to_host, torch_dtype
from vecpg.errors import EnvError
from vecpg.rollout.device_buffer import DeviceBuffer


class DeviceCheck:
    """Shapes are checked at once. Misfit values are kept aside until the rollout's end."""

    def __init__(self, check: LeafCheck, buffer: DeviceBuffer) -> None:
        self._check, self._count, space = check, buffer.num_envs, check.leaf.space
        self._shape, self._dtype = (self._count, *space.shape), torch_dtype(space.dtype)
        self._limits = [
            torch.tensor(end, dtype=torch.float64).to(buffer.device) for end in check.limits or ()
        ]
        self._at_fault = buffer.zeros((self._count,), bool)
        self._misfits: Tensor | None = None

    @property
    def has_checked_values(self) -> bool:
        return self._misfits is not None

    def look_at(self, observations: Any, counted: Tensor | None) -> None:
        values = self._check.picked(observations)
        if not isinstance(values, Tensor) or values.shape != self._shape:
            self._check.batch(to_host(observations), self._count)
            raise BadEnvOutput("observations that are tensors in part. They must all be tensors.")
        if not self._limits or (values.dtype == self._dtype and not self._check.is_discrete):
            return
        may_be_fractions = values.is_floating_point()
        values = values.to(self._at_fault.device, torch.float64)
        outside = outside_limits(values, self._limits[0], self._limits[1], may_be_fractions)
        is_new = outside.reshape(self._count, -1).any(1) > self._at_fault
        is_new = is_new if counted is None else is_new & counted
        rows = is_new.reshape(-1, *[1] * (values.dim() - 1))
        self._misfits = values.where(rows, 0 if self._misfits is None else self._misfits)
        self._at_fault |= is_new

    def fault(self) -> tuple[Tensor, Callable[[int], EnvError]]:
        """The envs at fault, and the error for one of them."""
        return self._at_fault, self._error

    def _error(self, env: int) -> EnvError:
        assert self._misfits is not None
        try:
            self._check.value(self._misfits[env].numpy(force=True))
        except BadEnvOutput as misfit:
            return misfit.in_env(env)
        raise AssertionError("the host accepts what the device refused")
