"""The routes that predict and embed, and that describe the server."""

import asyncio
import base64
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

import numpy as np
from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import EmbeddingTask, Row
from nlpkit.engine.data.cells import row_characters
from nlpkit.engine.data.conversations import is_conversation
from nlpkit.engine.data.formats.python_rows import plain
from nlpkit.engine.inference.model import TEXT, Model
from nlpkit.serving.events import Feed, Outlet, event_stream
from nlpkit.serving.service import Served, Service


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = Field(None, description="Needed only if several could answer")


class PredictRequest(Body):
    inputs: str | list[str | list[Any] | dict[str, Any]] = Field(
        validation_alias=AliasChoices("inputs", "input", "texts", "text", "messages"),
        description="A text, or a list of texts or of rows. A row is a list or an object, with a "
        "value for each input column. A chat model also takes one list of messages",
    )
    n: int | None = Field(None, ge=1, le=8, description="Sample this many different outputs each")
    seed: int | None = Field(None, ge=0, lt=2**32, description="For the samples")
    max_tokens: int | None = Field(None, ge=1, le=1024, description="The longest output")
    stream: bool = Field(False, description="Send one input's text as it comes, as events")


class Reply(BaseModel):
    model: str
    characters_read: list[int | None] = Field(
        default_factory=list,
        description="Present if an input was cut: for each, the characters read, or null for all",
    )


class PredictResponse(Reply):
    outputs: list[Any]


class EmbeddingsRequest(Body):
    input: str | list[str]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    role: Literal["query", "document"] | None = Field(None, description="Use this role's prompt")
    user: str | None = None


class Routes(Service):
    async def health(self) -> dict[str, Any]:
        return {"status": "ok", "unanswered": self._batcher.unanswered}

    async def models(self) -> dict[str, Any]:
        """The models, as OpenAI lists them, with what each does."""
        listed = [
            {"id": name, "object": "model", "created": 0, "owned_by": "nlpkit", **_about(own)}
            for name, own in self._served.items()
        ]
        return {"object": "list", "data": listed}

    async def predict(self, request: PredictRequest, client: Request) -> Any:
        """One output for each input, in order."""
        name, served = self._choose(request.model, lambda own: own.predicts)
        if served.index is not None and not served.predicts:
            raise NlpkitError(f"{name} is an index. Send its queries to /search.")
        served.model.task.require_predictions()
        changes = _decoding_changes(request, name, served.model)
        model = served.model.varied(**changes) if changes else served.model
        inputs = request.inputs
        if is_conversation(inputs, model.task.input_columns):
            inputs = [inputs]
        rows = self._rows(inputs, model.task.input_columns)

        def compute(batch: list[Any]) -> list[Any]:
            outputs = plain(model.predict(batch))
            if isinstance(outputs[0], dict):  # which has the count already
                return [(output, output.get("characters_read")) for output in outputs]
            return list(zip(outputs, model.characters_read(batch), strict=True))

        written = getattr(model.task.settings, "max_target_length", None) or 0
        costs = [(row_characters(row) + written) * model.results_per_input for row in rows]
        kind, joins = (name, *changes.items()), model.task.joins_batches
        if not request.stream:
            return _prediction(name, await self._compute(client, kind, compute, rows, costs, joins))
        if not model.task.decoder:
            raise NlpkitError(f"{name} doesn't generate, so it takes no stream.")
        if len(rows) != 1:
            raise NlpkitError(f"A request that streams has one input, and this has {len(rows)}.")

        def stream(batch: list[tuple[Row, Outlet]]) -> list[Any]:
            return [_streamed(model, *own) or compute([own[0]])[0] for own in batch]

        feed = Feed()
        jobs, lane = [(rows[0], Outlet(feed))], (kind, "stream") if joins else feed
        work = asyncio.ensure_future(self._compute(client, lane, stream, jobs, costs, joins))

        async def events() -> AsyncIterator[list[Any]]:
            async for pieces in feed.batches(work):
                yield [{"text": piece.text} for piece in pieces]
            yield [_prediction(name, work.result()).model_dump(exclude_unset=True)]

        return await event_stream(events())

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
            read = model.characters_embedded(batch, request.role)
            return list(zip(model.embed(batch, request.role), counts, read, strict=True))

        answers = await self._compute(client, (name, "embed", request.role), compute, rows)
        as_text = request.encoding_format == "base64"
        data = [
            {"object": "embedding", "index": n, "embedding": _encoded(vector, as_text)}
            | ({} if read is None else {"characters_read": read})
            for n, (vector, _, read) in enumerate(answers)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(n for _, n, _ in answers))
        return JSONResponse({"object": "list", "data": data, "model": name, "usage": usage})


def _streamed(model: Model, row: Row, outlet: Outlet) -> tuple[str, int | None] | None:
    """Send the row's text as it comes, if it can be given so."""
    if (pieces := model.task.text_pieces(row)) is None:
        return None
    outlet.restart()
    for piece in pieces:
        outlet.send(piece)
    return outlet.text, model.task.characters_read([row])[0]


def _prediction(name: str, answers: Sequence[tuple[Any, int | None]]) -> PredictResponse:
    outputs = [output for output, _ in answers]
    return PredictResponse(model=name, outputs=outputs, **if_cut(answers))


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


def if_cut(answers: Sequence[tuple[Any, int | None]]) -> dict[str, Any]:
    counts = [count for _, count in answers]
    return {"characters_read": counts} if any(count is not None for count in counts) else {}


def _about(served: Served) -> dict[str, Any]:
    task = served.model.task
    shows = served.model.output_kind if served.predicts else "similarity"
    shows = "search" if served.index is not None else "chat" if served.chats else shows
    inputs = {"search": ["query"], "similarity": ["first text", "second text"]}
    about: dict[str, Any] = {
        "task": served.model.choices.task_name,
        "shows": shows,
        "inputs": inputs.get(shows, [column.name for column in task.input_columns]),
        "output": task.columns[-1].name,
        "generates": task.decoder is not None,
    }
    if isinstance(task, EmbeddingTask):
        about |= {"similarity": task.similarity, "threshold": task.facts.get("threshold")}
    return about | ({"unfinished": True} if served.unfinished else {})


def _encoded(vector: Any, as_text: bool) -> Any:
    if not as_text:
        return vector.tolist()
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
