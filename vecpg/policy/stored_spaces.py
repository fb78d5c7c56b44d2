"""Spaces in a policy's file: writing them, reading them, and comparing them with an env's."""

import math

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from vecpg.envs.observations import image_axes
from vecpg.envs.spaces import Leaf
from vecpg.system.files import JsonObject, require_valid

_FIELDS = {
    spaces.Box: ("low", "high"),
    spaces.Discrete: ("n", "start"),
    spaces.MultiDiscrete: ("nvec", "start"),
    spaces.MultiBinary: ("n",),
}


def describe_space(space: Space[object], name: str, arrays: dict[str, np.ndarray]) -> JsonObject:
    """The space's structure as JSON. Its bounds and sizes are added to `arrays`, under `name`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        subspaces = space.values() if isinstance(space, spaces.Dict) else space.spaces
        branches = [describe_space(sub, f"{name}/{i}", arrays) for i, sub in enumerate(subspaces)]
        return {"kind": "Tuple" if keys is None else "Dict", "keys": keys, "branches": branches}
    for kind, fields in _FIELDS.items():
        if isinstance(space, kind):
            arrays |= {f"{name}/{field}": np.asarray(getattr(space, field)) for field in fields}
            return {"kind": kind.__name__, "arrays": [f"{name}/{field}" for field in fields]}
    return {"kind": "unused"}


def read_space(description: JsonObject, arrays: dict[str, np.ndarray]) -> Space[object]:
    """The inverse of `describe_space`.

    It removes the arrays that it reads, so that a small file cannot describe a huge space by naming
    one array many times.
    """
    branches = [read_space(branch, arrays) for branch in description.get("branches", ())]
    fields = [arrays.pop(name) for name in description.get("arrays", ())]
    dtype_kinds = "biuf" if description["kind"] == "Box" else "iu"
    require_valid(all(array.dtype.kind in dtype_kinds for array in fields), "a space")
    match description["kind"], fields:
        case "Dict", []:
            space = spaces.Dict(list(zip(description["keys"], branches, strict=True)))
            require_valid(len(space) == len(branches), "a space's keys")
            return space
        case "Tuple", []:
            return spaces.Tuple(branches)
        case "Box", [low, high]:
            return spaces.Box(low, high, dtype=low.dtype)
        case "Discrete", [count, start]:
            return spaces.Discrete(int(count), start=int(start), dtype=count.dtype)
        case "MultiDiscrete", [counts, starts]:
            return spaces.MultiDiscrete(counts, dtype=counts.dtype, start=starts)
        case "MultiBinary", [count]:
            return spaces.MultiBinary(count.tolist())
    require_valid(description["kind"] == "unused", "a space")
    return spaces.Text(1)  # stands for any space that vecpg cannot learn from


def flat_size(space: Space[object]) -> int:
    """A leaf's size with its choices one-hot. Unlike gymnasium's flatdim, it cannot overflow."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return sum(space.nvec.ravel().tolist())
    return math.prod(space.shape or ())


def difference(
    stored: list[Leaf], current: list[Leaf], *, vector_bounds: bool, float_dtypes: bool
) -> str | None:
    """How two spaces' leaves differ, worded to follow "the observation". None if they do not.

    Without `vector_bounds`, a box that is no image only needs the same shape. Without
    `float_dtypes`, float32 and float64 count as equal.
    """
    if [leaf.path for leaf in stored] != [leaf.path for leaf in current]:
        return f"has {_names(stored)} in the file, but {_names(current)} in this run"
    for old, new in zip(stored, current, strict=True):
        if _is_vector(old.space) and not vector_bounds:
            is_same = _is_vector(new.space) and old.space.shape == new.space.shape
        else:
            is_same = _are_equal(old.space, new.space, float_dtypes)
        if not is_same:
            subject = f"part {new.name} is" if new.path else "is"
            return f"{subject} {old.space} in the file, but {new.space} in this run"
    return None


def _names(leaves: list[Leaf]) -> str:
    return " ".join(leaf.name or "one part" for leaf in leaves)


def _is_vector(space: Space[object]) -> bool:
    return isinstance(space, spaces.Box) and not image_axes(space)


def _are_equal(first: Space[object], second: Space[object], float_dtypes: bool) -> bool:
    """Compare bounds exactly: gymnasium's `==` takes 1e-9 and 5e-9 as equal."""
    if not (isinstance(first, spaces.Box) and isinstance(second, spaces.Box)):
        return first == second
    dtypes = {first.low.dtype, second.low.dtype}
    if len(dtypes) > 1 and (float_dtypes or any(dtype.kind != "f" for dtype in dtypes)):
        return False
    coarser = min(dtypes, key=lambda dtype: dtype.itemsize)
    bounds = [np.array([box.low, box.high]).astype(coarser) for box in (first, second)]
    return np.array_equal(bounds[0], bounds[1])
