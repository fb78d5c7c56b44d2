"""From the actor's samples to members of the action space, and from masks to rows of flags."""

import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from numpy.typing import NDArray

from vecpg import formulas
from vecpg.arrays import ArrayT
from vecpg.envs.checks import BadEnvOutput, length_of
from vecpg.envs.spaces import SUPPORTED, Leaf, choices, leaves, unflatten
from vecpg.errors import InputError

_UNBOUNDED = 1e15  # envs write "no bound" as infinity, or as the largest number of their dtype
_MASK_ERRORS = ValueError, TypeError, LookupError


class ActionCodec:
    """Converts the actor's samples to actions, and masks to rows of flags.

    A sample is a row of `size` numbers: an index for each discrete choice, and then the continuous
    numbers in units of their bounds. The actor has `num_outputs`: first `num_logits` logits, which
    `choice_sizes` divides among the choices, and then the means.
    """

    def __init__(self, space: Space[object]) -> None:
        self.space: Any = space
        all_leaves = leaves(space)
        for leaf in all_leaves or [Leaf((), space)]:
            if not leaf.is_supported:
                raise InputError(
                    f"the action space {leaf.space} is empty or not supported: vecpg takes "
                    f"{SUPPORTED}. Convert it with a gymnasium.ActionWrapper."
                )
        self._discrete = [leaf for leaf in all_leaves if not isinstance(leaf.space, Box)]
        boxes = [leaf for leaf in all_leaves if isinstance(leaf.space, Box)]
        units, columns = [], {}
        self.size = 0
        for leaf in self._discrete + boxes:
            units.append(_units(leaf))
            columns[leaf.path] = slice(self.size, self.size + units[-1].shape[1])
            self.size = columns[leaf.path].stop
        self.parts = [(leaf, columns[leaf.path]) for leaf in all_leaves]
        self.units = np.hstack(units)  # rows: centre, radius, low, high
        counts = [count for leaf in self._discrete for count in choices(leaf.space)[0]]
        self.choice_sizes = np.array(counts, np.int64)
        self.num_logits = int(sum(counts))
        self.num_outputs = self.num_logits + self.size - len(self.choice_sizes)
        _, _, low, high = self.units[:, len(counts) :]  # of each continuous number
        self.is_bounded = np.maximum(abs(low), abs(high)) < _UNBOUNDED
        self.is_one_choice = isinstance(space, Discrete)
        self.rounds = any(leaf.space.dtype.kind != "f" for leaf in boxes)  # has a Box of integers
        self._is_leaf = not all_leaves[0].path

    def draw_noise(self, rng: np.random.Generator, noise: NDArray[np.float32]) -> None:
        """Fill `noise` with what an actor turns into samples: uniform for choices, else normal."""
        count = len(self.choice_sizes)
        draw = rng.random if count == self.size else rng.standard_normal
        draw(dtype=np.float32, out=noise)
        if 0 < count < self.size:
            noise[..., :count] = rng.random((*noise.shape[:-1], count), np.float32)

    def decode(self, samples: NDArray[np.float32]) -> Any:
        """The actions that an env gets for these samples."""
        return self.cast(formulas.in_env_units(samples, *self.units))

    def cast(self, rows: ArrayT, astype: Callable[..., Any] = np.ndarray.astype) -> object:
        """Rows in the env's units as a batch in the space's structure and dtypes.

        The result is a copy, which an env may keep. Tensors need their own `astype`.
        """
        if self._is_leaf:
            return self._cast(rows, self.space, astype)
        parts = (self._cast(rows[:, columns], leaf.space, astype) for leaf, columns in self.parts)
        return unflatten(self.space, parts)

    def caster(self, rows: NDArray[np.float64]) -> Callable[[], object]:
        """`cast` bound to an array that each step fills again. Mostly that is one NumPy call."""
        if self._is_leaf and not self.rounds:
            return partial(rows.reshape(-1, *self.space.shape).astype, self.space.dtype)
        return partial(self.cast, rows)

    def _cast(self, rows: ArrayT, space: Any, astype: Callable[..., ArrayT]) -> ArrayT:
        rows = rows.round() if self.rounds and space.dtype.kind != "f" else rows
        return astype(rows.reshape(-1, *space.shape), space.dtype)

    def flat_masks(self, masks: Any, count: int) -> NDArray[np.bool_]:
        """[count, logits] flags. A mask is flat, or nested as the action space is.

        An array, or a list of `count`, has a mask for each env. A dict, a tuple or another list has
        batches at its leaves.
        """
        try:
            return self._flat_masks(masks, count)
        except _MASK_ERRORS:
            error = self.bad_mask()
        is_listed = isinstance(masks, list | np.ndarray) and length_of(masks) == count
        for env, mask in enumerate(masks if is_listed else ()):
            try:
                self._flat_masks([mask], 1)
            except _MASK_ERRORS:
                error = BadEnvOutput(f"{error}: {reprlib.repr(mask)}")
                error.env = env
                break
        raise error

    def bad_mask(self) -> BadEnvOutput:
        return BadEnvOutput(
            f"a mask that does not have a flag for each of the {self.num_logits} discrete choices "
            f"in {self.space}"
        )

    def _flat_masks(self, masks: Any, count: int) -> NDArray[np.bool_]:
        if isinstance(masks, (tuple, Mapping)) or (isinstance(masks, list) and len(masks) != count):
            flags = self._joined(masks, count)
        elif getattr(masks, "dtype", "O") != "O":  # one array of numbers
            flags = np.array(masks, bool)
        elif {*map(type, masks)} == {np.ndarray}:  # a flat array for each env
            flags = np.array(list(masks), bool)
        else:
            flags = np.vstack([self._joined(mask, 1) for mask in masks])
        return flags.reshape(count, self.num_logits)

    def _joined(self, mask: object, count: int) -> NDArray[np.bool_]:
        flags = [np.asarray(leaf, bool).reshape(count, -1) for leaf in self.mask_leaves(mask)]
        return flags[0] if len(flags) == 1 else np.hstack(flags)

    def mask_leaves(self, mask: object) -> list[object]:
        """The flat pieces of a nested mask, in the order of the logits. A Box's may be None."""
        if mask is None:
            raise ValueError
        if isinstance(mask, Mapping):
            mask = [leaf.pick(mask) for leaf in self._discrete]
        elif not isinstance(mask, tuple | list) or np.isscalar(mask[0]):
            return [mask]
        return [leaf for part in mask if part is not None for leaf in self.mask_leaves(part)]

    def first_allowed(self, flags: np.ndarray | None, count: int) -> object:
        """A valid action for each of `count` envs."""
        samples = np.zeros((count, self.size), np.float32)
        if flags is not None:
            for choice, allowed in enumerate(np.split(flags, self.choice_sizes.cumsum()[:-1], 1)):
                samples[:, choice] = allowed.argmax(1)
        return self.decode(samples)

    def allows_something(self, flags: np.ndarray) -> np.ndarray:
        """For each row of flags: whether every choice has an option left."""
        has_option = np.logical_or.reduceat(
            flags > 0, self.choice_sizes.cumsum() - self.choice_sizes, 1
        )
        return np.logical_and.reduce(has_option, 1)


def _units(leaf: Leaf) -> NDArray[np.float64]:
    """The centre, the radius, and the lower and upper bound of each entry, as four rows."""
    space = leaf.space
    if not isinstance(space, Box):
        counts, first = choices(space)
        return np.array([first, np.ones_like(first), first, first + counts - 1], np.float64)
    low, high = (np.ravel(bound).astype(float) for bound in (space.low, space.high))
    bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
    # An open range is explored from its one bound, or from zero, in steps of about 1.
    anchor = np.where(low > -_UNBOUNDED, low + 1, np.where(high < _UNBOUNDED, high - 1, 0))
    start, stop = np.where(bounded, low, anchor - 1), np.where(bounded, high, anchor + 1)
    return np.array([(start + stop) / 2, (stop - start) / 2, low, high])
