"""OpenAI's /v1/chat/completions and /v1/completions. All of a model's requests share one batch."""

import asyncio
import copy
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from nlpkit.core.decoder import SamplingParams
from nlpkit.core.task import Row
from nlpkit.engine.settings import pick
from nlpkit.plugins.decoders.nucleus import Nucleus
from nlpkit.plugins.tasks.generation.streaming import TextStream, follow, spells_as_it_goes
from nlpkit.plugins.tasks.generation.task import GeneratingTask
from nlpkit.serving.completion_requests import ChatRequest, CompletionRequest, Sampled
from nlpkit.serving.events import Feed, Outlet, Piece, event_stream
from nlpkit.serving.guard import Refusal
from nlpkit.serving.service import Served, Service

# The running batch limits its own tokens, so a choice costs the same however long it is. Requests
# of up to 16 choices are then all small ones to the batcher, and have one lane.
_CHOICE_COST = 64
# A model whose batches can't be joined takes turns, in a lane for each request. As medium requests,
# they don't shut small ones out.
_LONE_CHOICE_COST = 2048


@dataclass(frozen=True)
class _Choice:
    task: GeneratingTask
    row: Row
    sampling: SamplingParams
    stop: Sequence[str]
    outlet: Outlet
    param: str
    """The request's name for the row."""


class Completions(Service):
    async def chat_completions(self, request: ChatRequest, client: Request) -> Response:
        """The same request and reply as OpenAI's, for a chat model."""
        name, served = self._choose(request.model, lambda own: own.chats and _completes(own))
        if not served.chats:
            raise Refusal(400, f"{name} is not a chat model. Use /predict.", "model")
        return await self._complete(request, client, name, [[request.conversation]])

    async def completions(self, request: CompletionRequest, client: Request) -> Response:
        """The same as OpenAI's. A chat model continues the prompt, without its template."""
        name, served = self._choose(request.model, _completes)
        prompts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
        if not (prompts and all(prompts)):
            raise Refusal(400, "A prompt is empty.", "prompt")
        if not served.chats:
            return await self._complete(request, client, name, prompts)
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return await self._complete(request, client, name, turns, template=False)

    async def _complete(
        self, request: Sampled, client: Request, name: str, inputs: list[Any], **settings: Any
    ) -> Response:
        model = self._served[name].model
        if not _completes(self._served[name]):
            raise Refusal(400, f"{name} doesn't complete texts. Use /predict.", "model")
        request.refuse_unapplied()
        if most := request.max_completion_tokens or request.max_tokens:
            settings["max_target_length"] = min(most, model.task.backbone.max_positions)
        task = _sampling(model.task, settings)
        rows, reply = self._rows(inputs, task.input_columns, request.n), _Reply(request, name)
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        feed, param = Feed(), "messages" if reply.is_chat else "prompt"
        choices = [
            _Choice(
                task,
                row,
                SamplingParams(request.temperature, request.top_p, (sample, seed)),
                request.stop,
                Outlet(feed if request.stream else None, place * request.n + sample),
                param,
            )
            for place, row in enumerate(rows)
            for sample in range(request.n)
        ]
        joins = task.joins_batches
        kind, cost = ((name, "complete"), _CHOICE_COST) if joins else (feed, _LONE_CHOICE_COST)
        compute = partial(_generate, most_sources=model.batch_size)
        work = self._compute(client, kind, compute, choices, [cost] * len(choices), joins)
        if request.stream:
            return await event_stream(reply.chunks(feed, asyncio.ensure_future(work)))
        streams = await work
        return JSONResponse(reply.whole([own.outlet.text for own in choices], streams))


def _completes(served: Served) -> bool:
    task = served.model.task
    is_generator = isinstance(task, GeneratingTask) and len(task.input_columns) == 1
    return is_generator and served.predicts and spells_as_it_goes(task)


def _sampling(served: Any, settings: dict[str, Any]) -> GeneratingTask:
    """The task with the decoder for completions. Of its own decoder, only the rules are kept."""
    task: GeneratingTask = copy.copy(served)
    task.decoder = Nucleus(
        pick(Nucleus.Settings, served.decoder.settings.model_dump(exclude_unset=True))
    )
    task.settings = task.settings.model_copy(update=settings)
    return task


def _generate(choices: list[_Choice], most_sources: int) -> list[TextStream]:
    for own in choices:
        if (read := own.task.characters_read([own.row])[0]) is not None:
            message = f'The model reads only {read:,} characters of "{own.param}". Shorten it.'
            raise Refusal(400, message, own.param, "context_length_exceeded")
        own.outlet.restart()
    streams = [TextStream(own.task, own.row, own.sampling, own.stop) for own in choices]
    for pieces in follow(streams, most_sources):
        for n, piece in pieces.items():
            choices[n].outlet.send(piece, streams[n].finish_reason)
    return streams


class _Reply:
    """The JSON of one request's answer."""

    def __init__(self, request: Sampled, model: str) -> None:
        self._request, self.is_chat = request, isinstance(request, ChatRequest)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, texts: Sequence[str], streams: Sequence[TextStream]) -> dict[str, Any]:
        choices = [
            _choice(n, own.finish_reason)
            | (
                {"message": {"role": "assistant", "content": text}}
                if self.is_chat
                else {"text": text}
            )
            for n, (text, own) in enumerate(zip(texts, streams, strict=True))
        ]
        return self._head | {"choices": choices, "usage": self._usage(streams)}

    async def chunks(self, feed: Feed, work: "asyncio.Future[Any]") -> AsyncIterator[list[Any]]:
        counts, begun = self._request.stream_options.include_usage, set[int]()
        head = self._head | ({"usage": None} if counts else {})
        async for pieces in feed.batches(work):
            deltas = [delta for piece in pieces for delta in self._deltas(piece, begun)]
            yield [head | {"choices": [delta]} for delta in deltas]
        if counts:
            yield [head | {"choices": [], "usage": self._usage(work.result())}]

    def _deltas(self, piece: Piece, begun: set[int]) -> list[dict[str, Any]]:
        """A chat's role, its text and its end each have a chunk of their own."""
        n, text, reason = piece
        if not self.is_chat:
            return [_choice(n, reason) | {"text": text}]
        deltas = [] if n in begun else [{"role": "assistant", "content": ""}]
        begun.add(n)
        deltas += [{"content": text}] if text else []
        ends: list[dict[str, Any]] = [_choice(n, reason) | {"delta": {}}] if reason else []
        return [_choice(n, None) | {"delta": delta} for delta in deltas] + ends

    def _usage(self, streams: Sequence[TextStream]) -> dict[str, int]:
        read = sum(own.prompt_tokens for own in streams[:: self._request.n])
        written = sum(own.completion_tokens for own in streams)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _choice(index: int, finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, "logprobs": None, "finish_reason": finish_reason}
