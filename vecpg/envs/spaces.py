"""Gymnasium spaces as trees: Dict and Tuple are branches, and every other space is a leaf."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

GymSpace = Space[Any]
Path = tuple[str | int, ...]  # the keys and indices that lead to a leaf

SUPPORTED = "Box, Discrete, MultiDiscrete and MultiBinary spaces, in any nesting of Dict and Tuple"


class Leaf(NamedTuple):
    """One leaf of a space. Its path is empty if it is the whole space."""

    path: Path
    space: Any

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def is_supported(self) -> bool:
        kinds = Box, Discrete, MultiDiscrete, MultiBinary
        return isinstance(self.space, kinds) and 0 not in (self.space.shape or ())

    def pick(self, tree: Any) -> Any:
        """This leaf of an observation or an action, or of a batch of them."""
        for key in self.path:
            tree = tree[key]
        return tree


def leaves(space: GymSpace, path: Path = ()) -> list[Leaf]:
    if not isinstance(space, Dict | Tuple):
        return [Leaf(path, space)]
    branches = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    return [leaf for key, branch in branches for leaf in leaves(branch, (*path, key))]


def unflatten(space: GymSpace, values: Iterator[object]) -> Any:
    """Dicts and tuples in the shape of `space`, with the next of `values` at each leaf."""
    if isinstance(space, Dict):
        return {key: unflatten(branch, values) for key, branch in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(unflatten(branch, values) for branch in space.spaces)
    return next(values)


def map_leaves(space: GymSpace, function: Callable[..., object], *trees: object) -> Any:
    """Apply `function` at each supported leaf of some trees. The others become None."""
    if not isinstance(space, (Dict, Tuple)):
        return function(*trees)
    results = (
        function(*map(leaf.pick, trees)) if leaf.is_supported else None for leaf in leaves(space)
    )
    return unflatten(space, results)


def unbatch(batch: object) -> Any:
    """A sequence with a tree for each env, from a tree of arrays that have a row per env."""
    if isinstance(batch, Mapping):
        rows = zip(*map(unbatch, batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in rows]
    if isinstance(batch, tuple):
        return list(zip(*map(unbatch, batch), strict=True))
    return batch


def choices(space: GymSpace) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of a space other than a Box: how many values it has, and the first."""
    if isinstance(space, MultiBinary):
        counts = np.full(int(np.prod(space.shape)), 2, np.int64)
        return counts, np.zeros_like(counts)
    assert isinstance(space, Discrete | MultiDiscrete)
    sizes = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(sizes).astype(np.int64), np.ravel(space.start).astype(np.int64)
