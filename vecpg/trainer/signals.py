"""Ctrl-C and SIGTERM, deferred while stopping would leave a run half updated."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, Self

from vecpg.errors import Terminated, raise_terminated

_DEFAULT_HANDLERS = signal.SIG_DFL, signal.default_int_handler, raise_terminated

Handler = Callable[[int, FrameType | None], object] | int | None


class Signals:
    """Handles both signals inside a `with` block. A second Ctrl-C is never deferred.

    A handler of the user's own is left alone. Where SIGTERM would have ended the process, it
    does so at the end of the block. With `has_other_ranks`, a signal always waits for `deliver`, so
    that all ranks can stop together.
    """

    def __init__(self, has_other_ranks: bool) -> None:
        self.is_deferring = self.has_other_ranks = has_other_ranks
        self.received: int | None = None
        self.broke_in = False  # whether a second Ctrl-C interrupted work that deferred the first
        self._earlier_handlers: dict[int, Handler] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in _DEFAULT_HANDLERS:
                    self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._earlier_handlers.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)
        if self.received and self._earlier_handlers[self.received] == signal.SIG_DFL:
            signal.raise_signal(self.received)

    def deferred(self) -> _Deferral:
        """A block that a signal waits for."""
        return _Deferral(self)

    def deliver(self) -> NoReturn:
        """Raise for a signal that has arrived, here or on another rank."""
        self.is_deferring = True  # through the saving that follows
        raise KeyboardInterrupt if self.received == signal.SIGINT else Terminated

    def _handle(self, number: int, _: object) -> None:
        # torchrun passes on a Ctrl-C that its ranks also got, and Slurm may repeat SIGTERM.
        is_second = (
            self.received is not None and number == signal.SIGINT and not self.has_other_ranks
        )
        self.received = self.received or number
        if not self.is_deferring or is_second:
            self.broke_in = self.is_deferring
            self.deliver()


class _Deferral:
    """A class, as `contextmanager` would cost each update a microsecond."""

    def __init__(self, signals: Signals) -> None:
        self._signals = signals

    def __enter__(self) -> None:
        self._signals.is_deferring = True

    def __exit__(self, error_type: object, *_: object) -> None:
        signals = self._signals
        if error_type is None and not signals.has_other_ranks:
            signals.is_deferring = False
            if signals.received:
                signals.deliver()
