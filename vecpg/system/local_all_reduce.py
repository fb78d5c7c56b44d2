"""A fast all-reduce of small arrays among the ranks of one machine, over Unix sockets.

gloo passes each message through its background threads. When every core has a rank, that takes half
a millisecond, which is as long as ten gradient steps of a small network.
"""

import select
import socket
import tempfile
from pathlib import Path
from typing import Protocol

import numpy as np

# Poll this often before blocking. It takes some 200 microseconds, a few times what waking up costs.
_BUSY_POLLS = 500


class AllGather(Protocol):
    def __call__[T](self, value: T) -> list[T]: ...


class LocalAllReduce:
    """Connects every pair of ranks. Each sends its array to all the others, and adds them up.

    `all_gather` is the process group's, and is only used to set this up.
    """

    def __init__(self, rank: int, all_gather: AllGather, timeout: float) -> None:
        self._rank = rank
        self._sockets: dict[int, socket.socket] = {}  # by the other end's rank
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            address = str(Path(folder, "rank"))
            listener.settimeout(timeout)
            listener.bind(address)
            listener.listen()
            addresses = all_gather(address)
            # Each rank connects to the lower ones, and names itself in the first byte.
            for lower in range(rank):
                self._sockets[lower] = connection = socket.socket(socket.AF_UNIX)
                connection.connect(addresses[lower])
                connection.sendall(bytes([rank]))
            for _ in range(rank + 1, len(addresses)):
                connection = listener.accept()[0]
                self._sockets[connection.recv(1)[0]] = connection
        self._size = len(addresses)
        self._pollers = {peer: select.poll() for peer in self._sockets}
        for peer, connection in self._sockets.items():
            self._pollers[peer].register(connection, select.POLLIN)
            connection.settimeout(timeout)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        # All ranks send before any reads, so a message must fit into a socket's buffer.
        buffer_size = connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        self.max_bytes = min(all_gather(buffer_size // 2))

    def all_reduce(self, array: np.ndarray) -> None:
        """Sum in place. The terms are added in rank order, so that all ranks get the same bits."""
        by_rank = np.empty((self._size, *array.shape), array.dtype)
        by_rank[self._rank] = array
        for connection in self._sockets.values():
            connection.sendall(by_rank[self._rank].data)
        for peer, connection in self._sockets.items():
            poller = self._pollers[peer]
            for _ in range(_BUSY_POLLS):
                if poller.poll(0):
                    break
            unfilled = by_rank[peer].data.cast("B")
            while unfilled:
                count = connection.recv_into(unfilled)
                if not count:
                    raise ConnectionError("the connection was closed")
                unfilled = unfilled[count:]
        by_rank.sum(0, out=array)

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()
