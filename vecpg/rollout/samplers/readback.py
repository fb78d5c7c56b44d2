"""Bringing many tensors from a device to the host while waiting for it only once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecpg.envs.infos import FINAL_KEYS


class Readback:
    """Each method returns arrays at once, and `read` later fills them all in one transfer."""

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

    def infos(self, infos: object, num_envs: int) -> Any:
        """A copy of a step's infos, without arrays of more than a number per env."""
        if isinstance(infos, Mapping):
            keys = (key for key in infos if key not in FINAL_KEYS)
            return {key: self.infos(infos[key], num_envs) for key in keys}
        if isinstance(infos, list | tuple):
            return [self.infos(entry, num_envs) for entry in infos]
        if not isinstance(infos, Tensor | np.ndarray):
            return infos
        if infos.shape not in ((), (num_envs,)):
            return None
        if isinstance(infos, Tensor):
            return self.array(infos)
        if infos.dtype == object and infos.ndim:
            return np.fromiter((self.infos(entry, num_envs) for entry in infos), object)
        return infos.copy()

    def read(self) -> None:
        unread = torch.cat([source for source, _ in self._pending]).cpu().numpy()
        for _, target in self._pending:
            target[...], unread = unread[: len(target)], unread[len(target) :]
        self._pending.clear()
