"""What the tasks that read a text's states share: framing, batching and linear heads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Tensor
from nlpkit.core.settings import Settings
from nlpkit.core.task import Row, Task, TaskState
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.tasks.inputs import batches, warn_if_unreadable

T = TypeVar("T")
R = TypeVar("R")

Results: TypeAlias = Sequence[Array] | Array
PerBatch: TypeAlias = Callable[[list["Framed"]], Results | Callable[[], Results]]
"""Gives one result for each of a batch's inputs, or a function that collects them."""

# A device works on this many inputs while the host tokenizes as many more.
_OVERLAPPED_INPUTS = 2048
# Beyond this a batch's activations leave the CPU's caches, and memory grows for nothing.
_MOST_TOKENS = {"cpu": 1536, "gpu": 65536}
# Normalising can lengthen a text, so a byte may make more than one token.
_MOST_TOKENS_A_BYTE = 2


class EncodingSettings(Settings):
    max_length: Annotated[int, Field(ge=8)] | None = Field(
        None, description="The most tokens read at once. Default: the model's limit"
    )


@dataclass(frozen=True)
class Framed:
    """A text or a pair, between its special tokens."""

    ids: tuple[int, ...]
    second_from: int
    """Where the second segment starts, or the length if there is none."""
    cut: bool
    unpooled: int = 0
    """The tokens at its start, such as a prompt's, that pooling leaves out."""


