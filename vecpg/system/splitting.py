"""Dividing work among cores."""

from itertools import pairwise

# A hand-over to another thread takes about as long as this many multiply-adds.
_WORTH_A_THREAD = 4_000_000


def split_evenly(size: int, parts: int) -> list[slice]:
    """Split `range(size)` evenly."""
    return [slice(*ends) for ends in pairwise(size * part // parts for part in range(parts + 1))]


def threads_for(multiply_adds: int, cores: int) -> int:
    return max(1, min(cores, multiply_adds // _WORTH_A_THREAD))
