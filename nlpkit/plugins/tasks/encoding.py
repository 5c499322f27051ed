"""What the tasks that read a text's states share: framing, batching and linear heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Tensor
from nlpkit.core.settings import Settings
from nlpkit.core.task import Task, TaskState
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.tasks.batching import batches
from nlpkit.plugins.tasks.readability import warn_if_unreadable

# Beyond this a batch's activations leave the CPU's caches, and memory grows for nothing.
_MOST_TOKENS = {"cpu": 768, "gpu": 65536}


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

    def frame(self, first: Sequence[int], second: Sequence[int] | None = None) -> Framed:
        """Too long a pair loses the end of its longer text."""
        start, end = self.opening, self.tokenizer.special_id("end")
        room = self.max_length - len(start) - 1
        if second is None:
            ids = (*start, *first[:room], end)
            return Framed(ids, len(ids), len(first) > room)
        doubled = self.tokenizer.doubles_separator
        room -= 1 + doubled
        half = (room + (len(first) > len(second))) // 2
        kept = first[: max(room - len(second), half)]
        ids = (*start, *kept, *[end] * (1 + doubled), *second[: room - len(kept)], end)
        one_segment = doubled or self.backbone.segment_count == 1
        second_from = len(ids) if one_segment else len(start) + len(kept) + 1
        return Framed(ids, second_from, len(first) + len(second) > room)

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
        self,
        inputs: Sequence[Framed],
        batch_size: int,
        per_batch: Callable[[list[Framed]], Sequence[Array] | Array],
    ) -> list[Array]:
        """One result per input, computed once per distinct input, in batches of like length."""
        if any(framed.cut for framed in inputs):
            self.warn_once(f"Texts longer than {self.max_length} tokens are read only that far.")
        warn_if_unreadable(self, [framed.ids for framed in inputs])
        results: dict[Framed, Array] = {}
        pending = sorted(dict.fromkeys(inputs), key=lambda framed: -len(framed.ids))
        most = _MOST_TOKENS[self.backend.device]
        for batch in batches(pending, lambda framed: len(framed.ids), batch_size, most):
            results.update(zip(batch, per_batch(batch), strict=True))
        return [results[framed] for framed in inputs]

    def add_linear(self, name: str, outputs: int, inputs: int) -> None:
        rng = np.random.default_rng(len(self.parameters))
        self.add_parameter(f"{name}.weight", rng.normal(0, 0.02, (outputs, inputs)))
        self.add_parameter(f"{name}.bias", np.zeros(outputs))

    def linear(self, name: str, x: Tensor, activation: str | None = None) -> Tensor:
        weight, bias = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"]
        x = self.backend.dropout(x, self.backbone.dropout)
        return self.backend.float32(self.backend.linear(x, weight, bias, activation))
