"""Check each request's API key, host and size before any route sees it."""

import hmac
import ipaddress
from typing import Any
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

STOPPING = "The server is stopping. Send the request again once it is back."
PAGE_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/requests.js": ("requests.js", "text/javascript"),
    "/views.js": ("views.js", "text/javascript"),
}
# These hold nothing of the models, and a browser or a load balancer sends no key for them.
_OPEN_PATHS = (*PAGE_FILES, "/health")


class Refusal(HTTPException):
    """An error that names the parameter at fault, and may have one of OpenAI's codes."""

    def __init__(self, status: int, message: str, param: str, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    """In OpenAI's format, so that OpenAI's client shows the message."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    said, named = (
        own and own.encode(errors="backslashreplace").decode() for own in (message, param)
    )
    return {"error": {"message": said, "type": kind, "param": named, "code": code}}


def problem(status: int, message: str, *details: str | None) -> JSONResponse:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return JSONResponse(error_body(status, message, *details), status, headers)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, most_bytes: int) -> None:
        self._app, self._key, self._most_bytes = app, api_key, most_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await refusal(scope, receive, send)
        body = bytearray()
        while True:
            message = await receive()
            if message["type"] != "http.request":
                return
            body += message.get("body", b"")
            if len(body) > self._most_bytes:
                return await self._too_large()(scope, receive, send)
            if not message.get("more_body"):
                break
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = dict(scope["headers"])
        if self._key:
            given = headers.get(b"authorization", b"").removeprefix(b"Bearer ")
            given = headers.get(b"x-api-key", given)
            if scope["path"] not in _OPEN_PATHS and not hmac.compare_digest(
                given, self._key.encode()
            ):
                return problem(401, "Send the API key as: Authorization: Bearer KEY")
        elif not is_loopback(_host_name(headers.get(b"host", b"localhost"))):
            # Otherwise a web page could point a name of its own at this machine, and read answers.
            return problem(403, "With no API key, this server answers only as localhost.")
        if int(headers.get(b"content-length", 0)) > self._most_bytes:
            return self._too_large()
        if (
            scope["method"] == "POST"
            and b"json" not in headers.get(b"content-type", b"").split(b";")[0]
        ):
            return problem(415, "Send JSON, with the header Content-Type: application/json")
        return None

    def _too_large(self) -> JSONResponse:
        return problem(413, f"A request's body may have {self._most_bytes:,} bytes.")


def _host_name(header: bytes) -> str:
    try:
        return urlsplit(f"//{header.decode('latin-1')}").hostname or ""
    except ValueError:
        return ""
