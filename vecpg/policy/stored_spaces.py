"""Spaces in a policy's file: as JSON and arrays, and compared with those of an env."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from vecpg.envs.observations import image_axes
from vecpg.envs.spaces import Leaf
from vecpg.system.files import require

_FIELDS = {
    spaces.Box: ("low", "high"),
    spaces.Discrete: ("n", "start"),
    spaces.MultiDiscrete: ("nvec", "start"),
    spaces.MultiBinary: ("n",),
}


def describe_space(space: Any, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """The space as JSON. Its numbers go into `arrays`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        branches = space.values() if isinstance(space, spaces.Dict) else space.spaces
        inner = [describe_space(one, f"{name}/{i}", arrays) for i, one in enumerate(branches)]
        return {"kind": "Tuple" if keys is None else "Dict", "keys": keys, "branches": inner}
    for kind, fields in _FIELDS.items():
        if isinstance(space, kind):
            arrays |= {f"{name}/{field}": np.asarray(getattr(space, field)) for field in fields}
            return {"kind": kind.__name__, "arrays": [f"{name}/{field}" for field in fields]}
    return {"kind": "unused"}


def read_space(description: dict[str, Any], arrays: dict[str, Any]) -> spaces.Space[Any]:
    """Each array serves one leaf, and is taken out of `arrays`."""
    branches = [read_space(branch, arrays) for branch in description.get("branches", ())]
    numbers = [arrays.pop(name) for name in description.get("arrays", ())]
    kinds = "biuf" if description["kind"] == "Box" else "iu"
    require(all(array.dtype.kind in kinds for array in numbers), "a space")
    match description["kind"], numbers:
        case "Dict", []:
            space = spaces.Dict(list(zip(description["keys"], branches, strict=True)))
            require(len(space) == len(branches), "a space's keys")
            return space
        case "Tuple", []:
            return spaces.Tuple(branches)
        case "Box", [low, high]:
            return spaces.Box(low, high, dtype=low.dtype)
        case "Discrete", [count, start]:
            # Only newer versions of gymnasium take a dtype.
            dtype: dict[str, Any] = {} if count.dtype == np.int64 else {"dtype": count.dtype}
            return spaces.Discrete(int(count), start=int(start), **dtype)
        case "MultiDiscrete", [counts, starts]:
            return spaces.MultiDiscrete(counts, dtype=counts.dtype, start=starts)
        case "MultiBinary", [count]:
            return spaces.MultiBinary(count.tolist())
    require(description["kind"] == "unused", "a space")
    return spaces.Text(1)


def flat_size(space: Any) -> int:
    """A leaf's numbers with its choices one-hot. Unlike gymnasium's flatdim, it cannot overflow."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return sum(np.ravel(getattr(space, "nvec", getattr(space, "n", 0))).tolist())
    return math.prod(space.shape or ())


def difference(
    stored: list[Leaf], given: list[Leaf], with_bounds: bool, with_float_dtypes: bool
) -> str | None:
    """How two spaces' leaves differ. Without `with_bounds`, only an image's bounds matter."""
    names = [" ".join(leaf.name or "one part" for leaf in leaves) for leaves in (stored, given)]
    if [leaf.path for leaf in stored] != [leaf.path for leaf in given]:
        return f"has {names[0]} there, and {names[1]} here"
    for (_, first), leaf in zip(stored, given, strict=True):
        is_vector = isinstance(first, spaces.Box) and not image_axes(first)
        if is_vector and not with_bounds:
            is_same = isinstance(leaf.space, spaces.Box) and not image_axes(leaf.space)
            is_same = is_same and first.shape == leaf.space.shape
        else:
            is_same = _are_equal(first, leaf.space, with_float_dtypes)
        if not is_same:
            part = f"has as its part {leaf.name}" if leaf.path else "is"
            return f"{part} {first} there, and {leaf.space} here"
    return None


def _are_equal(first: Any, second: Any, with_float_dtypes: bool) -> bool:
    """Exactly: gymnasium's own comparison takes bounds of 1e-9 and 5e-9 as equal."""
    if not (isinstance(first, spaces.Box) and isinstance(second, spaces.Box)):
        return bool(first == second)
    dtypes = first.dtype, second.dtype
    if dtypes[0] != dtypes[1] and (
        with_float_dtypes or {np.dtype(d).kind for d in dtypes} != {"f"}
    ):
        return False
    coarser = min(map(np.dtype, dtypes), key=lambda dtype: dtype.itemsize)
    bounds = [np.array([box.low, box.high]).astype(coarser) for box in (first, second)]
    return np.array_equal(bounds[0], bounds[1])
