"""The routes."""

import asyncio
import base64
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata, resources
from typing import Any, Literal

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)
from starlette.exceptions import HTTPException

from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.task import Column, EmbeddingTask, Row
from nlpkit.engine.data.cells import cell_text, row_characters
from nlpkit.engine.data.formats.python_rows import plain
from nlpkit.engine.data.readers import checked_rows
from nlpkit.engine.inference.index import Index
from nlpkit.engine.inference.model import TEXT, Model
from nlpkit.serving.batcher import Batcher, Compute, QueueFullError, StoppedError
from nlpkit.serving.guard import PAGE_FILES, STOPPING, Guard, problem

logger = logging.getLogger(__name__)

_HIT_COST = 4
"""Fetching and measuring one hit's row, counted in characters of a query."""
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'"
)


class ServerSettings(Settings):
    max_body: PositiveInt = Field(1_048_576, description="Bytes in a request's body")
    max_batch: PositiveInt = Field(256, description="Inputs in one request")
    max_text: PositiveInt = Field(20_000, description="Characters in one text")
    max_queue: PositiveInt = Field(2048, description="Inputs accepted and not yet answered")
    read_seconds: PositiveFloat = Field(30, description="Time for a client to send a request")
    grace_seconds: NonNegativeFloat = Field(
        8, description="Time to finish accepted requests after Ctrl-C or SIGTERM"
    )


@dataclass(frozen=True)
class Served:
    model: Model
    index: Index | None = None
    given_as: str | None = None
    unfinished: bool = False
    """Whether the model is the best checkpoint so far of a run that had not finished."""

    @property
    def predicts(self) -> bool:
        try:
            self.model.task.require_predictions()
        except NlpkitError:
            return False
        return True


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = Field(None, description="Needed only if several could answer")


class PredictRequest(_Request):
    inputs: str | list[str | list[Any]] = Field(
        validation_alias=AliasChoices("inputs", "input", "texts", "text"),
        description="A text, or a list of texts or of rows with a value for each input column",
    )
    n: int | None = Field(None, ge=1, le=8, description="Sample this many different outputs each")
    seed: int | None = Field(None, ge=0, lt=2**32, description="For the samples")
    max_tokens: int | None = Field(None, ge=1, le=1024, description="The longest output")


class _Response(BaseModel):
    model: str
    characters_read: list[int | None] = Field(
        default_factory=list,
        description="Present if an input was cut: for each, the characters read, or null for all",
    )


class PredictResponse(_Response):
    outputs: list[Any]


class SearchRequest(_Request):
    queries: str | list[str] = Field(validation_alias=AliasChoices("queries", "query"))
    k: int = Field(10, ge=1, le=100)


class SearchResponse(_Response):
    results: list[list[dict[str, Any]]]


class EmbeddingsRequest(_Request):
    input: str | list[str]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    user: str | None = None


