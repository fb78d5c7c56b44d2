"""The rules for what an env may return. Every sampling path applies these, and no others."""

import reprlib
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary

from vecpg.arrays import ArrayT
from vecpg.envs.spaces import GymSpace, Leaf, choices, leaves, unflatten
from vecpg.errors import EnvError

NUMERIC_KINDS = "biuf"  # NumPy's dtype kinds: bool, int, unsigned and float
_FEW = 32  # for so few numbers, Python's min and max are quicker than NumPy's comparisons


class BadEnvOutput(Exception):
    """An env broke a rule. The message completes "env 3 returned ...".

    Whoever knows the env's index turns it into an EnvError. In a batch, `env` is the row.
    """

    env: int | None = None

    def in_env(self, env: int | None) -> EnvError:
        culprit = "the vector env" if env is None else f"env {env}"
        return EnvError(f"{culprit} returned {self}")

    def in_batch_from(self, first: int) -> EnvError:
        """The EnvError for a batch that starts at env `first`."""
        return self.in_env(None if self.env is None else first + self.env)


def checked_reward(reward: object) -> float:
    """The reward as a float, from a number, or from an array or a tensor that holds one."""
    if isinstance(reward, (float, int)):
        return float(reward)
    with suppress(TypeError, ValueError, RuntimeError):
        number = reward.item() if hasattr(reward, "item") else reward
        if hasattr(number, "__float__"):  # float() alone would also accept strings
            return float(number)
    raise BadEnvOutput(f"the reward {reprlib.repr(reward)}. A reward must be one number.")


def checked_column(values: object, count: int, what: str) -> Any:
    """A vector env's rewards or flags, as an array or a tensor of shape (count,)."""
    if (
        type(values) is np.ndarray
        and values.shape == (count,)
        and values.dtype.kind in NUMERIC_KINDS
    ):
        return values
    is_tensor = hasattr(values, "is_cuda")
    column: Any = values if is_tensor else _numeric_array(values)
    if column is not None and column.shape == (count,):
        return column
    if column is None or column.shape != (count, 1):
        got = reprlib.repr(values) if column is None else f"of shape {tuple(column.shape)}"
        raise BadEnvOutput(f"{what} {got}. They must be one number for each of {count} envs.")
    return column[:, 0]


