"""The codecs' work on torch tensors, for envs that live on a device and for exported policies."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from vecpg import formulas
from vecpg.envs.actions import ActionCodec
from vecpg.envs.observations import ObservationCodec, ObservationPart


class TensorCodec(nn.Module):
    """Runs the two codecs on tensors, and holds their constants on the device.

    Shapes are static and nothing branches on data, so nothing here waits for the device.
    """

    units: Tensor
    origin: Tensor  # of the high-precision features

    def __init__(self, observations: ObservationCodec, actions: ActionCodec) -> None:
        super().__init__()
        self._observations, self._actions = observations, actions
        self.register_buffer("units", torch.tensor(actions.units))
        self.register_buffer("origin", torch.zeros(observations.num_features, dtype=torch.float64))
        # Values are first cast to their space's dtype, as the host's checks do.
        self._dtypes = {
            part: torch.int64 if part.one_hot else torch_dtype(part.space.dtype)
            for part in observations.parts
        }
        for part in observations.parts:
            if part.one_hot:
                entry_of_column = np.repeat(np.arange(part.entries), part.counts)
                table = np.stack([entry_of_column, np.arange(part.width)])
                self.register_buffer(f"columns_{part.columns.start}", torch.tensor(table))
                self.register_buffer(f"shifts_{part.columns.start}", torch.tensor(part.shifts))

    def cells(self, part: ObservationPart, batch: Tensor) -> Tensor:
        """[B, ...] of one leaf as what its columns hold."""
        shifts = self.get_buffer(f"shifts_{part.columns.start}") if part.one_hot else None
        encoded = part.encode(batch.to(self._dtypes[part]), self.origin, shifts)
        if part.one_hot:  # by comparison, as an unchecked index could be out of bounds
            table = self.get_buffer(f"columns_{part.columns.start}")
            encoded = encoded[:, table[0]] == table[1]
        return encoded if part.is_bytes else encoded.float()

    def write(self, observations: object, rows: Tensor) -> None:
        for part in self._observations.parts:
            batch = part.leaf.pick(observations).to(rows.device)
            part.cells(rows, torch.uint8).copy_(self.cells(part, batch))

    def decode(self, samples: Tensor) -> object:
        """The actions that an env gets for these samples."""
        return self._actions.cast(formulas.in_env_units(samples.double(), *self.units), _astype)

    def flat_masks(self, masks: object, count: int) -> Tensor:
        """As `ActionCodec.flat_masks`."""

        def joined(mask: object, rows: int) -> Tensor:
            leaves = self._actions.mask_leaves(mask)
            flags = [torch.as_tensor(leaf, device=self.units.device) for leaf in leaves]
            return torch.cat([leaf.reshape(rows, -1) for leaf in flags], 1) != 0

        def is_batch_or_none(mask: object) -> bool:
            is_batch = isinstance(mask, Tensor) and mask.dim() == 2 and len(mask) == count
            return is_batch or mask is None

        try:
            # A list has each env's mask, or else a [count, options] batch for each part.
            if isinstance(masks, list) and not all(map(is_batch_or_none, masks)):
                per_env = [joined(mask, 1) for mask, _ in zip(masks, range(count), strict=True)]
                flags = torch.cat(per_env)
            else:
                flags = joined(masks, count)
            return flags.reshape(count, self._actions.num_logits)
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise self._actions.bad_mask() from error


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def _astype(tensor: Tensor, dtype: DTypeLike) -> Tensor:
    return tensor.to(torch_dtype(dtype))


def to_host(tree: object) -> Any:
    """The tree with arrays for its tensors. They are copies, as envs on a device reuse theirs."""
    return _map_tree(
        lambda leaf: leaf.numpy(force=True).copy() if isinstance(leaf, Tensor) else leaf, tree
    )


def to_device(tree: object, device: torch.device) -> object:
    return _map_tree(lambda leaf: torch.as_tensor(leaf, device=device), tree)


def _map_tree(function: Callable[[object], object], tree: object) -> object:
    if isinstance(tree, Mapping):
        return {key: _map_tree(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_map_tree(function, value) for value in tree)
    if isinstance(tree, list) or (isinstance(tree, np.ndarray) and tree.dtype == object):
        return [_map_tree(function, value) for value in tree]
    return function(tree)
