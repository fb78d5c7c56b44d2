"""Bringing many tensors from a device to the host while waiting for it only once."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vecpg.envs.infos import NOT_METRICS, Info, Infos, final_infos_in


class Readback:
    """Each method returns placeholder arrays, which `read` later fills in one transfer."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: list[tuple[Tensor, np.ndarray]] = []  # the bytes, and where they go

    def array(self, tensor: Tensor) -> np.ndarray:
        """The tensor's present values. It may be overwritten afterwards."""
        dtype = tensor.dtype
        if tensor.is_floating_point():  # NumPy has no bfloat16
            dtype = torch.promote_types(dtype, torch.float32)
        copy = tensor.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)
        array = torch.empty(tensor.shape, dtype=dtype, device="cpu").numpy()
        self._pending.append((copy.view(-1).view(torch.uint8), array.reshape(-1).view(np.uint8)))
        return array

    def first_index(self, flags: Tensor) -> np.ndarray:
        """The flat index of the first true flag, or -1, as an array without axes."""
        return self.array(flags.byte().argmax().where(flags.any(), -1))

    def infos(self, infos: Infos, num_envs: int) -> Infos:
        """A copy of those of a step's infos that can be metrics."""
        if not isinstance(infos, Mapping):  # a dict, or None, for each env
            return np.fromiter((self.infos(info or {}, num_envs) for info in infos), object)
        if (final_infos := final_infos_in(infos)) is not None:
            return self.infos(final_infos, num_envs)
        return self._metrics(infos, num_envs)

    def _metrics(self, info: Info, num_envs: int) -> Info:
        metrics: dict[str, object] = {}
        for key, value in info.items():
            if key in NOT_METRICS or isinstance(value, list | tuple):
                continue
            if isinstance(value, Mapping):
                metrics[key] = self._metrics(value, num_envs)
            elif not isinstance(value, Tensor | np.ndarray):
                metrics[key] = value
            elif value.shape in ((), (num_envs,), (num_envs, 1)):
                metrics[key] = self.array(value) if isinstance(value, Tensor) else value.copy()
        return metrics

    def read(self) -> None:
        unread = torch.cat([source for source, _ in self._pending]).cpu().numpy()
        for _, target in self._pending:
            target[...], unread = unread[: len(target)], unread[len(target) :]
        self._pending.clear()
