"""From the actor's samples to members of the action space, and from masks to rows of flags."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from numpy.typing import NDArray

from vecpg import formulas
from vecpg.envs.checks import BadEnvOutput, length_of
from vecpg.envs.spaces import SUPPORTED, Leaf, choices, leaves, unflatten
from vecpg.errors import InputError

_UNBOUNDED = 1e15  # envs write "no bound" as infinity, or as the largest number of their dtype
_MASK_FAULTS = ValueError, TypeError, LookupError


class ActionCodec:
    """A sample is a row of `size` numbers: an index for each discrete choice, and then the
    continuous numbers in units of their bounds.

    The actor has `outputs`: the `logits` of all choices, which `groups` divides, and then means.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space: Any = space
        found = leaves(space)
        for leaf in found or [Leaf((), space)]:
            if not leaf.is_supported:
                raise InputError(
                    f"the action space {leaf.space} is empty or not supported: vecpg takes "
                    f"{SUPPORTED}. Convert it with a gymnasium.ActionWrapper."
                )
        self._discrete = [leaf for leaf in found if not isinstance(leaf.space, Box)]
        boxes = [leaf for leaf in found if isinstance(leaf.space, Box)]
        units, columns, self.size = [], {}, 0
        for leaf in self._discrete + boxes:
            units.append(_units(leaf.space))
            columns[leaf.path] = slice(self.size, self.size + units[-1].shape[1])
            self.size = columns[leaf.path].stop
        self.parts = [(leaf, columns[leaf.path]) for leaf in found]
        self.units = np.hstack(units)  # rows: centre, radius, low, high
        counts = [count for leaf in self._discrete for count in choices(leaf.space)[0]]
        self.groups, self.logits = np.array(counts, np.int64), int(sum(counts))
        self.outputs = self.logits + self.size - len(self.groups)
        # For each continuous number.
        self.is_bounded = abs(self.units[2:, len(counts) :]).max(0) < _UNBOUNDED
        self.is_one_choice = isinstance(space, Discrete)
        self.rounds = any(leaf.space.dtype.kind != "f" for leaf in boxes)
        self._is_leaf = not found[0].path

    def draw_noise(self, rng: np.random.Generator, noise: NDArray[np.float32]) -> None:
        """Fill `noise` with what an actor turns into samples: uniform for choices, else normal."""
        count = len(self.groups)
        draw = rng.random if count == self.size else rng.standard_normal
        draw(dtype=np.float32, out=noise)
        if 0 < count < self.size:
            noise[..., :count] = rng.random((*noise.shape[:-1], count), np.float32)

    def decode(self, samples: NDArray[np.float32]) -> Any:
        return self.cast(formulas.in_env_units(samples, *self.units))

    def cast(self, rows: NDArray[np.float64]) -> Any:
        """A batch of actions in the space's structure and dtypes, which an env may keep."""
        if self._is_leaf:
            return self._cast(rows, self.space)
        parts = (self._cast(rows[:, columns], leaf.space) for leaf, columns in self.parts)
        return unflatten(self.space, parts)

    def _cast(self, rows: NDArray[np.float64], space: Any) -> NDArray[Any]:
        rows = np.rint(rows) if self.rounds and space.dtype.kind != "f" else rows
        return rows.reshape(len(rows), *space.shape).astype(space.dtype)

    def flat_masks(self, masks: Any, count: int) -> NDArray[np.bool_]:
        """[count, logits] flags. A mask is flat, or nested as the action space is.

        A list or an array has a mask for each env; a dict or a tuple has batches at its leaves.
        """
        try:
            return self._flat_masks(masks, count)
        except _MASK_FAULTS:
            misfit = BadEnvOutput(
                f"a mask that does not have a flag for each of the {self.logits} discrete choices "
                f"in {self.space}"
            )
        is_listed = isinstance(masks, list | np.ndarray) and length_of(masks) == count
        for env, mask in enumerate(masks if is_listed else ()):
            try:
                self._flat_masks([mask], 1)
            except _MASK_FAULTS:
                misfit = BadEnvOutput(f"{misfit}: {reprlib.repr(mask)}")
                misfit.env = env
                break
        raise misfit

    def _flat_masks(self, masks: Any, count: int) -> NDArray[np.bool_]:
        if isinstance(masks, Mapping | tuple):
            flags = self._joined(masks, count)
        elif getattr(masks, "dtype", "O") != "O" or {*map(type, masks)} == {np.ndarray}:
            flags = np.array(list(masks) if getattr(masks, "dtype", 0) == "O" else masks, bool)
        else:
            flags = np.vstack([self._joined(mask, 1) for mask in masks])
        return flags.reshape(count, self.logits)

    def _joined(self, mask: Any, count: int) -> NDArray[np.bool_]:
        if isinstance(mask, Mapping):
            mask = [leaf.pick(mask) for leaf in self._discrete]
        elif mask is None:
            raise ValueError
        elif not isinstance(mask, tuple | list) or np.isscalar(mask[0]):
            return np.asarray(mask, bool).reshape(count, -1)
        return np.hstack([self._joined(part, count) for part in mask if part is not None])

    def first_allowed(self, flags: NDArray[Any] | None, count: int) -> Any:
        """A valid action for each of `count` envs."""
        samples = np.zeros((count, self.size), np.float32)
        if flags is not None:
            for choice, own in enumerate(np.split(flags, self.groups.cumsum()[:-1], 1)):
                samples[:, choice] = own.argmax(1)
        return self.decode(samples)

    def allows_something(self, flags: NDArray[Any]) -> Any:
        """For each row of flags: whether every choice has an option left."""
        return np.logical_or.reduceat(flags > 0, self.groups.cumsum() - self.groups, 1).all(1)


def _units(space: Any) -> NDArray[np.float64]:
    if not isinstance(space, Box):
        counts, first = choices(space)
        return np.array([first, np.ones_like(first), first, first + counts - 1], np.float64)
    low, high = (np.ravel(bound).astype(float) for bound in (space.low, space.high))
    bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
    # An open range is explored from its one bound, or from zero, in steps of about 1.
    anchor = np.where(low > -_UNBOUNDED, low + 1, np.where(high < _UNBOUNDED, high - 1, 0))
    start, stop = np.where(bounded, low, anchor - 1), np.where(bounded, high, anchor + 1)
    return np.array([(start + stop) / 2, (stop - start) / 2, low, high])
