"""From observations to the rows that a buffer stores and the networks read."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from numpy.typing import ArrayLike, NDArray

from vecpg.arrays import Array, ArrayT
from vecpg.envs.checks import BadEnvOutput, LeafCheck
from vecpg.envs.infos import MASK_KEY
from vecpg.envs.spaces import SUPPORTED, Leaf, choices, leaves
from vecpg.errors import InputError

Rows = NDArray[np.float32]
Origin = NDArray[np.float64]

_MIN_IMAGE_SIDE = 16  # a smaller grid is read better, and far faster, as a vector


def image_axes(space: Space[object]) -> tuple[int, int] | None:
    """The axes of an image's height and width; None if the space is not of images.

    The other axes, colours and stacked frames, all become channels.
    """
    if not isinstance(space, Box) or not 2 <= len(shape := space.shape) <= 4:
        return None
    if len(shape) == 2 and space.dtype != np.uint8:  # more likely a table
        return None
    channels_last = len(shape) > 2 and shape[-2] != shape[-1]
    channels_last = channels_last and (shape[-3] == shape[-2] or shape[-1] < shape[-3])
    height = len(shape) - 2 - channels_last
    return (height, height + 1) if min(shape[height : height + 2]) >= _MIN_IMAGE_SIDE else None


class ObservationPart:
    """One leaf of the observation, and its columns in a row."""

    def __init__(self, leaf: Leaf, for_actor: bool, for_critic: bool) -> None:
        self.leaf, self.space = leaf, leaf.space
        self.for_actor, self.for_critic = for_actor, for_critic
        self.image_axes = image_axes(self.space)
        self.is_bytes = bool(self.image_axes) and self.space.dtype == np.uint8
        self.one_hot = isinstance(self.space, Discrete | MultiDiscrete)
        self.entries = self.width = math.prod(self.space.shape)  # `width` counts columns
        self.shifts: np.ndarray | None = None  # from a discrete value to its one-hot column
        if self.one_hot:
            self.counts, self.starts = choices(self.space)
            self.offsets = self.counts.cumsum() - self.counts
            self.width = int(self.counts.sum())
            self.shifts = self.offsets - self.starts
        elif self.is_bytes:
            self.width = math.ceil(self.entries / 4)
        self.columns = slice(0)  # until the codec places it
        self.check = LeafCheck(leaf)
        # Whether float32 would round its values, which are then stored as distances from an origin.
        is_vector = isinstance(self.space, Box) and not self.image_axes
        self.is_high_precision = is_vector and not np.can_cast(self.space.dtype, np.float32)

    def cells(self, rows: Any, uint8: object = np.uint8) -> Any:
        """This part of some rows, as a view. For tensors, pass torch's `uint8`."""
        cells = rows[..., self.columns]
        return cells.view(uint8)[..., : self.entries] if self.is_bytes else cells

    def encode(self, values: ArrayT, origin: ArrayT | None, shifts: ArrayT | None) -> ArrayT:
        """The [B, entries] numbers to store for a batch of this leaf, in NumPy or in torch.

        For a one-hot part they are the columns that hold a 1. `shifts` is this part's, or a copy
        of it on the device of `values`.
        """
        values = values.reshape(-1, self.entries)
        if shifts is not None:
            return values + shifts
        if self.is_high_precision and origin is not None:
            return values - origin[self.columns]
        return values


