"""Dividing work among cores."""

from itertools import pairwise

# A hand-over to another thread takes about as long as this many multiply-adds.
_MULTIPLY_ADDS_PER_THREAD = 4_000_000


def split_evenly(size: int, parts: int) -> list[slice]:
    """Split `range(size)` into `parts` slices, whose lengths differ by at most one."""
    return [slice(*ends) for ends in pairwise(size * part // parts for part in range(parts + 1))]


def threads_for(multiply_adds: int, cores: int) -> int:
    """How many threads this much work is worth."""
    return max(1, min(cores, multiply_adds // _MULTIPLY_ADDS_PER_THREAD))
