"""Turn Ctrl-C and SIGTERM into a stop that falls between two pieces of work."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """The work was stopped by a signal. The message says what was saved."""

    def __init__(self, message: str = "Stopped.", number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.number = number


class Signals:
    """A signal raises Interrupted. Within `held` it is only noted, unless it is a second Ctrl-C."""

    def __init__(self) -> None:
        self.received = 0
        self._holding = False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        insists = self.received == number == signal.SIGINT
        self.received = number
        if insists or not self._holding:
            raise Interrupted(number=number)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
