"""The processes of one torchrun job, which train one policy together."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from vecpg.errors import RankError, VecpgError

if TYPE_CHECKING:
    from vecpg.arrays import Array

# In `LocalAllReduce` each rank sends to all others, so with more ranks gloo's ring is faster.
_MAX_LOCAL_RANKS = 8


class ProcessGroup:
    """Collective operations, which every rank must call in the same order.

    This base class is the group of a single process.
    """

    rank, size = 0, 1

    def all_reduce(self, array: Array) -> None:
        """Replace an array or a tensor by its sum over the ranks, which all get the same bits."""

    def all_gather[T](self, value: T) -> list[T]:
        """Each rank's `value`, in rank order."""
        return [value]

    def on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone. All ranks get its result, or its `VecpgError`."""
        return function()


class _TorchProcessGroup(ProcessGroup):
    """torch.distributed's default group, which is started here unless the user has done so."""

    def __init__(self, timeout: float) -> None:
        import torch
        import torch.distributed as dist

        self._torch = torch
        self._dist: ModuleType = dist
        if not dist.is_initialized():
            has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
            self._call(self._init_process_group, backend, timedelta(seconds=timeout))
            atexit.register(self._destroy_process_group)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Arrays and objects need gloo, which a user's group may lack. None is the default group.
        self._cpu_group = None
        if "gloo" not in dist.get_backend():
            self._cpu_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self._local = None
        _, local_size = local_rank()
        if os.name == "posix" and local_size == self.size <= _MAX_LOCAL_RANKS:
            from vecpg.system.local_all_reduce import LocalAllReduce

            self._local = self._call(LocalAllReduce, self.rank, self.all_gather, timeout)
            weakref.finalize(self, self._local.close)

    def all_reduce(self, array: Array) -> None:
        local = self._local
        if local and 0 < array.nbytes <= local.max_bytes and getattr(array, "is_cpu", True):
            on_host = array.numpy() if isinstance(array, self._torch.Tensor) else array
            self._call(local.all_reduce, on_host)
            return
        tensor = self._torch.as_tensor(array)
        self._call(self._dist.all_reduce, tensor, group=None if tensor.is_cuda else self._cpu_group)

    def all_gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        self._call(self._dist.all_gather_object, values, value, group=self._cpu_group)
        return values

    def on_rank_zero[T](self, function: Callable[[], T]) -> T:
        message: list[Any] = [None, None]  # the result, and the error
        if self.rank == 0:
            try:
                message = [function(), None]
            except VecpgError as raised:
                message = [None, raised]
        self._call(self._dist.broadcast_object_list, message, 0, group=self._cpu_group)
        result, error = message
        if error:
            raise error
        return result

    def _init_process_group(self, backend: str, timeout: timedelta) -> None:
        """Start the group under a fresh key prefix, which rank 0 picks.

        torchrun's store keeps stale addresses after a restart, and would keep a stale prefix too.
        So each other rank posts a random token, and reads the prefix from a key with that token.
        """
        store, rank, size = next(self._dist.rendezvous("env://", timeout=timeout))
        if rank == 0:
            prefix = uuid4().hex
            deadline = time.monotonic() + timeout.total_seconds()
            for other in range(1, size):
                # The token may be stale at first, so answer until the rank confirms.
                while not store.check([f"vecpg/{prefix}/{other}"]):
                    if time.monotonic() > deadline:
                        raise RuntimeError(f"rank {other} never joined")
                    token = store.get(f"vecpg/token/{other}").decode()
                    store.set(f"vecpg/prefix/{token}", prefix)
                    time.sleep(0.01)
        else:
            token = uuid4().hex
            store.set(f"vecpg/token/{rank}", token)
            prefix = store.get(f"vecpg/prefix/{token}").decode()
            store.set(f"vecpg/{prefix}/{rank}", "joined")
        store = self._dist.PrefixStore(prefix, store)
        self._dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timeout
        )

    def _destroy_process_group(self) -> None:
        if self._dist.is_initialized():
            self._dist.destroy_process_group()

    def _call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function that talks to other ranks, and turn its failure into a `RankError`."""
        try:
            return function(*args, **kwargs)
        except RankError:
            raise
        except (RuntimeError, ValueError, OSError) as error:
            # The first sentence, without gloo's "[file:line] " before it.
            cause = str(error).splitlines()[0].rpartition("] ")[2].partition(". ")[0]
            raise RankError(
                f"rank {os.environ.get('RANK', self.rank)} lost contact with another rank "
                f"({cause}). That rank's output has the cause; --resume goes on from the last "
                "checkpoint."
            ) from error


SINGLE_PROCESS = ProcessGroup()


def world_size() -> int:
    """The number of ranks in this job. It does not import torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    # Other launchers set WORLD_SIZE too, for jobs that have nothing to do with each other.
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def local_rank() -> tuple[int, int]:
    """This process's rank on its machine, and the number of ranks there."""
    if world_size() == 1:
        return 0, 1
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join_process_group(timeout: float = 600) -> ProcessGroup:
    """Join the other ranks of a torchrun job. Outside one, the group is this process alone."""
    return _TorchProcessGroup(timeout) if world_size() > 1 else SINGLE_PROCESS
