"""Share the one thread that computes: batch small requests, and let long ones take turns.

A lane is a queue of requests that may share a batch. It computes one batch, called a slice, at a
time, in a greenlet, so that `Batcher.pause` can set the slice aside half done. Lanes get equal
time, by deficit round robin (Shreedhar and Varghese, 1995).

Requests to a generator don't wait for a slice to end. Each has a greenlet of its own within the
lane's, joins the batch that is running, and is answered as soon as its own outputs are done.
"""

import threading
import time
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from greenlet import getcurrent, greenlet

from nlpkit.core.decoder import SharedBatches, shared_batches

Compute: TypeAlias = Callable[[list[Any]], Sequence[Any]]

SLICE_COSTS = {"cpu": 16_384, "gpu": 262_144}
"""By device. An input costs its characters and its output's tokens, for each output wanted."""

_MOST_AT_ONCE = 256
_TURN_SECONDS = 0.05
# The greatest costs of a small and a medium request. Each is batched only with its own size, so
# that it waits for nothing much longer than itself. A larger request has a lane of its own.
_SIZES = (1024, 8192)
# A paused slice keeps its memory. The limit is for each size, so large ones can't shut others out.
_MOST_UNDER_WAY = 4
# Clients that were answered together come back together, so a short wait makes one batch of them.
_SHARE_OF_A_BATCH_TO_WAIT, _LONGEST_WAIT = 0.25, 0.03


class QueueFullError(Exception):
    pass


class StoppedError(Exception):
    pass


@dataclass(eq=False)
class _Request:
    compute: Compute
    inputs: list[Any]
    costs: Sequence[int]
    outputs: list[Any] = field(default_factory=list)
    answer: Future[Sequence[Any]] = field(default_factory=Future)

    def settle(self, outcome: Sequence[Any] | Exception) -> None:
        """Take the next outputs, or an error."""
        with suppress(InvalidStateError):  # Another thread may cancel the answer at any time.
            if isinstance(outcome, Exception):
                return self.answer.set_exception(outcome)
            self.outputs += outcome
            if len(self.outputs) == len(self.inputs):
                self.answer.set_result(self.outputs)


_Slice: TypeAlias = dict[_Request, list[Any]]


@dataclass
class _Lane:
    key: Hashable
    size: int
    is_open: bool
    """Whether requests may join its slice while that is being computed."""
    requests: list[_Request] = field(default_factory=list)
    slice: _Slice = field(default_factory=dict)
    computing: greenlet = field(default_factory=greenlet)
    """A greenlet is true from its start to its end."""
    credit: float = 0.0
    """Seconds left of its turn. A lane that overran sits out until it has made up for that."""
    spent: float = 0.0
    """Seconds that its slice has had."""

    @property
    def is_abandoned(self) -> bool:
        return bool(self.computing) and all(request.answer.done() for request in self.slice)


