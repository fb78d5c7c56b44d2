"""Running kernels side by side.

Waking a sleeping thread takes some 30 microseconds, a tenth of a small update. So both sides of a
hand-over watch a counter for a moment, without the GIL, before they sleep. The counters are only
hints: jobs and outcomes always travel through queues.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from vecpg.kernels.jit import Ints, kernel, unchecked

Job = Callable[[], Any]

_POSTED, _DONE = 0, 16  # counters, on cache lines of their own
_PATIENCE = 40_000  # square roots in a row: about 250 microseconds
_HEAD_START = 400  # lets the poster reach its own kernel and give up the GIL


def run_together(jobs: Sequence[Job]) -> None:
    """Run the first job on this thread, and each other one on a helper thread."""
    if len(jobs) == 1:
        jobs[0]()
        return
    helpers = [_take_helper() for _ in jobs[1:]]
    for helper, job in zip(helpers, jobs[1:], strict=True):
        helper.post(job)
    try:
        jobs[0]()
    finally:  # no job may go on writing after a failure
        errors = [helper.outcome() for helper in helpers]
        _idle.extend(helpers)  # not reached if Ctrl-C leaves an outcome unread
    for error in errors:
        if error:
            raise error


def rest() -> None:
    """Send the helpers to sleep now, as other processes need the cores."""
    for helper in _idle:
        helper.counters[_POSTED] |= 1


def _take_helper() -> "_Helper":
    try:
        return _idle.pop()
    except IndexError:
        return _Helper()


class _Helper:
    def __init__(self) -> None:
        self.counters = np.zeros(32, np.int64)
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox: SimpleQueue[Exception | None] = SimpleQueue()
        self._ticket = 0
        arguments = self._inbox, self._outbox, self.counters
        threading.Thread(target=_serve, args=arguments, daemon=True).start()
        weakref.finalize(self, self._inbox.put, None)

    def post(self, job: Job) -> None:
        self._ticket += 2  # `rest` takes the odd numbers
        self._inbox.put((job, self._ticket))
        self.counters[_POSTED] = self._ticket

    def outcome(self) -> Exception | None:
        _await_outcome(self.counters, self._ticket)
        return self._outbox.get()


def _serve(inbox: SimpleQueue[Any], outbox: SimpleQueue[Exception | None], counters: Ints) -> None:
    for job, ticket in iter(inbox.get, None):
        try:
            job()
        except Exception as error:
            outbox.put(error)
        else:
            outbox.put(None)
        del job  # and with it the arrays that it holds
        _finish_and_await_job(counters, ticket)


_idle: list[_Helper] = []
if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_idle.clear)


@intrinsic
def _read(_: Any, counters: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start = context.make_array(counters)(context, builder, args[0]).data
        return builder.load_atomic(builder.gep(start, [args[1]]), "acquire", 8)

    return types.int64(counters, types.int64), build


@kernel
def _await(counters: Ints, index: int, at_least: int, patience: int) -> float:
    # Each root waits for the last, which paces the loop alike on every CPU.
    pace = 2.0
    for _ in range(patience):
        if _read(counters, index) >= at_least:
            break
        pace = math.sqrt(pace + 2.5)
    return pace


@unchecked
@kernel
def _await_outcome(counters: Ints, ticket: int) -> float:
    return _await(counters, _DONE, ticket, _PATIENCE)


@unchecked
@kernel
def _finish_and_await_job(counters: Ints, ticket: int) -> float:
    counters[_DONE] = ticket
    pace = _await(counters, _POSTED, ticket + 1, _PATIENCE)
    return pace + _await(counters, _DONE, ticket + 1, _HEAD_START)  # never true: only a pause
