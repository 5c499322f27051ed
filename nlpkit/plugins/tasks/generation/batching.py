"""Continuous batching: sources enter a running search as others leave it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from nlpkit.core.decoder import Decoder, SamplingParams, shared_batches
from nlpkit.plugins.decoders.search import Search, SearchingDecoder
from nlpkit.plugins.tasks.inputs import batches

if TYPE_CHECKING:
    from nlpkit.plugins.tasks.generation.task import GeneratingTask

Job = tuple[tuple[int, ...], int]
"""A source, and the most tokens to output."""
Outputs = list[list[int]]

# A batch's cache grows with its sources' tokens, and its scores with its rows.
_MOST_TOKENS = {"cpu": 8192, "gpu": 65536}
_TOKENS_A_ROW = 32
# If every output reached its limit.
_MOST_CACHE_BYTES = {"cpu": 4 << 30, "gpu": 8 << 30}
# Admitting sources takes a pass of its own, so they come in groups: this share of those that are
# running, or all that there are once they have waited that many looks.
_LEAST_SHARE, _LONGEST_WAIT = {"cpu": 0.25, "gpu": 1.0}, 3


@dataclass(eq=False)
class Ticket:
    job: Job
    finished: deque["Ticket"]
    """Where it goes once it has its `outputs`."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    is_followed: bool = False
    """Whether `outputs` is kept up to date while it runs."""
    outputs: Outputs = field(default_factory=lambda: [[]])


class Pool:
    def __init__(
        self, task: "GeneratingTask", decoder: SearchingDecoder, most_sources: int
    ) -> None:
        self._task, self._decoder, self._most_sources = task, decoder, most_sources
        self.waiting: deque[Ticket] = deque()
        self._search: Search | None = None
        self._waited = 0

    def wait(self) -> None:
        """Return after the next steps, which are taken once for all who share the pool."""
        shared = shared_batches.get()
        shared.wait(self._proceed) if shared else self._proceed()

    def _proceed(self) -> None:
        """A device is left computing, while the host turns the finished outputs into text."""
        on_device = self._task.backend.arrays.on_device
        if on_device and self._search:
            self._collect(self._search)
        self._admit()
        if self._search and self._search.running:
            self._search.run()
            if not on_device:
                self._collect(self._search)

    def withdraw(self, tickets: set[Ticket]) -> None:
        self.waiting = deque(ticket for ticket in self.waiting if ticket not in tickets)
        if self._search:
            self._search.drop(tickets)

    def _collect(self, search: Search) -> None:
        for ticket, outputs in search.look().items():
            ticket.outputs = outputs
            ticket.finished.append(ticket)
        if followed := [ticket for ticket in search.running if ticket.is_followed]:
            written = search.written()
            for ticket in followed:
                [ids] = ticket.outputs
                ids += written[ticket][len(ids) :].tolist()

    def _admit(self) -> None:
        running = self._search.running if self._search else []
        if not running:
            self._search = None
        elif not self._task.joins_batches:
            return
        count, device = self._room_beside(running), self._task.backend.device
        self._waited = self._waited + 1 if count == len(self.waiting) > 0 else 0
        if not count or (
            count < _LEAST_SHARE[device] * len(running) and self._waited <= _LONGEST_WAIT
        ):
            return
        self._waited, tickets = 0, [self.waiting.popleft() for _ in range(count)]
        # Copies of a short job bring the batch up to one of the device's sizes.
        spare = self._task.backend.arrays.bucket(len(running) + count) - len(running) - count
        jobs = [ticket.job for ticket in tickets] + [(tickets[0].job[0][:1], 1)] * spare
        step = self._task.step(*zip(*jobs, strict=True))
        step.sampling = [ticket.sampling for ticket in tickets] + [SamplingParams()] * spare
        search = self._decoder.search(step, self._decoder.settings, [*tickets, *[None] * spare])
        self._collect(search)
        if self._search and self._search.running:
            self._search.join(search)
        else:
            self._search = search

    def _room_beside(self, running: list[Ticket]) -> int:
        """How many of the waiting sources fit. Every lane is as long as the longest."""
        ops, rows, count = self._task.backend, self._decoder.rows, 0
        token_bytes = self._task.backbone.cached_per_token * (4 if ops.precision == "fp32" else 2)
        longest, slots = _TOKENS_A_ROW * rows, 0
        for ticket in chain(running, self.waiting) if self.waiting else ():
            source, limit = ticket.job[:2]
            longest, slots = max(longest, len(source)), max(slots, len(source) + limit)
            fits = (count + 1) * longest <= _MOST_TOKENS[ops.device]
            fits &= (count + 1) * slots * token_bytes <= _MOST_CACHE_BYTES[ops.device]
            if count >= max(1, len(running)) and (count >= self._most_sources or not fits):
                break
            count += 1
        return max(0, count - len(running))


@contextmanager
def queued(
    task: "GeneratingTask", decoder: SearchingDecoder, tickets: list[Ticket], most_sources: int
) -> Iterator[Pool]:
    """Put the tickets in a pool, which other requests may share, and withdraw any that are left."""
    pool = Pool(task, decoder, most_sources)
    if (shared := shared_batches.get()) and task.joins_batches:
        pool = shared.batches.setdefault((type(decoder), decoder.settings.model_dump_json()), pool)
    pool.waiting.extend(tickets)
    try:
        yield pool
    finally:
        pool.withdraw(set(tickets))


def decode_all(
    task: "GeneratingTask", decoder: Decoder, jobs: list[Job], most_sources: int
) -> Iterator[tuple[Job, Outputs]]:
    """Each job with its outputs, as they finish. The jobs come longest first."""
    if not (isinstance(decoder, SearchingDecoder) and task.joins_batches):
        most = _MOST_TOKENS[task.backend.device]
        for batch in batches(jobs, lambda job: max(len(job[0]), _TOKENS_A_ROW), most_sources, most):
            yield from zip(batch, decoder.decode(task.step(*zip(*batch, strict=True))), strict=True)
        return
    finished = deque[Ticket]()
    with queued(task, decoder, [Ticket(job, finished) for job in jobs], most_sources) as pool:
        for _ in jobs:
            while not finished:
                pool.wait()
            ticket = finished.popleft()
            yield ticket.job, ticket.outputs