class Batcher:
    def __init__(self, most_waiting: int, slice_cost: int = SLICE_COSTS["cpu"]) -> None:
        self._most_waiting, self._slice_cost = most_waiting, slice_cost
        self._lanes: OrderedDict[Hashable, _Lane] = OrderedDict()
        self._changed = threading.Condition()
        self._closed = False
        self._waiting, self._expected, self._patience = 0, 0, 0.0
        self._turn_ends = float("inf")
        self._scheduler = greenlet()
        self.unanswered = 0
        """Inputs that are waiting or being computed."""

    def submit(
        self,
        kind: Hashable,
        compute: Compute,
        inputs: list[Any],
        costs: Sequence[int] = (),
        joins: bool = False,
    ) -> Future[Sequence[Any]]:
        """Requests of one `kind` may share a call to `compute`. Cancel the answer to drop one.

        With `joins`, each has a call of its own, and those calls use `shared_batches`.
        """
        request = _Request(compute, inputs, costs or [1] * len(inputs))
        if not inputs:
            request.settle([])
            return request.answer
        size = bisect_left(_SIZES, sum(request.costs))
        key = (kind, size) if size < len(_SIZES) else request
        with self._changed:
            if self._closed:
                raise StoppedError
            if self.unanswered + len(inputs) > self._most_waiting:
                raise QueueFullError
            if key not in self._lanes:
                self._lanes[key] = _Lane(key, size, joins and key is not request)
            lane = self._lanes[key]
            lane.requests.append(request)
            self.unanswered += len(inputs)
            self._waiting += 1
            request.answer.add_done_callback(lambda _: self._forget(lane, request))
            if self._waiting in (1, self._expected):
                self._changed.notify()
        return request.answer

    def close(self) -> None:
        """Accept no more requests."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def give_up(self) -> None:
        """Close, and fail every unanswered request with StoppedError."""
        self.close()
        with self._changed:
            for request in [request for lane in self._lanes.values() for request in lane.requests]:
                request.settle(StoppedError())

    def pause(self) -> None:
        """For `compute` to call between steps. If its turn is over, other lanes have theirs."""
        if time.monotonic() >= self._turn_ends and getcurrent().parent is self._scheduler:
            self._scheduler.switch()

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Make `pause` do nothing."""
        turn_ends, self._turn_ends = self._turn_ends, float("inf")
        try:
            yield
        finally:
            self._turn_ends = turn_ends

    def work(self) -> None:
        """Compute until the batcher is closed and everything accepted is answered."""
        self._scheduler = getcurrent()
        while lane := self._next_lane():
            started = time.monotonic()
            self._turn_ends = started + lane.credit
            if not lane.computing:
                lane.computing, lane.spent = greenlet(self._compute), 0.0
            outcomes = lane.computing.switch(lane)
            took = time.monotonic() - started
            lane.credit, lane.spent = lane.credit - took, lane.spent + took
            if lane.computing.dead:
                with self._changed:
                    self._expected = self._waiting
                    self._patience = min(_LONGEST_WAIT, _SHARE_OF_A_BATCH_TO_WAIT * lane.spent)
                for request, outcome in zip(lane.slice, outcomes, strict=True):
                    request.settle(outcome)

    def _compute(self, lane: _Lane) -> list[Sequence[Any] | Exception]:
        """The slice's outcomes. If a shared step fails, the slice is computed the plain way."""
        if lane.is_open:
            with suppress(Exception):
                self._compute_together(lane)
        return _outcomes(lane.slice) if lane.slice else []

    def _compute_together(self, lane: _Lane) -> None:
        """Resume each request, and take the steps that they wait on, until all are answered."""
        shared = SharedBatches(getcurrent().switch)
        calls: dict[_Request, greenlet] = {}

        def call(request: _Request) -> None:
            shared_batches.set(shared)
            [outcome] = _outcomes({request: lane.slice[request]})
            request.settle(outcome)

        try:
            while lane.slice:
                steps = []
                for request in list(lane.slice):
                    own = calls.setdefault(request, greenlet(call))
                    step = own.throw() if request.answer.done() else own.switch(request)
                    if own.dead:
                        del calls[request], lane.slice[request]
                    else:
                        steps.append(step)
                for step in dict.fromkeys(steps):
                    step()
                self.pause()
                with self._changed:
                    if not self._keeps_another_waiting(lane):
                        lane.slice = _next_slice(lane.requests, self._slice_cost) | lane.slice
        finally:
            for own in calls.values():
                own.throw()

    def _keeps_another_waiting(self, lane: _Lane) -> bool:
        """Whether a lane can't begin until one of this size has ended."""
        peers = [own for own in self._lanes.values() if own.size == lane.size]
        under_way = sum(bool(own.computing) for own in peers)
        return _MOST_UNDER_WAY <= under_way < len(peers)

    def _forget(self, lane: _Lane, request: _Request) -> None:
        with self._changed:
            lane.requests.remove(request)
            self.unanswered -= len(request.inputs)
            self._waiting -= 1

    def _next_lane(self) -> _Lane | None:
        with self._changed:
            while True:
                self._changed.wait_for(lambda: self._waiting >= self._expected, self._patience)
                self._drop_unwanted()
                if self._lanes:
                    self._patience = 0.0
                    return self._take_turn()
                if self._closed:
                    return None
                # Waking now and then lets a handler run for a signal that another thread was given.
                self._changed.wait(0.2)

    def _drop_unwanted(self) -> None:
        for lane in list(self._lanes.values()):
            if lane.is_abandoned:
                lane.computing.throw()
            if not (lane.requests or lane.computing):
                del self._lanes[lane.key]

    def _take_turn(self) -> _Lane:
        under_way = Counter(lane.size for lane in self._lanes.values() if lane.computing)
        while True:
            lane = next(iter(self._lanes.values()))
            self._lanes.move_to_end(lane.key)
            if lane.computing or under_way[lane.size] < _MOST_UNDER_WAY:
                lane.credit = min(lane.credit, 0) + _TURN_SECONDS
                if lane.credit > 0:
                    break
        if not lane.computing:
            lane.slice = _next_slice(lane.requests, self._slice_cost)
        return lane


def _next_slice(requests: list[_Request], most_cost: int) -> _Slice:
    """The oldest inputs that have no output yet: at least one, and as many as fit."""
    taken: _Slice = {}
    count = cost = 0
    for request in requests:
        for n in range(len(request.outputs), len(request.inputs)):
            count, cost = count + 1, cost + request.costs[n]
            if taken and (count > _MOST_AT_ONCE or cost > most_cost):
                return taken
            taken.setdefault(request, []).append(request.inputs[n])
    return taken


def _outcomes(batch: _Slice) -> list[Sequence[Any] | Exception]:
    """If a batch fails, its halves are tried apart, so that one request fails alone."""
    inputs = [item for own in batch.values() for item in own]
    try:
        results = next(iter(batch)).compute(inputs)
        if len(results) != len(inputs):
            raise ValueError(f"{len(inputs)} inputs gave {len(results)} outputs")
    except Exception as error:
        parts, half = list(batch.items()), len(batch) // 2
        return _outcomes(dict(parts[:half])) + _outcomes(dict(parts[half:])) if half else [error]
    outcomes: list[Sequence[Any] | Exception] = []
    for own in batch.values():
        outcomes.append(results[: len(own)])
        results = results[len(own) :]
    return outcomes
