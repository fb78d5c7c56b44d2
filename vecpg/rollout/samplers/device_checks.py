"""The host's checks of observations, for tensors on a device that must not be waited for."""

import numpy as np
import torch
from torch import Tensor

from vecpg.envs.checks import BadEnvOutput, LeafCheck, outside_limits
from vecpg.envs.tensors import to_host, torch_dtype
from vecpg.errors import EnvError
from vecpg.rollout.device_buffer import DeviceBuffer
from vecpg.rollout.samplers.readback import Readback


class DeviceCheck:
    """A `LeafCheck` that checks shapes at once, and keeps each env's first bad value for later."""

    def __init__(self, host_check: LeafCheck, buffer: DeviceBuffer) -> None:
        space = host_check.leaf.space
        self._host_check, self._num_envs = host_check, buffer.num_envs
        self._shape, self._dtype = (buffer.num_envs, *space.shape), torch_dtype(space.dtype)
        self._limits = [
            torch.tensor(limit, dtype=torch.float64).to(buffer.device)
            for limit in host_check.limits or ()
        ]
        self._is_bad = buffer.zeros((buffer.num_envs,), bool)
        self._bad_values: Tensor | None = None  # None until values have needed a check

    def check(self, observations: object, checked: Tensor | None) -> None:
        """Check a batch. Only the values of the `checked` envs count; None is for all."""
        values = self._host_check.picked(observations)
        if not isinstance(values, Tensor) or values.shape != self._shape:
            self._host_check.batch(to_host(observations), self._num_envs)
            raise BadEnvOutput("observations that are tensors in part. They must all be tensors.")
        if not self._limits or (values.dtype == self._dtype and not self._host_check.is_discrete):
            return
        may_be_fractions = values.is_floating_point()
        values = values.to(self._is_bad.device, torch.float64)
        low, high = self._limits
        outside = outside_limits(values, low, high, may_be_fractions)
        is_new = outside.reshape(self._num_envs, -1).any(1) > self._is_bad  # and not bad before
        is_new = is_new if checked is None else is_new & checked
        rows = is_new.reshape(-1, *[1] * (values.dim() - 1))
        self._bad_values = values.where(rows, 0 if self._bad_values is None else self._bad_values)
        self._is_bad |= is_new

    def first_bad_env(self, readback: Readback) -> np.ndarray:
        return np.array(-1) if self._bad_values is None else readback.first_index(self._is_bad)

    def error(self, env: int) -> EnvError:
        """The host's error for this env's bad value."""
        assert self._bad_values is not None
        try:
            self._host_check.value(to_host(self._bad_values[env]))
        except BadEnvOutput as error:
            return error.in_env(env)
        raise AssertionError("the host accepts what the device refused")
