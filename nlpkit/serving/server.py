"""Load the models, listen, and compute until a signal comes."""

import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import uvicorn

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.files import user_path
from nlpkit.engine.index import Index
from nlpkit.engine.loading import load
from nlpkit.engine.settings import keys, pick
from nlpkit.serving.app import Served, ServerSettings, create_app
from nlpkit.serving.batcher import Batcher
from nlpkit.serving.guard import is_loopback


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
    batcher = Batcher(limits.max_queue)
    app = create_app(served, batcher, limits, api_key)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))

    def listen() -> None:
        try:
            server.run([listener])  # which returns once what it accepted has been answered
        finally:
            batcher.close()

    def stop(*_: object) -> None:
        server.force_exit, server.should_exit = server.should_exit, True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    batcher.work()  # here, as the frameworks keep their thread counts and modes by thread
    thread.join()


def _load(models: Sequence[str], settings: dict[str, Any]) -> dict[str, Served]:
    served = {}
    names = [user_path(m).resolve().name if user_path(m).is_dir() else m for m in models]
    for model, name in zip(models, names, strict=True):
        try:
            index = Index(model, **settings) if Index.exists(model) else None
            own = Served(load(model, **settings) if index is None else index.model, index, model)
        except NlpkitError as error:
            raise NlpkitError(f"Can't serve {model}: {error}") from error
        # One input now, so that the first request doesn't wait for weights to be packed.
        with suppress(NlpkitError):
            inputs = [["1"] * len(own.model.task.input_columns)]
            own.model.predict(inputs) if own.predicts else own.model.embed("1")
        served[name if names.count(name) == 1 else model] = own
    return served
