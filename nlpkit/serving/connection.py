"""A time limit on sending a request. uvicorn has none, for the headers or for the body."""

from asyncio import TimerHandle, Transport
from http import HTTPStatus
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from nlpkit.serving.guard import STOPPING, problem


class Connection(HttpToolsProtocol):
    seconds: ClassVar[float]
    _timer: TimerHandle | None = None
    """Runs while a request is awaited or partly read."""

    @classmethod
    def limited_to(cls, seconds: float) -> type["Connection"]:
        return type(cls.__name__, (cls,), {"seconds": seconds})

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: Any) -> None:
        self._start_timer()  # Blank lines begin no message, but stop uvicorn's keep-alive timer.
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._start_timer()
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._stop_timer()
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._timer and not self._owes_an_answer():
            self._refuse(503, STOPPING)
        else:
            super().shutdown()

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self.seconds, self._expire)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _expire(self) -> None:
        self._timer = None
        if self._owes_an_answer():
            self._start_timer()
        else:
            self._refuse(408, f"A request must arrive whole within {self.seconds:g} seconds.")

    def _owes_an_answer(self) -> bool:
        """Whether an earlier request on this connection arrived whole and is being answered."""
        cycle = self.cycle
        return bool(self.pipeline or (cycle and not (cycle.more_body or cycle.response_complete)))

    def _refuse(self, status: int, message: str) -> None:
        if not self.transport.is_closing():
            response = problem(status, message)
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
            lines += [*map(b": ".join, response.raw_headers), b"connection: close", b""]
            self.transport.write(b"\r\n".join([*lines, response.body]))
            self.transport.close()
