"""The processes of one torchrun job, which train one policy together."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from uuid import uuid4

from vecpg.errors import RankError, VecpgError

_MAX_NEIGHBOURS = 8  # each sends to all, so with more a ring is faster


class ProcessGroup:
    """One process by itself. Every rank of a larger team must make the same calls in turn."""

    rank, size = 0, 1

    def all_reduce(self, numbers: Any) -> None:
        """Replace an array or a tensor by its sum over the ranks, which all get the same bits."""

    def all_gather(self, value: Any) -> list[Any]:
        """Each rank's Python object."""
        return [value]

    def on_rank_zero(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0 alone. All ranks get its result, or its error."""
        return function()


class _TorchProcessGroup(ProcessGroup):
    def __init__(self, timeout: float) -> None:
        import torch
        import torch.distributed as distributed

        self._torch = torch
        self._distributed: Any = distributed
        if not distributed.is_initialized():
            has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
            backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
            self._call(self._start, backend, timedelta(seconds=timeout))
            atexit.register(self._leave)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        # Arrays and objects are on the host, whatever backend the user's own group has.
        self._on_host = (
            None
            if "gloo" in distributed.get_backend()
            else distributed.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        )
        self._local_all_reduce: Any = None
        if os.name == "posix" and local_rank()[1] == self.size <= _MAX_NEIGHBOURS:
            from vecpg.system.local_all_reduce import LocalAllReduce

            self._local_all_reduce = self._call(LocalAllReduce, self.rank, self.all_gather, timeout)
            weakref.finalize(self, self._local_all_reduce.close)

    def all_reduce(self, numbers: Any) -> None:
        is_small = (
            self._local_all_reduce and 0 < numbers.nbytes <= self._local_all_reduce.most_bytes
        )
        if is_small and getattr(numbers, "is_cpu", True):
            array = numbers.numpy() if self._torch.is_tensor(numbers) else numbers
            self._call(self._local_all_reduce.all_reduce, array)
            return
        tensor = self._torch.as_tensor(numbers)
        group = None if tensor.is_cuda else self._on_host
        self._call(self._distributed.all_reduce, tensor, group=group)

    def all_gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        self._call(self._distributed.all_gather_object, values, value, group=self._on_host)
        return values

    def on_rank_zero(self, function: Callable[[], Any]) -> Any:
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = None if self.rank else function()
        except VecpgError as error:
            outcome[1] = error
        self._call(self._distributed.broadcast_object_list, outcome, 0, group=self._on_host)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def _start(self, backend: str, timeout: timedelta) -> None:
        """torchrun's store outlives a restart, with the addresses of the ranks that are gone. So
        the ranks first agree on a new prefix, by questions that no old answer fits."""
        store, rank, size = next(self._distributed.rendezvous("env://", timeout=timeout))
        name, deadline = uuid4().hex, time.monotonic() + timeout.total_seconds()
        if rank:
            store.set(f"vecpg/question/{rank}", name)
            name = store.get(f"vecpg/answer/{name}").decode()
            store.set(f"vecpg/{name}/{rank}", "joined")
        for other in range(1, 1 if rank else size):
            while not store.check([f"vecpg/{name}/{other}"]):
                if time.monotonic() > deadline:
                    raise RuntimeError(f"rank {other} never joined")
                store.set(f"vecpg/answer/{store.get(f'vecpg/question/{other}').decode()}", name)
                time.sleep(0.01)
        store = self._distributed.PrefixStore(name, store)
        own = {"store": store, "rank": rank, "world_size": size, "timeout": timeout}
        self._distributed.init_process_group(backend, **own)

    def _leave(self) -> None:
        if self._distributed.is_initialized():
            self._distributed.destroy_process_group()

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RankError:
            raise
        except (RuntimeError, ValueError, OSError) as error:
            cause = str(error).splitlines()[0].rpartition("] ")[2].partition(". ")[0]
            raise RankError(
                f"rank {os.environ.get('RANK', self.rank)} lost contact with another rank "
                f"({cause}). That rank's output has the cause; --resume goes on from the last "
                "checkpoint."
            ) from error


SINGLE_PROCESS = ProcessGroup()


def world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    # Other launchers set WORLD_SIZE too, for jobs that have nothing to do with each other.
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def local_rank() -> tuple[int, int]:
    """This process's place among those on its machine, and their number."""
    if world_size() == 1:
        return 0, 1
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join_process_group(timeout: float = 600) -> ProcessGroup:
    """The team that torchrun started this process in, if it did."""
    return _TorchProcessGroup(timeout) if world_size() > 1 else SINGLE_PROCESS
