"""Load the models, listen, and compute until a signal comes."""

import asyncio
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI

from nlpkit.core.backbone import Backbone
from nlpkit.core.errors import NlpkitError
from nlpkit.engine.files import user_path
from nlpkit.engine.inference.model import load
from nlpkit.engine.inference.search.index import Index
from nlpkit.engine.models.run_folder import RunFolder
from nlpkit.engine.settings import keys, pick
from nlpkit.serving.app import create_app
from nlpkit.serving.batcher import SLICE_COSTS, Batcher
from nlpkit.serving.connection import Connection
from nlpkit.serving.guard import is_loopback
from nlpkit.serving.service import Served, ServerSettings

_SECONDS_TO_SEND = 1


def serve(
    models: Sequence[str],
    host: str,
    port: int,
    api_key: str | None,
    announce: Callable[[str], None],
    **settings: Any,
) -> None:
    if not api_key and not is_loopback(host):
        raise NlpkitError(f"Others can reach {host}, so it needs a key: set NLPKIT_API_KEY.")
    limits = pick(ServerSettings, settings)
    settings = {key: value for key, value in settings.items() if key not in keys(ServerSettings)}
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    served = _load(models, settings)
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise NlpkitError(
            f"Can't listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    slice_cost = min(SLICE_COSTS[own.model.task.backend.device] for own in served.values())
    batcher = Batcher(limits.max_queue, slice_cost)
    server = _Server(create_app(served, batcher, limits, api_key), batcher, limits)

    def listen() -> None:
        try:
            server.run([listener])
        finally:
            batcher.give_up()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.stop)
    announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    # The frameworks keep their thread counts and modes by thread, so the work is done on this one.
    with ExitStack() as modes:
        for own in served.values():
            _pause_before_passes(own.model.task.backbone, batcher)
            # Otherwise a slice that ends would turn gradients back on for one that is paused.
            modes.enter_context(own.model.task.backend.inference())
        batcher.work()
    thread.join()


class _Server(uvicorn.Server):
    """After a signal it answers what it can in the grace period, and gives the rest 503."""

    def __init__(self, app: FastAPI, batcher: Batcher, limits: ServerSettings) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection.limited_to(limits.read_seconds),
                ws="none",
                lifespan="off",
                log_level="warning",
                access_log=False,
            )
        )
        self._batcher, self._grace, self._deadline = batcher, limits.grace_seconds, 0.0

    def stop(self, *_: object) -> None:
        """A second signal ends the grace period."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._grace)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        while time.monotonic() < self._deadline and not closing.done():
            await asyncio.wait([closing], timeout=0.1)
        self._batcher.give_up()
        await asyncio.wait([closing], timeout=_SECONDS_TO_SEND)
        closing.cancel()  # Whoever is still connected isn't reading the answer.


def _pause_before_passes(backbone: Backbone, batcher: Batcher) -> None:
    """Every task computes through `forward` for each batch, and `extend` for each decoding step."""

    def paused(compute: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        batcher.pause()
        with batcher.uninterrupted():
            return compute(*arguments, **keywords)

    # Steps that are repeated together may be being recorded, so they aren't parted.
    arrays = backbone.backend.arrays
    for owner, name in ((backbone, "forward"), (backbone, "extend"), (arrays, "repeat")):
        setattr(owner, name, partial(paused, getattr(owner, name)))


def _load(models: Sequence[str], settings: dict[str, Any]) -> dict[str, Served]:
    served = {}
    names = [user_path(m).resolve().name if user_path(m).is_dir() else m for m in models]
    for model, name in zip(models, names, strict=True):
        try:
            index = Index(model, **settings) if Index.exists(model) else None
            loaded = load(model, **settings) if index is None else index.model
        except NlpkitError as error:
            raise NlpkitError(f"Can't serve {model}: {error}") from error
        own = Served(loaded, index, model, RunFolder(loaded.folder).is_under_way)
        # One input now, so that the first request doesn't wait for weights to be packed.
        with suppress(NlpkitError):
            inputs = [["1"] * len(own.model.task.input_columns)]
            own.model.predict(inputs) if own.predicts else own.model.embed("1")
        served[name if names.count(name) == 1 else model] = own
    return served