class ObservationCodec:
    """The layout of a row of `size` float32 numbers:

        actor's alone | both networks' | time left | critic's alone | mask | memory | images
        ------------------------ features -------------------------

    A Box is flattened and a discrete value is one-hot. Images of uint8 keep their bytes, four to
    a column, so only the first `float_columns` can be read as floats. Features that float32 would
    round, the `high_precision` ones, are stored as distances from an origin.
    """

    def __init__(
        self,
        space: Space[object],
        time_limit: int | None = None,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
        mask_size: int = 0,
        state_size: int = 0,
    ) -> None:
        self.space: Any = space
        self.time_limit = time_limit
        self.size = 0
        self.parts = observation_parts(space, actor_keys, critic_keys, mask_size > 0)
        self.actor_parts = [part for part in self.parts if part.for_actor]
        self.images = [part for part in self.parts if part.image_axes]
        vectors = [part for part in self.parts if not part.image_axes]

        self._place([part for part in vectors if not part.for_critic])
        critic_start = self.size
        self._place([part for part in vectors if part.for_actor and part.for_critic])
        self.time = self._take(0 if time_limit is None else 1)
        self.actor = slice(0, self.size)
        self._place([part for part in vectors if not part.for_actor])
        self.critic = slice(critic_start, self.size)
        self.num_features = self.size
        self.mask, self.state = self._take(mask_size), self._take(state_size)
        self.mask_size, self.state_size = mask_size, state_size
        self._place([part for part in self.images if not part.is_bytes])
        self.float_columns = self.size
        self._place([part for part in self.images if part.is_bytes])

        self.normalised = np.zeros(self.num_features, bool)  # one-hot features stay as they are
        self.high_precision = np.zeros(self.num_features, bool)
        self.normalised[self.time] = True
        for part in vectors:
            self.normalised[part.columns] = isinstance(part.space, Box)
            self.high_precision[part.columns] = part.is_high_precision
        self.has_high_precision = bool(self.high_precision.any())
        used = {part.leaf.path for part in self.parts}
        self.unused = [
            LeafCheck(leaf) for leaf in leaves(space) if leaf.is_supported and leaf.path not in used
        ]
        # Equal for codecs whose rows can stand in for each other.
        self.signature = (
            self.size,
            self.float_columns,
            self.mask,
            self.state,
            self.actor,
            self.critic,
        )
        # Whether a row is one observation of floats as it is, which is worth a short cut.
        self._is_plain = isinstance(space, Box) and space.shape == (self.size,)

    def _take(self, width: int) -> slice:
        """Append `width` columns to the row."""
        self.size += width
        return slice(self.size - width, self.size)

    def _place(self, parts: list[ObservationPart]) -> None:
        for part in parts:
            part.columns = self._take(part.width)

    def reads(self, space: Space[object], parts: list[ObservationPart] | None = None) -> bool:
        """Whether observations of `space` have these parts. Only a vector may have other bounds."""
        leaf_spaces = {leaf.path: leaf.space for leaf in leaves(space)}

        def matches(part: ObservationPart) -> bool:
            actual = leaf_spaces.get(part.leaf.path)
            if isinstance(part.space, Box) and not part.image_axes:
                return isinstance(actual, Box) and part.space.shape == actual.shape
            return bool(part.space == actual)

        return all(map(matches, parts or self.parts))

    def write(
        self,
        batch: object,
        rows: Rows,
        origin: Origin | None,
        parts: list[ObservationPart] | None = None,
    ) -> None:
        """Check observations and encode them into `rows`, or raise a `BadEnvOutput`.

        `batch` is a list of observations, or one tree of arrays that have a row per env.
        """
        count = len(rows)
        if not count:
            return
        if self._is_plain and (origin is None or not self.has_high_precision):
            rows[...] = self.parts[0].check.batch(batch, count)
            return
        for part in parts or self.parts:
            encoded = part.encode(part.check.batch(batch, count), origin, part.shifts)
            cells = part.cells(rows)
            if part.one_hot:
                cells[...] = 0
                cells[_row_indices(count), encoded] = 1
            else:
                cells[...] = encoded

    def check_unused(self, batch: object, count: int) -> None:
        """Check the parts that no network sees, as gymnasium's vector envs stack those too."""
        for check in self.unused:
            check.batch(batch, count)

    def write_time(
        self,
        steps_left: ArrayLike | Array | None,
        rows: Array,
        minimum: Callable[..., Any] = np.minimum,
    ) -> None:
        """Write the fraction of the time limit that is left. Tensors need their own `minimum`."""
        if self.time_limit is not None:
            if steps_left is None:
                raise InputError(
                    "this policy was trained with finite-horizon and observes the time: pass "
                    f"steps_left=, which is {self.time_limit} at the start of a training episode"
                )
            rows[:, self.time.start] = minimum(steps_left, self.time_limit) / self.time_limit

    def encode(
        self,
        batch: object,
        count: int,
        origin: Origin | None,
        steps_left: ArrayLike | None = None,
        parts: list[ObservationPart] | None = None,
    ) -> Rows:
        """New rows for observations that a user passed in."""
        rows = np.zeros((count, self.size), np.float32)
        try:
            self.write(batch, rows, origin, parts)
        except BadEnvOutput as error:
            raise InputError(f"got {error}") from None
        self.write_time(steps_left, rows)
        return rows

    def are_finite(self, rows: ArrayT) -> ArrayT:
        """A flag for each row."""
        floats = rows[..., : self.float_columns]
        finite = np.isfinite(floats) if isinstance(floats, np.ndarray) else floats.isfinite()
        return finite.all(-1)


@lru_cache(maxsize=8)
def _row_indices(count: int) -> np.ndarray:
    return np.arange(count)[:, None]


def observation_parts(
    space: Space[object],
    actor_keys: Sequence[str] | None,
    critic_keys: Sequence[str] | None,
    masked: bool,
) -> list[ObservationPart]:
    """The leaves that the actor or the critic reads: by default all but an action mask."""
    all_leaves = leaves(space)
    usable = [leaf for leaf in all_leaves if leaf.is_supported]
    if not usable:
        raise InputError(
            f"the observation space {space} is empty or not supported: vecpg takes {SUPPORTED}. "
            "Convert it with a gymnasium.ObservationWrapper."
        )
    default = [leaf for leaf in usable if not masked or leaf.path[:1] != (MASK_KEY,)] or usable
    unsupported = [leaf for leaf in all_leaves if not leaf.is_supported]

    def leaf_names(option: str, keys: Sequence[str] | None, without_keys: list[Leaf]) -> set[str]:
        chosen = [] if keys else without_keys
        for key in keys or ():
            below = [leaf for leaf in all_leaves if f"{leaf.name}.".startswith(f"{key}.")]
            if not below:
                names = " ".join(leaf.name for leaf in all_leaves)
                raise InputError(
                    f"{option} names {key}, but the observation's keys are: "
                    + (names or "none, as it is no Dict or Tuple")
                )
            chosen += below
        for leaf in chosen:
            if not leaf.is_supported:
                raise InputError(
                    f"vecpg cannot learn from the observation's part {leaf.name}, a "
                    f"{type(leaf.space).__name__}. Leave it out with {option} "
                    + " ".join(other.name for other in default)
                )
        return {leaf.name for leaf in chosen}

    # An unsupported leaf is skipped for the critic, but hidden from the actor only on request.
    actor = leaf_names("--actor-keys", actor_keys, default + unsupported)
    critic = leaf_names("--critic-keys", critic_keys, default)
    return [
        ObservationPart(leaf, leaf.name in actor, leaf.name in critic)
        for leaf in usable
        if leaf.name in actor | critic
    ]
