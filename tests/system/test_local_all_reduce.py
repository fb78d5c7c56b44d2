"""The all-reduce over Unix sockets, with a thread for each of three ranks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from vecpg.system.local_all_reduce import LocalAllReduce

RANKS = 3


@pytest.mark.skipif(os.name != "posix", reason="needs Unix sockets")
@pytest.mark.parametrize("shape", [(1,), (2, 5000)])
def test_every_rank_gets_the_sum_in_rank_order(shape):
    terms = np.random.default_rng(0).normal(size=(RANKS, *shape)).astype(np.float32)
    barrier, posted = threading.Barrier(RANKS, timeout=60), [None] * RANKS

    def run_rank(rank):
        def all_gather(value):
            posted[rank] = value
            barrier.wait()
            values = list(posted)
            barrier.wait()
            return values

        array = terms[rank].copy()
        with closing(LocalAllReduce(rank, all_gather, timeout=60)) as group:
            assert array.nbytes <= group.max_bytes
            group.all_reduce(array)
        return array

    with ThreadPoolExecutor(RANKS) as pool:
        for result in pool.map(run_rank, range(RANKS)):
            assert np.array_equal(result, terms[0] + terms[1] + terms[2])
