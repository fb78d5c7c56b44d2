"""Small sums among the ranks of one machine, over Unix sockets.

gloo passes each message through threads of its own. Where every core has a rank, that takes half a
millisecond, or ten gradient steps of a small network.
"""

import select
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_LOOKS = 500  # for an answer before sleeping: some 200 microseconds, a few times what waking costs


class LocalAllReduce:
    """Every rank sends to every other. `all_gather` is the team's, and sets that up."""

    def __init__(self, rank: int, all_gather: Callable[[Any], list[Any]], timeout: float) -> None:
        self._rank = rank
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(timeout)
            listener.bind(address := str(Path(folder, "rank")))
            listener.listen()
            addresses = all_gather(address)
            self._links: list[Any] = [None] * len(addresses)
            for other in range(rank):
                self._links[other] = socket.socket(socket.AF_UNIX)
                self._links[other].connect(addresses[other])
                self._links[other].sendall(bytes([rank]))
            for _ in addresses[rank + 1 :]:
                link = listener.accept()[0]
                self._links[link.recv(1)[0]] = link
        self._others = [link for link in self._links if link]
        self._polls = {link: select.poll() for link in self._others}
        for link in self._others:
            self._polls[link].register(link, select.POLLIN)
            link.settimeout(timeout)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        # All ranks send before any reads, so a message must fit into a socket's buffer.
        room = self._others[0].getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        self.most_bytes = min(all_gather(room // 2))

    def all_reduce(self, numbers: Any) -> None:
        """In the order of the ranks, so that all get the same bits."""
        table = np.empty((len(self._links), *numbers.shape), numbers.dtype)
        table[self._rank] = numbers
        for link in self._others:
            link.sendall(table[self._rank].data)
        for link, row in zip(self._links, table, strict=True):
            unfilled = row.data.cast("B")
            for _ in range(_LOOKS if link else 0):
                if self._polls[link].poll(0):
                    break
            while link and unfilled:
                if not (count := link.recv_into(unfilled)):
                    raise ConnectionError("the connection was closed")
                unfilled = unfilled[count:]
        table.sum(0, out=numbers)

    def close(self) -> None:
        for link in self._others:
            link.close()
