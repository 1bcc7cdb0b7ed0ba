"""Holds back Ctrl-C and SIGTERM until a step is complete and saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

# `timeout` and others send a signal twice in a row. A repeat after this long is delivered at once.
_ECHO_SECONDS = 1.0


class Signals:
    def __init__(self, active: bool) -> None:
        self._active = active
        # The signal that waits for `deliver`, or 0.
        self.pending = 0
        self._since = 0.0
        self._handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Defer signals within this context, which may be nested. Ignored signals and other threads are left alone."""
        if not self._active or self._handlers or threading.current_thread() is not threading.main_thread():
            yield
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._note)
        try:
            yield
        finally:
            while self._handlers:
                signal.signal(*self._handlers.popitem())
            if self.pending:
                self.deliver(self.pending)

    def deliver(self, number: int) -> None:
        """Let the signal do what it would have done. Usually this does not return."""
        self.pending = 0
        if number in self._handlers:
            signal.signal(number, self._handlers[number])
        try:
            signal.raise_signal(number)
        finally:
            if number in self._handlers:
                signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        if not self.pending:
            self.pending, self._since = number, time.monotonic()
        elif time.monotonic() - self._since > _ECHO_SECONDS:
            self.deliver(number)
