"""The rules for what an env may return. Every sampling path applies these, and no others."""

import reprlib
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary
from numpy.typing import NDArray

from vecpg.envs.spaces import Leaf, choices, leaves, unflatten
from vecpg.errors import EnvError

_NUMBERS = "biuf"  # NumPy's kinds of dtype


class BadEnvOutput(Exception):
    """Its text completes "env 3 returned ...". In a batch, `env` is the one at fault."""

    env: int | None = None

    def in_env(self, env: int | None) -> EnvError:
        return EnvError(f"{'the vector env' if env is None else f'env {env}'} returned {self}")

    def in_batch_from(self, first: int) -> EnvError:
        """For a batch that starts at env `first`."""
        return self.in_env(None if self.env is None else first + self.env)


def checked_reward(reward: Any) -> float:
    """A number, or an array or a tensor that holds one."""
    if isinstance(reward, float | int):
        return float(reward)
    with suppress(TypeError, ValueError, RuntimeError):
        number = reward.item() if hasattr(reward, "item") else reward
        if hasattr(number, "__float__"):  # which text lacks
            return float(number)
    raise BadEnvOutput(f"the reward {reprlib.repr(reward)}. A reward must be one number.")


def checked_column(values: Any, count: int, what: str) -> Any:
    """A vector env's rewards or flags, as an array or a tensor of shape (count,)."""
    if type(values) is np.ndarray and values.shape == (count,) and values.dtype.kind in _NUMBERS:
        return values
    column = values if hasattr(values, "is_cuda") else _numbers(values)
    if column is not None and column.shape == (count,):
        return column
    if column is None or column.shape != (count, 1):
        got = reprlib.repr(values) if column is None else f"of shape {tuple(column.shape)}"
        raise BadEnvOutput(f"{what} {got}. They must be one number for each of {count} envs.")
    return column[:, 0]


class LeafCheck:
    """One leaf of an observation must have its space's shape, and numbers of the space's kind.

    An integer space takes whole numbers that its dtype can hold, and a discrete one only its
    members. A Box's bounds are not enforced, as many envs overstep them.
    """

    def __init__(self, leaf: Leaf) -> None:
        self.leaf, space = leaf, leaf.space
        self._shape, self._dtype = space.shape, space.dtype
        self.is_discrete = not isinstance(space, Box | MultiBinary)
        self._is_whole_box = isinstance(space, Box) and not leaf.path
        self.limits: tuple[Any, Any] | None = None  # of whole numbers
        if self.is_discrete:
            counts, starts = (np.reshape(numbers, space.shape) for numbers in choices(space))
            self.limits = starts, starts + counts - 1
        elif space.dtype.kind == "b":
            self.limits = 0, 1
        elif space.dtype.kind != "f":
            self.limits = np.iinfo(space.dtype).min, np.iinfo(space.dtype).max

    def one(self, observation: Any) -> NDArray[Any]:
        """This leaf of one env's observation, in the space's dtype."""
        return self.value(self.picked(observation))

    def value(self, value: Any) -> NDArray[Any]:
        return self._checked(value, self._shape)

    def batch(self, observations: Any, count: int) -> NDArray[Any]:
        """The same from a list of observations, or from a tree of arrays with a row per env."""
        if self._is_whole_box:  # the usual case, which passes at a glance
            try:
                array = np.asarray(observations)
                if array.dtype is self._dtype and array.shape == (count, *self._shape):
                    return array
                observations = array if array.dtype.kind in _NUMBERS else observations
            except (ValueError, TypeError, RuntimeError):
                pass
        is_listed = isinstance(observations, list)
        try:
            values = observations
            if self.leaf.path:
                values = list(map(self.picked, values)) if is_listed else self.picked(values)
            return self._checked(values, (count, *self._shape))
        except BadEnvOutput as misfit:
            if not is_listed:
                observations = self.picked(observations)
            if length_of(observations) == count:
                self._find_culprit(observations, is_listed)
            raise misfit from None

    def _find_culprit(self, values: Any, is_listed: bool) -> None:
        for env, value in enumerate(values):
            try:
                self.value(self.picked(value) if is_listed else value)
            except BadEnvOutput as misfit:
                misfit.env = env
                raise misfit from None

    def picked(self, observation: Any) -> Any:
        try:
            return self.leaf.pick(observation)
        except (LookupError, TypeError):
            raise BadEnvOutput(f"an observation that lacks the part {self.leaf.name}") from None

    def _checked(self, values: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        array = _numbers(values)
        if array is None:
            raise self._misfit(f"is {reprlib.repr(values)}, which is no array of numbers")
        if array.shape != shape:
            raise self._misfit(f"has shape {array.shape}, not {shape}")
        if self.limits and (self.is_discrete or not np.can_cast(array.dtype, self._dtype)):
            outside = outside_limits(array, *self.limits, array.dtype.kind == "f")
            if np.count_nonzero(outside):
                low, high = (np.broadcast_to(end, shape)[outside].flat[0] for end in self.limits)
                value = float(array[outside].flat[0])
                raise self._misfit(f"holds {value:.7g}, not a whole number from {low} to {high}")
        return array if array.dtype == self._dtype else array.astype(self._dtype)

    def _misfit(self, fault: str) -> BadEnvOutput:
        part = f" whose part {self.leaf.name}" if self.leaf.path else " that"
        space = self.leaf.space
        if isinstance(space, Box) and len(str(space)) > 80:  # its bounds are whole arrays
            space = f"a Box of shape {space.shape} and dtype {space.dtype}"
        return BadEnvOutput(f"an observation{part} does not fit {space}: it {fault}")


def outside_limits(values: Any, low: Any, high: Any, may_be_fractions: bool) -> Any:
    """For an array or a tensor: the entries that are no whole numbers within the limits."""
    outside = (values < low) | (values > high)
    return outside | (values.round() != values) if may_be_fractions else outside


class ObservationCheck:
    """Called on one env's observation, it returns one that loses nothing when it is stacked."""

    def __init__(self, space: Any) -> None:
        self._space, self._leaves = space, leaves(space)
        self._checks = [LeafCheck(leaf) if leaf.is_supported else None for leaf in self._leaves]
        # The usual observations, which pass at a glance.
        is_int = isinstance(space, Discrete) and space.dtype == np.int64
        self._ints = range(int(space.start), int(space.start + space.n)) if is_int else range(0)
        self._dtype, self._shape = space.dtype if isinstance(space, Box) else None, space.shape

    def __call__(self, observation: Any) -> Any:
        if type(observation) is np.ndarray:
            if observation.dtype is self._dtype and observation.shape == self._shape:
                return observation
        elif type(observation) in (int, np.int64) and int(observation) in self._ints:
            return observation
        values = [
            check.one(observation) if check else leaf.pick(observation)
            for leaf, check in zip(self._leaves, self._checks, strict=True)
        ]
        return unflatten(self._space, iter(values))


def length_of(batch: Any) -> int | None:
    try:
        return len(batch)
    except TypeError:
        return None


def _numbers(values: Any) -> NDArray[Any] | None:
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":  # such as a row of a table with columns of several types
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in _NUMBERS else None