class EncodingTask(Task):
    Settings: ClassVar[type[Settings]] = EncodingSettings

    @classmethod
    def inherit(cls, earlier: TaskState, facts: dict[str, Any]) -> TaskState:
        """A classifier is kept, with its order of labels, only if the labels are the same."""
        labels = earlier.facts.get("labels")
        if labels and sorted(labels) == sorted(facts.get("labels", ())):
            return super().inherit(earlier, facts | {"labels": labels})
        weights = {k: v for k, v in earlier.weights.items() if not k.startswith("classifier.")}
        return super().inherit(replace(earlier, weights=weights), facts)

    @property
    def max_length(self) -> int:
        limit = self.settings.max_length or self.facts.get("max_length")
        return int(min(limit or self.backbone.max_positions, self.backbone.max_positions))

    def room(self, pair: bool = False, limit: int | None = None) -> int:
        """The most tokens of text in one frame. `limit` stands in for `max_length`."""
        separators = pair * (1 + self.tokenizer.doubles_separator)
        return (limit or self.max_length) - len(self.opening) - 1 - separators

    def frame(
        self, first: Sequence[int], second: Sequence[int] | None = None, limit: int | None = None
    ) -> Framed:
        """Too long a pair loses the end of its longer text."""
        start, end = self.opening, self.tokenizer.special_id("end")
        room = self.room(second is not None, limit)
        if second is None:
            ids = (*start, *first[:room], end)
            return Framed(ids, len(ids), len(first) > room)
        doubled = self.tokenizer.doubles_separator
        a, b = _shares([len(first), len(second)], room)
        ids = (*start, *first[:a], *[end] * (1 + doubled), *second[:b], end)
        one_segment = doubled or self.backbone.segment_count == 1
        second_from = len(ids) if one_segment else len(start) + a + 1
        return Framed(ids, second_from, len(first) + len(second) > room)

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        """For a task that gives `frame` each input's text or pair. A pair's counts are added."""
        if any(len(row) > 2 or not all(isinstance(cell, str) for cell in row) for row in inputs):
            return super().characters_read(inputs)
        return self.characters_framed(inputs)

    def characters_framed(
        self, inputs: Sequence[Sequence[str]], limit: int | None = None
    ) -> list[int | None]:
        """How many characters of each text or pair `frame` keeps, or None where it keeps all."""
        counts: list[int | None] = [None] * len(inputs)
        room = self.room(bool(inputs) and len(inputs[0]) == 2, limit)
        sizes = (len("".join(row).encode()) for row in inputs)
        doubtful = [n for n, size in enumerate(sizes) if size * _MOST_TOKENS_A_BYTE > room]
        encoded = iter(self.tokenizer.encode([text for n in doubtful for text in inputs[n]]))
        for n in doubtful:
            lengths = [len(next(encoded)) for _ in inputs[n]]
            if sum(lengths) > room:
                counts[n] = sum(
                    len(text) if kept == length else self.tokenizer.offsets(text)[kept][0]
                    for text, length, kept in zip(
                        inputs[n], lengths, _shares(lengths, room), strict=True
                    )
                )
        return counts

    @cached_property
    def opening(self) -> list[int]:
        return self.tokenizer.opening

    def tokens(self, batch: Sequence[Framed]) -> Tokens:
        tokens = Tokens.bidirectional([framed.ids for framed in batch])
        second_from = np.repeat([framed.second_from for framed in batch], tokens.lengths)
        return replace(tokens, segments=(tokens.positions >= second_from).astype(np.int64))

    def summaries(self, batch: Sequence[Framed]) -> Tensor:
        """One state a text: its start token's, or where that can't sum it up, its end token's."""
        tokens = self.tokens(batch)
        from_start = self.opening and self.backbone.family != "decoder"
        wanted = tokens.starts if from_start else tokens.starts + tokens.lengths - 1
        return self.backbone.forward(tokens, wanted=wanted)

    def compute(
        self, inputs: Sequence[Framed], batch_size: int, per_batch: PerBatch
    ) -> list[Array]:
        """One result per input, computed once per distinct input, in batches of like length."""
        return self.start_computing(inputs, batch_size, per_batch)()

    def start_computing(
        self, inputs: Sequence[Framed], batch_size: int, per_batch: PerBatch
    ) -> Callable[[], list[Array]]:
        """Queue `compute`'s batches. If `per_batch` ends in `read_later`, this doesn't wait."""
        if any(framed.cut for framed in inputs):
            self.warn_once(f"Texts longer than {self.max_length} tokens are read only that far.")
        warn_if_unreadable(self, [framed.ids for framed in inputs])
        pending = sorted(dict.fromkeys(inputs), key=lambda framed: -len(framed.ids))
        most = _MOST_TOKENS[self.backend.device]
        groups = batches(pending, lambda framed: len(framed.ids), batch_size, most)
        started = [(batch, per_batch(batch)) for batch in groups]

        def collect() -> list[Array]:
            results: dict[Framed, Array] = {}
            for batch, found in started:
                results.update(zip(batch, found() if callable(found) else found, strict=True))
            return [results[framed] for framed in inputs]

        return collect

    def overlapped(
        self, inputs: Sequence[T], start: Callable[[Sequence[T]], Callable[[], R]]
    ) -> Iterator[R]:
        """Split the inputs into parts, and `start` each before collecting the last one's result."""
        size = _OVERLAPPED_INPUTS if self.backend.arrays.on_device else len(inputs)
        collect = start(inputs[:size])
        for first in range(size, len(inputs), size or 1):
            earlier, collect = collect, start(inputs[first : first + size])
            yield earlier()
        yield collect()

    def add_linear(self, name: str, outputs: int, inputs: int, bias: Array | None = None) -> None:
        rng = np.random.default_rng(len(self.parameters))
        self.add_parameter(f"{name}.weight", rng.normal(0, 0.02, (outputs, inputs)))
        self.add_parameter(f"{name}.bias", np.zeros(outputs) if bias is None else bias)

    def linear(self, name: str, x: Tensor, activation: str | None = None) -> Tensor:
        weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
        x = self.backend.dropout(x, self.backbone.dropout)
        return self.backend.float32(self.backend.linear(x, weight, bias, activation))


def _shares(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens are kept of a text, or of each text of a pair."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    first, second = lengths
    kept = min(first, max(room - second, (room + (first > second)) // 2))
    return [kept, min(second, room - kept)]