class Routes:
    def __init__(
        self, served: Mapping[str, Served], batcher: Batcher, limits: ServerSettings
    ) -> None:
        self._served, self._batcher, self._limits = served, batcher, limits

    async def health(self) -> dict[str, Any]:
        return {"status": "ok", "unanswered": self._batcher.unanswered}

    async def models(self) -> dict[str, Any]:
        """The models, as OpenAI lists them, with what each does."""
        listed = [
            {"id": name, "object": "model", "created": 0, "owned_by": "nlpkit", **_about(own)}
            for name, own in self._served.items()
        ]
        return {"object": "list", "data": listed}

    async def predict(self, request: PredictRequest, client: Request) -> PredictResponse:
        """One output for each input, in order."""
        name, served = self._choose(request.model, lambda own: own.predicts)
        if served.index is not None and not served.predicts:
            raise NlpkitError(f"{name} is an index. Send its queries to /search.")
        served.model.task.require_predictions()
        changes = _decoding_changes(request, name, served.model)
        model = served.model.varied(**changes) if changes else served.model
        rows = self._rows(request.inputs, model.task.input_columns)

        def compute(batch: list[Any]) -> list[Any]:
            outputs = plain(model.predict(batch))
            if isinstance(outputs[0], dict):  # which has the count already
                return [(output, output.get("characters_read")) for output in outputs]
            return list(zip(outputs, model.characters_read(batch), strict=True))

        written = getattr(model.task.settings, "max_target_length", None) or 0
        costs = [(row_characters(row) + written) * model.results_per_input for row in rows]
        kind, joins = (name, *changes.items()), model.task.joins_batches
        answers = await self._compute(client, kind, compute, rows, costs, joins)
        outputs = [output for output, _ in answers]
        return PredictResponse(model=name, outputs=outputs, **_if_cut(answers))

    async def search(self, request: SearchRequest, client: Request) -> SearchResponse:
        """Each query's nearest rows, best first."""
        name, served = self._choose(request.model, lambda own: own.index is not None)
        if (index := served.index) is None:
            raise NlpkitError(f"{name} is not an index. Serve a folder that `nlpkit index` made.")

        def compute(batch: list[Any]) -> list[Any]:
            read = index.model.characters_embedded(batch, "query")
            return list(zip(index.search(batch, request.k), read, strict=True))

        rows, kind = self._rows(request.queries, [TEXT]), (name, "search", request.k)
        costs = [row_characters(row) + _HIT_COST * request.k for row in rows]
        answers = await self._compute(client, kind, compute, rows, costs)
        return SearchResponse(model=name, results=[hits for hits, _ in answers], **_if_cut(answers))

    async def embeddings(self, request: EmbeddingsRequest, client: Request) -> JSONResponse:
        """The same request and reply as OpenAI's. The vectors are those of `nlpkit embed`."""
        name, served = self._choose(
            request.model, lambda own: isinstance(own.model.task, EmbeddingTask)
        )
        model, rows = served.model, self._rows(request.input, [TEXT])
        if request.dimensions not in (None, model.dimension):
            raise NlpkitError(f"{name}'s vectors have {model.dimension} dimensions.")

        def compute(batch: list[Any]) -> list[Any]:
            counts = map(len, model.task.tokenizer.encode([text for (text,) in batch]))
            read = model.characters_embedded(batch)
            return list(zip(model.embed(batch), counts, read, strict=True))

        answers = await self._compute(client, (name, "embed"), compute, rows)
        as_text = request.encoding_format == "base64"
        data = [
            {"object": "embedding", "index": n, "embedding": _encoded(vector, as_text)}
            | ({} if read is None else {"characters_read": read})
            for n, (vector, _, read) in enumerate(answers)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(n for _, n, _ in answers))
        return JSONResponse({"object": "list", "data": data, "model": name, "usage": usage})

    def _choose(self, name: str | None, suits: Callable[[Served], bool]) -> tuple[str, Served]:
        served = self._served
        names = suitable = [key for key, own in served.items() if suits(own)] or list(served)
        if name is not None:
            names = [key for key, own in served.items() if name in (key, own.given_as)]
            names = names or [key for key, own in served.items() if name == own.model.name]
        if len(names) != 1:
            fault = "Several models could answer" if names else f"There is no model {name!r:.80}"
            choices = f'{fault}. Give a "model", one of: {", ".join(suitable)}.'
            raise HTTPException(400 if names else 404, choices)
        return names[0], self._served[names[0]]

    def _rows(self, inputs: Any, columns: Sequence[Column]) -> list[Row]:
        limits, inputs = self._limits, [inputs] if isinstance(inputs, str) else inputs
        if len(inputs) > (most := min(limits.max_batch, limits.max_queue)):
            raise HTTPException(413, f"A request may have {most:,} inputs.")
        rows = list(checked_rows(inputs, columns))
        for n, row in enumerate(rows, 1):
            if any(len(cell_text(value, " ")) > limits.max_text for value in row):
                raise HTTPException(413, f"Input {n} has over {limits.max_text:,} characters.")
        return rows

    async def _compute(
        self,
        client: Request,
        kind: Hashable,
        compute: Compute,
        rows: list[Row],
        costs: Sequence[int] = (),
        joins: bool = False,
    ) -> Sequence[Any]:
        costs = costs or list(map(row_characters, rows))
        # The body has been read, so all that is left to receive is that the client has gone.
        gone = asyncio.ensure_future(client.receive())
        try:
            answer = self._batcher.submit(kind, compute, rows, costs, joins)
            gone.add_done_callback(lambda _: answer.cancel())
            return await asyncio.wrap_future(answer)
        except asyncio.CancelledError:
            if gone.done():
                raise HTTPException(499, "The client has gone.") from None
            raise
        except QueueFullError:
            raise HTTPException(429, "The queue is full. Try again in a moment.") from None
        except StoppedError:
            raise HTTPException(503, STOPPING) from None
        except NlpkitError:
            raise
        except Exception as error:
            logger.error("A request failed: %r", error)
            raise HTTPException(500, "The model failed on this request.") from error
        finally:
            gone.cancel()


