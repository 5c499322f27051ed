"""Carry text from the thread that computes to a client, as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from nlpkit.core.errors import NlpkitError
from nlpkit.serving.guard import error_body

# The second asks nginx not to gather the events.
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Piece(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None


class Feed:
    """One request's pieces, on their way to the event loop."""

    def __init__(self) -> None:
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._pieces: list[Piece] = []

    def put(self, piece: Piece) -> None:
        """For the thread that computes."""
        self._loop.call_soon_threadsafe(self._receive, piece)

    def _receive(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._changed.set()

    async def batches(self, work: "asyncio.Future[Any]") -> AsyncIterator[list[Piece]]:
        """The pieces that have come since the last batch, until the work ends or fails."""

        def ended(_: object) -> None:
            self._changed.set()
            if not work.cancelled():
                work.exception()  # or asyncio logs it, if the client has gone

        work.add_done_callback(ended)
        try:
            while self._pieces or not work.done():
                await self._changed.wait()
                self._changed.clear()
                pieces, self._pieces = self._pieces, []
                if pieces:
                    yield pieces
            work.result()
        finally:
            work.cancel()


class Outlet:
    """One output's text. It is sent only once, though a batch that fails is computed again."""

    def __init__(self, feed: Feed | None, choice: int = 0) -> None:
        self._feed, self._choice = feed, choice
        self.restart()
        self._sent, self._has_ended = "", False

    def restart(self) -> None:
        self.text = ""

    def send(self, piece: str, finish_reason: str | None = None) -> None:
        start = len(self.text)
        self.text += piece
        if self._feed is None:
            return
        again = self._sent[start : start + len(piece)]
        if not piece.startswith(again):
            raise ValueError("an output changed when it was computed again")
        if (new := piece[len(again) :]) or (finish_reason and not self._has_ended):
            self._sent, self._has_ended = self._sent + new, bool(finish_reason)
            self._feed.put(Piece(self._choice, new, finish_reason))


async def event_stream(batches: AsyncIterator[Sequence[Any]]) -> StreamingResponse:
    """Waits for the first events, so that a request that fails before them gets its own status."""
    first = await anext(batches)

    async def body() -> AsyncIterator[str]:
        yield _encoded(first)
        try:
            async for events in batches:
                yield _encoded(events)
        except HTTPException as error:
            yield _encoded([error_body(error.status_code, error.detail)])
        except NlpkitError as error:
            yield _encoded([error_body(400, str(error))])
        else:
            yield "data: [DONE]\n\n"

    return StreamingResponse(body(), media_type="text/event-stream", headers=_HEADERS)


def _encoded(events: Sequence[Any]) -> str:
    # In ASCII, as some clients split lines at U+2028 too.
    return "".join(f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events)
