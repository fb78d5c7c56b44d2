"""The codecs' work on torch tensors, for envs that live on a device and for exported policies."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecpg import formulas
from vecpg.envs.actions import ActionCodec
from vecpg.envs.observations import ObservationCodec, ObservationPart
from vecpg.envs.spaces import unflatten


class TensorCodec(nn.Module):
    """Static shapes and no branch on data, so nothing here waits for the device."""

    units: Tensor
    origin: Tensor  # of the high-precision features

    def __init__(self, observations: ObservationCodec, actions: ActionCodec) -> None:
        super().__init__()
        self._observations, self._actions = observations, actions
        self.register_buffer("units", torch.tensor(actions.units))
        self.register_buffer("origin", torch.zeros(observations.features, dtype=torch.float64))
        for part in (own for own in observations.parts if own.one_hot):
            entries = np.repeat(np.arange(part.entries), part.counts)
            values = np.arange(part.width) + (part.starts - part.offsets)[entries]
            self.register_buffer(_table_name(part), torch.tensor(np.stack([entries, values])))

    def cells(self, part: ObservationPart, batch: Tensor) -> Tensor:
        """[B, ...] of one leaf as the [B, width] that its columns hold."""
        batch = batch.reshape(-1, part.entries)
        if part.is_high_precision:
            return (batch.double() - self.origin[part.columns]).float()
        if not part.one_hot:
            return batch if part.is_bytes else batch.float()
        table = self.get_buffer(_table_name(part))
        return (batch[:, table[0]].long() == table[1]).float()

    def write(self, observations: Any, rows: Tensor) -> None:
        for part in self._observations.parts:
            batch = part.leaf.pick(observations).to(rows.device)
            part.cells(rows, torch.uint8).copy_(self.cells(part, batch))

    def decode(self, samples: Tensor) -> Any:
        """A batch of actions in the space's structure and dtypes."""
        rows = formulas.in_env_units(samples.double(), *self.units)

        def cast(own: Tensor, space: Any) -> Tensor:
            own = own.round() if self._actions.rounds and space.dtype.kind != "f" else own
            return own.reshape(-1, *space.shape).to(torch_dtype(space.dtype))

        parts = (cast(rows[:, columns], leaf.space) for leaf, columns in self._actions.parts)
        return unflatten(self._actions.space, parts)


def _table_name(part: ObservationPart) -> str:
    return f"one_hot_{part.columns.start}"


def torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def to_host(tree: Any) -> Any:
    """Copies, as envs on a device reuse their tensors."""
    return _mapped(lambda own: own.numpy(force=True).copy() if torch.is_tensor(own) else own, tree)


def to_device(tree: Any, device: torch.device) -> Any:
    return _mapped(lambda own: torch.as_tensor(own, device=device), tree)


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_mapped(function, value) for value in tree)
    if isinstance(tree, list) or getattr(tree, "dtype", None) is np.dtype(object):
        return [_mapped(function, value) for value in tree]
    return function(tree)
