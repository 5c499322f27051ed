"""Gather concurrent requests into batches, for the one thread that computes."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

_MOST_AT_ONCE = 256
# Clients that were answered together come back together, so a short wait makes one batch of them.
_SHARE_OF_A_BATCH_TO_WAIT, _LONGEST_WAIT = 0.25, 0.03


class QueueFullError(Exception):
    pass


@dataclass
class _Request:
    kind: Hashable
    compute: Callable[[list[Any]], Sequence[Any]]
    inputs: list[Any]
    answer: Future[Sequence[Any]] = field(default_factory=Future)


class Batcher:
    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._waiting: list[_Request] = []
        self._changed = threading.Condition()
        self._closed = False
        self._expected, self._patience = 0, 0.0
        self.unanswered = 0
        """Inputs that are waiting or being computed."""

    def submit(
        self, kind: Hashable, compute: Callable[[list[Any]], Sequence[Any]], inputs: list[Any]
    ) -> Future[Sequence[Any]]:
        """Requests of one `kind` may share a call to `compute`."""
        request = _Request(kind, compute, inputs)
        with self._changed:
            if self.unanswered + len(inputs) > self._most_waiting:
                raise QueueFullError
            self.unanswered += len(inputs)
            self._waiting.append(request)
            if len(self._waiting) in (1, self._expected):
                self._changed.notify()
        return request.answer

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def work(self) -> None:
        """Until it is closed and everything accepted is answered."""
        while batch := self._next_batch():
            started = time.monotonic()
            wanted = [request for request in batch if request.answer.set_running_or_notify_cancel()]
            outcomes = _outcomes(wanted) if wanted else []
            with self._changed:
                self.unanswered -= sum(len(request.inputs) for request in batch)
                self._expected = len(batch) + len(self._waiting)
                took = time.monotonic() - started
                self._patience = min(_LONGEST_WAIT, _SHARE_OF_A_BATCH_TO_WAIT * took)
            for request, outcome in zip(wanted, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    request.answer.set_exception(outcome)
                else:
                    request.answer.set_result(outcome)

    def _next_batch(self) -> list[_Request]:
        with self._changed:
            # Waking now and then lets a handler run for a signal that another thread was given.
            while not (self._waiting or self._closed):
                self._changed.wait(0.2)
            self._changed.wait_for(lambda: len(self._waiting) >= self._expected, self._patience)
            batch: list[_Request] = []
            rest, size = [], 0
            for request in self._waiting:
                size += len(request.inputs) * (request.kind == self._waiting[0].kind)
                if not batch or (request.kind == batch[0].kind and size <= _MOST_AT_ONCE):
                    batch.append(request)
                else:
                    rest.append(request)
            self._waiting = rest
            return batch


def _outcomes(batch: list[_Request]) -> list[Sequence[Any] | Exception]:
    """If a batch fails, its halves are tried apart, so that one request fails alone."""
    try:
        results = batch[0].compute([item for request in batch for item in request.inputs])
    except Exception as error:
        half = len(batch) // 2
        return _outcomes(batch[:half]) + _outcomes(batch[half:]) if half else [error]
    outcomes: list[Sequence[Any] | Exception] = []
    for request in batch:
        outcomes.append(results[: len(request.inputs)])
        results = results[len(request.inputs) :]
    return outcomes
