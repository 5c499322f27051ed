"""What the routes share: the models, the limits and the way to the batcher."""

import asyncio
import json
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from starlette.exceptions import HTTPException

from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.task import Column, Row
from nlpkit.engine.data.cells import cell_text, row_characters
from nlpkit.engine.data.readers import checked_rows
from nlpkit.engine.inference.model import Model
from nlpkit.engine.inference.search.index import Index
from nlpkit.serving.batcher import Batcher, Compute, QueueFullError, StoppedError
from nlpkit.serving.guard import STOPPING, Refusal

logger = logging.getLogger(__name__)


class ServerSettings(Settings):
    max_body: PositiveInt = Field(1_048_576, description="Bytes in a request's body")
    max_batch: PositiveInt = Field(256, description="Inputs in one request")
    max_text: PositiveInt = Field(20_000, description="Characters in one text")
    max_queue: PositiveInt = Field(2048, description="Inputs accepted and not yet answered")
    writable: bool = Field(False, description="Let clients add, replace and delete an index's rows")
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

    @property
    def chats(self) -> bool:
        task = self.model.task
        return bool(task.decoder) and [own.kind for own in task.input_columns] == ["messages"]


def failure(error: Exception) -> HTTPException:
    logger.error("A request failed: %r", error)
    return HTTPException(500, "The model failed on this request.")


class Service:
    def __init__(
        self, served: Mapping[str, Served], batcher: Batcher, limits: ServerSettings
    ) -> None:
        self._served, self._batcher, self._limits = served, batcher, limits

    def _choose(
        self, name: str | None, suits: Callable[[Served], bool], field: str = "model"
    ) -> tuple[str, Served]:
        served = self._served
        names = suitable = [key for key, own in served.items() if suits(own)] or list(served)
        if name is not None:
            names = [key for key, own in served.items() if name in (key, own.given_as)]
            names = names or [key for key, own in served.items() if name == own.model.name]
        if len(names) != 1:
            fault = "Several models could answer" if names else f"There is no model {name!r:.80}"
            choices = f'{fault}. Give a "{field}", one of: {", ".join(suitable)}.'
            status, code = (400, None) if names else (404, "model_not_found")
            raise Refusal(status, choices, field, code)
        return names[0], self._served[names[0]]

    def _rows(self, inputs: Any, columns: Sequence[Column], each: int = 1) -> list[Row]:
        limits, inputs = self._limits, [inputs] if isinstance(inputs, str) else inputs
        if len(inputs) * each > (most := min(limits.max_batch, limits.max_queue)):
            samples = ", counting each of its n samples" * (each > 1)
            raise HTTPException(413, f"A request may have {most:,} inputs{samples}.")
        names = [column.name for column in columns]
        for n, item in enumerate(inputs, 1):
            if isinstance(item, dict) and item.keys() != set(names):
                keys = json.dumps(names, ensure_ascii=False)
                raise NlpkitError(
                    f"Input {n} must have the keys {keys}, or be a list of their values in order."
                )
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
        rows: list[Any],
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
        except (NlpkitError, Refusal):
            raise
        except Exception as error:
            raise failure(error) from error
        finally:
            gone.cancel()