def _decoding_changes(request: PredictRequest, name: str, model: Model) -> dict[str, Any]:
    """The settings that a request asks for. One that would have no effect is refused."""
    changes: dict[str, Any] = {}
    decoder = model.task.decoder
    if request.n:
        if not decoder:
            raise NlpkitError(f"{name} doesn't generate, so it takes no n.")
        changes = {"decoder": "sampling", "n": request.n}
    if request.seed is not None:
        if not decoder:
            raise NlpkitError(f"{name} doesn't generate, so it takes no seed.")
        if not (request.n or hasattr(decoder.settings, "seed")):
            raise NlpkitError(f'A seed is for samples. To have {name} sample, add "n": 1 or more.')
        changes["seed"] = request.seed
    if request.max_tokens:
        if not hasattr(model.task.settings, "max_target_length"):
            raise NlpkitError(f"{name} takes no max_tokens.")
        changes["max_target_length"] = request.max_tokens
    return changes


def _if_cut(answers: Sequence[tuple[Any, int | None]]) -> dict[str, Any]:
    counts = [count for _, count in answers]
    return {"characters_read": counts} if any(count is not None for count in counts) else {}


def _about(served: Served) -> dict[str, Any]:
    task = served.model.task
    shows = served.model.output_kind if served.predicts else "similarity"
    shows = shows if served.index is None else "search"
    inputs = {"search": ["query"], "similarity": ["first text", "second text"]}
    about: dict[str, Any] = {
        "task": served.model.choices.task_name,
        "shows": shows,
        "inputs": inputs.get(shows, [column.name for column in task.input_columns]),
        "output": task.columns[-1].name,
    }
    if isinstance(task, EmbeddingTask):
        about |= {"similarity": task.similarity, "threshold": task.facts.get("threshold")}
    return about | ({"unfinished": True} if served.unfinished else {})


def _fault(error: dict[str, Any]) -> str:
    place = error["loc"][1:]
    if error["type"] == "json_invalid":
        return f"The body is not JSON: {error['ctx']['error']} (character {place[0] + 1})."
    if len(place) > 1:  # pydantic has a complaint for each type that the field could have been
        return f'"{place[0]}" must be a text or a list of texts.'
    return f'"{place[0]}": {error["msg"]}.' if place else "The body must be a JSON object."


def _encoded(vector: Any, as_text: bool) -> Any:
    if not as_text:
        return vector.tolist()
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()


def create_app(
    served: Mapping[str, Served], batcher: Batcher, limits: ServerSettings, api_key: str | None
) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from outside.
    app = FastAPI(title="nlpkit", version=metadata.version("nlpkit"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, api_key=api_key, most_bytes=limits.max_body)
    routes, files = Routes(served, batcher, limits), resources.files(__package__)
    app.post("/predict", response_model_exclude_unset=True)(routes.predict)
    app.post("/search", response_model_exclude_unset=True)(routes.search)
    app.post("/v1/embeddings")(routes.embeddings)
    app.get("/v1/models")(routes.models)
    app.get("/health")(routes.health)

    async def page(request: Request) -> Response:
        name, media_type = PAGE_FILES[request.scope["path"]]
        headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache"}
        return Response((files / name).read_bytes(), headers=headers, media_type=media_type)

    for path in PAGE_FILES:
        app.get(path, include_in_schema=False)(page)

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        message = error.detail
        if isinstance(error.__cause__, UnicodeDecodeError):
            message = "The body is not UTF-8."
        elif error.status_code == 405 or "route" not in request.scope:
            known = app.openapi()["paths"].items()
            listed = ", ".join(f"{verb.upper()} {path}" for path, own in known for verb in own)
            message = f"There is no such route. There are: {listed}."
        return problem(error.status_code, message)

    @app.exception_handler(NlpkitError)
    async def mistaken(_: Request, error: NlpkitError) -> Response:
        return problem(400, str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        return problem(422, " ".join(list(dict.fromkeys(map(_fault, error.errors())))[:3]))

    return app