class LeafCheck:
    """Checks that one leaf of an observation has its space's shape and kind of numbers.

    An integer space takes whole numbers that its dtype can hold, and a discrete one only its
    members. A Box's bounds are not enforced, as many envs overstep them.
    """

    def __init__(self, leaf: Leaf) -> None:
        self.leaf, space = leaf, leaf.space
        self._shape, self._dtype = space.shape, space.dtype
        self.is_discrete = not isinstance(space, Box | MultiBinary)
        self._is_lone_box = isinstance(space, Box) and not leaf.path
        self.limits: tuple[np.ndarray | int, np.ndarray | int] | None = None  # for integers
        if self.is_discrete:
            counts, starts = (np.reshape(array, space.shape) for array in choices(space))
            self.limits = starts, starts + counts - 1
            self._members = range(starts.max(), (starts + counts).min())  # of every entry
        elif space.dtype.kind == "b":
            self.limits = 0, 1
        elif space.dtype.kind != "f":
            self.limits = np.iinfo(space.dtype).min, np.iinfo(space.dtype).max

    def one(self, observation: object) -> np.ndarray:
        """This leaf of one env's observation, in the space's dtype."""
        return self.value(self.picked(observation))

    def value(self, value: object) -> np.ndarray:
        """Like `one`, for a value that is already picked from its observation."""
        return self._checked(value, self._shape)

    def batch(self, observations: object, count: int) -> np.ndarray:
        """This leaf of a list of observations, or of a tree of arrays with a row per env."""
        if self._is_lone_box:  # a fast path for the usual case
            try:
                array = np.asarray(observations)
                if array.dtype is self._dtype and array.shape == (count, *self._shape):
                    return array
                observations = array if array.dtype.kind in NUMERIC_KINDS else observations
            except ValueError, TypeError, RuntimeError:
                pass
        try:
            if not self.leaf.path:
                values = observations
            elif isinstance(observations, list):
                values = list(map(self.picked, observations))
            else:
                values = self.picked(observations)
            return self._checked(values, (count, *self._shape))
        except BadEnvOutput as error:
            raise self._first_bad_row(observations, count) or error from None

    def picked(self, observation: object) -> Any:
        """This leaf of an observation, unchecked."""
        try:
            return self.leaf.pick(observation)
        except LookupError, TypeError:
            raise BadEnvOutput(f"an observation that lacks the part {self.leaf.name}") from None

    def _first_bad_row(self, observations: object, count: int) -> BadEnvOutput | None:
        """The error of the first env that fails alone, which names that env."""
        is_list = isinstance(observations, list)
        rows: Any = observations if is_list else self.picked(observations)
        if length_of(rows) != count:
            return None
        for env, row in enumerate(rows):
            try:
                self.value(self.picked(row) if is_list else row)
            except BadEnvOutput as error:
                error.env = env
                return error
        return None

    def _checked(self, values: object, shape: tuple[int, ...]) -> np.ndarray:
        array = _numeric_array(values)
        if array is None:
            raise self._error(f"is {reprlib.repr(values)}, which is no array of numbers")
        if array.shape != shape:
            raise self._error(f"has shape {array.shape}, not {shape}")
        if self.limits and not self._is_surely_inside(array):
            outside = outside_limits(array, *self.limits, array.dtype.kind == "f")
            if np.count_nonzero(outside):
                low, high = (np.broadcast_to(end, shape)[outside].flat[0] for end in self.limits)
                value = float(array[outside].flat[0])
                raise self._error(f"holds {value:.7g}, not a whole number from {low} to {high}")
        return array if array.dtype == self._dtype else array.astype(self._dtype)

    def _is_surely_inside(self, array: np.ndarray) -> bool:
        """A quick test of the limits, which settles the usual cases."""
        if not self.is_discrete:
            return np.can_cast(array.dtype, self._dtype)
        if array.ndim != 1 or not 0 < len(array) <= _FEW or array.dtype.kind != "i":
            return False
        numbers = array.tolist()
        return min(numbers) in self._members and max(numbers) in self._members

    def _error(self, problem: str) -> BadEnvOutput:
        part = f" whose part {self.leaf.name}" if self.leaf.path else " that"
        space = self.leaf.space
        if isinstance(space, Box) and len(str(space)) > 80:  # its bounds are whole arrays
            space = f"a Box of shape {space.shape} and dtype {space.dtype}"
        return BadEnvOutput(f"an observation{part} does not fit {space}: it {problem}")


def outside_limits(
    values: ArrayT, low: ArrayT | int, high: ArrayT | int, may_be_fractions: bool
) -> ArrayT:
    """Flags for the entries that are not whole numbers from `low` to `high`."""
    outside = (values < low) | (values > high)
    return outside | (values.round() != values) if may_be_fractions else outside


class ObservationCheck:
    """Checks one env's observation, and returns it in dtypes that gymnasium can stack exactly."""

    def __init__(self, space: GymSpace) -> None:
        self._space, self._leaves = space, leaves(space)
        self._checks = [LeafCheck(leaf) if leaf.is_supported else None for leaf in self._leaves]
        # For the fast paths: a lone Box or a lone Discrete.
        self._dtype = space.dtype if isinstance(space, Box) else None
        self._shape = space.shape
        self._ints = range(0)
        if isinstance(space, Discrete) and space.dtype == np.int64:
            self._ints = range(int(space.start), int(space.start + space.n))

    def __call__(self, observation: Any) -> object:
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


def _numeric_array(values: object) -> np.ndarray | None:
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":  # such as a row of a table with columns of several types
            array = np.array(array.tolist())
    except ValueError, TypeError, RuntimeError:
        return None
    return array if array.dtype.kind in NUMERIC_KINDS else None
