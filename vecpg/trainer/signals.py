"""Ctrl-C and SIGTERM, held back while stopping would leave a run half updated."""

import signal
import threading
from typing import Any, NoReturn, Self

from vecpg.errors import Terminated, raise_terminated

_DEFAULTS = signal.SIG_DFL, signal.default_int_handler, raise_terminated


class Interrupts:
    """Inside the `with` block, a signal waits while `held` is set, but a second Ctrl-C does not.

    A handler of the user's own is left alone. Where SIGTERM would have ended the process, it
    does so at the end of the block.
    """

    def __init__(self, is_shared: bool) -> None:
        """Ranks that share a run hold every signal, until all of them can stop together."""
        self.held = self.is_shared = is_shared
        self.received: int | None = None
        self.broke_in = False  # whether a second signal interrupted work that was held
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in _DEFAULTS:
                    self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._before.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)
        if self.received and self._before[self.received] == signal.SIG_DFL:
            signal.raise_signal(self.received)

    def release(self) -> None:
        self.held = self.is_shared
        if self.received and not self.held:
            self.deliver()

    def deliver(self) -> NoReturn:
        """Raise for a signal that has arrived, here or on another rank."""
        self.held = True  # through the saving that follows
        raise KeyboardInterrupt if self.received == signal.SIGINT else Terminated

    def _handle(self, number: int, _: object) -> None:
        # torchrun passes on a Ctrl-C that its ranks also got, and Slurm may repeat SIGTERM.
        is_insistent = self.received is not None and number == signal.SIGINT and not self.is_shared
        self.received = self.received or number
        if not self.held or is_insistent:
            self.broke_in = self.held
            self.deliver()
