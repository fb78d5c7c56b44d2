"""From observations to the rows that a buffer stores and the networks read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from numpy.typing import NDArray

from vecpg.envs.checks import BadEnvOutput, LeafCheck
from vecpg.envs.infos import MASK_KEY
from vecpg.envs.spaces import SUPPORTED, Leaf, choices, leaves
from vecpg.errors import InputError

Rows = NDArray[np.float32]
Origin = NDArray[np.float64]

_MIN_IMAGE_SIDE = 16  # a smaller grid is read better, and far faster, as a vector


def image_axes(space: Any) -> tuple[int, int] | None:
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
        self.entries = self.width = math.prod(self.space.shape)
        if self.one_hot:
            self.counts, self.starts = choices(self.space)
            self.offsets, self.width = self.counts.cumsum() - self.counts, int(self.counts.sum())
            self._shifts = self.offsets - self.starts  # from a value to its column
        elif self.is_bytes:
            self.width = -(-self.entries // 4)
        self.columns, self.check = slice(0), LeafCheck(leaf)
        # Whether float32 would round its values, which are then stored as distances from an origin.
        is_vector = isinstance(self.space, Box) and not self.image_axes
        self.is_high_precision = is_vector and not np.can_cast(self.space.dtype, np.float32)

    def cells(self, rows: Any, uint8: Any = np.uint8) -> Any:
        """This part of some rows, as a view."""
        own = rows[..., self.columns]
        return own.view(uint8)[..., : self.entries] if self.is_bytes else own

    def write(self, batch: Any, rows: Rows, origin: Origin | None) -> None:
        cells, count = self.cells(rows), len(rows)
        values = self.check.batch(batch, count).reshape(count, self.entries)
        if self.one_hot:
            cells[...] = 0
            cells[np.arange(count)[:, None], values + self._shifts] = 1
        elif self.is_high_precision and origin is not None:
            cells[...] = values - origin[self.columns]
        else:
            cells[...] = values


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
        space: Space[Any],
        time_limit: int | None = None,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
        mask_size: int = 0,
        state_size: int = 0,
    ) -> None:
        self.space: Any = space
        self.time_limit, self.size = time_limit, 0
        self.parts = observation_parts(space, actor_keys, critic_keys, mask_size > 0)
        self.actor_parts = [part for part in self.parts if part.for_actor]
        self.images = [part for part in self.parts if part.image_axes]
        vectors = [part for part in self.parts if not part.image_axes]

        self._place([part for part in vectors if not part.for_critic])
        critic_start = self.size
        self._place([part for part in vectors if part.for_actor and part.for_critic])
        self.time = self._take(time_limit is not None)
        self.actor = slice(0, self.size)
        self._place([part for part in vectors if not part.for_actor])
        self.features, self.critic = self.size, slice(critic_start, self.size)
        self.mask, self.state = self._take(mask_size), self._take(state_size)
        self.mask_size, self.state_size = mask_size, state_size
        self._place([part for part in self.images if not part.is_bytes])
        self.float_columns = self.size
        self._place([part for part in self.images if part.is_bytes])

        self.normalised = np.zeros(self.features, bool)  # one-hot features stay as they are
        self.high_precision = np.zeros(self.features, bool)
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
        self.size += width
        return slice(self.size - width, self.size)

    def _place(self, parts: list[ObservationPart]) -> None:
        for part in parts:
            part.columns = self._take(part.width)

    def reads(self, space: Space[Any], parts: list[ObservationPart] | None = None) -> bool:
        """Whether observations of `space` have these parts. Only a vector may have other bounds."""
        theirs = {leaf.path: leaf.space for leaf in leaves(space)}

        def fits(own: Any, other: Any) -> bool:
            if isinstance(own, Box) and not image_axes(own):
                return isinstance(other, Box) and own.shape == other.shape
            return bool(own == other)

        return all(fits(part.space, theirs.get(part.leaf.path)) for part in parts or self.parts)

    def write(
        self,
        batch: Any,
        rows: Rows,
        origin: Origin | None,
        parts: list[ObservationPart] | None = None,
    ) -> None:
        """Encode the envs' own observations into `rows`, or raise a `BadEnvOutput`.

        `batch` is a list of observations, or one tree of arrays that have a row per env.
        """
        if not len(rows):
            return
        if self._is_plain and (origin is None or not self.has_high_precision):
            rows[...] = self.parts[0].check.batch(batch, len(rows))
            return
        for part in parts or self.parts:
            part.write(batch, rows, origin)

    def check_unused(self, batch: Any, count: int) -> None:
        """Gymnasium's vector envs stack the parts that no network sees too, so those must fit."""
        for check in self.unused:
            check.batch(batch, count)

    def write_time(self, steps_left: Any, rows: Rows) -> None:
        if self.time_limit is not None:
            if steps_left is None:
                raise InputError(
                    "this policy was trained with finite-horizon and observes the time: pass "
                    f"steps_left=, which is {self.time_limit} at the start of a training episode"
                )
            rows[:, self.time.start] = np.minimum(steps_left, self.time_limit) / self.time_limit

    def encode(
        self,
        batch: Any,
        count: int,
        origin: Origin | None,
        steps_left: Any = None,
        parts: Any = None,
    ) -> Rows:
        """New rows for observations that a user passed in."""
        rows = np.zeros((count, self.size), np.float32)
        try:
            self.write(batch, rows, origin, parts)
        except BadEnvOutput as misfit:
            raise InputError(f"got {misfit}") from None
        self.write_time(steps_left, rows)
        return rows

    def are_finite(self, rows: Rows) -> Any:
        return np.isfinite(rows[..., : self.float_columns]).all(-1)


def observation_parts(
    space: Space[Any],
    actor_keys: Sequence[str] | None,
    critic_keys: Sequence[str] | None,
    masked: bool,
) -> list[ObservationPart]:
    found = leaves(space)
    usable = [leaf for leaf in found if leaf.is_supported]
    unmasked = [leaf for leaf in usable if not masked or leaf.path[:1] != (MASK_KEY,)] or usable
    if not usable:
        raise InputError(
            f"the observation space {space} is empty or not supported: vecpg takes {SUPPORTED}. "
            "Convert it with a gymnasium.ObservationWrapper."
        )

    def named(option: str, keys: Sequence[str] | None) -> set[str]:
        chosen = [] if keys else unmasked + [own for own in found if not own.is_supported]
        for key in keys or ():
            below = [leaf for leaf in found if f"{leaf.name}.".startswith(f"{key}.")]
            if not below:
                names = " ".join(leaf.name for leaf in found) or "none, as it is no Dict or Tuple"
                raise InputError(f"{option} names {key}, but the observation's keys are: {names}")
            chosen += below
        # The critic's default is all that can be learned from; the actor's leaves nothing out.
        if keys or option == "--actor-keys":
            for leaf in (own for own in chosen if not own.is_supported):
                raise InputError(
                    f"vecpg cannot learn from the observation's part {leaf.name}, a "
                    f"{type(leaf.space).__name__}. Leave it out with {option} "
                    + " ".join(own.name for own in unmasked)
                )
        return {leaf.name for leaf in chosen}

    actor, critic = named("--actor-keys", actor_keys), named("--critic-keys", critic_keys)
    return [
        ObservationPart(leaf, leaf.name in actor, leaf.name in critic)
        for leaf in usable
        if leaf.name in actor | critic
    ]
