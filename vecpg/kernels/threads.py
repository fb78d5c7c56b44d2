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

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core.base import BaseContext
from numba.extending import intrinsic

from vecpg.kernels.jit import Ints, kernel, unchecked
from vecpg.kernels.simd import Intrinsic, Values

Job = Callable[[], object]
_Inbox = SimpleQueue[tuple[Job, int] | None]  # a job and its ticket, or None to end the thread
_Outbox = SimpleQueue[Exception | None]

_POSTED, _DONE = 0, 16  # counters, on cache lines of their own
_MAX_SPINS = 40_000  # about 250 microseconds
_HEAD_START_SPINS = 400  # time for the posting thread to enter its own kernel and release the GIL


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


def sleep_helpers() -> None:
    """Send the helpers to sleep now, as other processes need the cores."""
    for helper in _idle:
        helper.counters[_POSTED] |= 1  # ends the spinning without posting a job


def _take_helper() -> _HelperThread:
    try:
        return _idle.pop()
    except IndexError:
        return _HelperThread()


class _HelperThread:
    def __init__(self) -> None:
        self.counters = np.zeros(32, np.int64)
        self._inbox: _Inbox = SimpleQueue()
        self._outbox: _Outbox = SimpleQueue()
        self._ticket = 0
        arguments = self._inbox, self._outbox, self.counters
        threading.Thread(target=_serve, args=arguments, daemon=True).start()
        weakref.finalize(self, self._inbox.put, None)

    def post(self, job: Job) -> None:
        self._ticket += 2  # tickets are even, since `sleep_helpers` uses the odd numbers
        self._inbox.put((job, self._ticket))
        self.counters[_POSTED] = self._ticket

    def outcome(self) -> Exception | None:
        _await_outcome(self.counters, self._ticket)
        return self._outbox.get()


def _serve(inbox: _Inbox, outbox: _Outbox, counters: Ints) -> None:
    for job, ticket in iter(inbox.get, None):
        try:
            job()
        except Exception as error:
            outbox.put(error)
        else:
            outbox.put(None)
        del job  # and with it the arrays that it holds
        _report_and_await_job(counters, ticket)


_idle: list[_HelperThread] = []
if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_idle.clear)


@intrinsic
def _atomic_load(_: object, counters: types.Type, index: types.Type) -> Intrinsic:
    def build(context: BaseContext, builder: IRBuilder, _: object, args: Values) -> Value:
        start = context.make_array(counters)(context, builder, args[0]).data
        return builder.load_atomic(builder.gep(start, [args[1]]), "acquire", 8)

    return types.int64(counters, types.int64), build


@kernel
def _spin_until(counters: Ints, index: int, at_least: int, max_spins: int) -> float:
    """Spin until a counter reaches `at_least`, or for `max_spins` turns.

    A chain of square roots makes a turn take about as long on every CPU. Callers return the
    result, only so that LLVM cannot remove that chain.
    """
    root = 2.0
    for _ in range(max_spins):
        if _atomic_load(counters, index) >= at_least:
            break
        root = math.sqrt(root + 2.5)
    return root


@unchecked
@kernel
def _await_outcome(counters: Ints, ticket: int) -> float:
    return _spin_until(counters, _DONE, ticket, _MAX_SPINS)


@unchecked
@kernel
def _report_and_await_job(counters: Ints, ticket: int) -> float:
    counters[_DONE] = ticket
    root = _spin_until(counters, _POSTED, ticket + 1, _MAX_SPINS)
    # Only this thread raises _DONE, so this is a fixed pause.
    return root + _spin_until(counters, _DONE, ticket + 1, _HEAD_START_SPINS)
