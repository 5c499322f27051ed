"""Find labelled spans by tagging each token."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Example, Export, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array, grid
from nlpkit.helpers.tags import groups
from nlpkit.plugins.tasks.demos import entities
from nlpkit.plugins.tasks.encoding import EncodingTask, Framed
from nlpkit.plugins.tasks.published_heads import exported_head, published_head
from nlpkit.plugins.tasks.tag_formats import plain_text, span, tagged_text, token_a_line

_SHORTEST_WINDOW = 128


class Tag(EncodingTask):
    columns = (
        Column("text", ("tokens", "words", "text_a", "sentence", "文本"), takes=(str, int, list)),
        Column("tags", ("labels", "label", "ner_tags", "标签"), takes=(str, list)),
    )
    metrics = ("f1",)
    output_kind = "spans"

    @classmethod
    def demo(cls) -> list[Row]:
        return entities.rows()

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        return published_head(checkpoint, "ForTokenClassification")

    @classmethod
    def parse(cls, lines: Iterable[str]) -> dict[int, Row] | None:
        return token_a_line(lines)

    @classmethod
    def check(cls, row: Row) -> None:
        tagged_text(row)

    @classmethod
    def row_labels(cls, rows: Sequence[Row]) -> Iterable[str]:
        return (found["label"] for row in rows for found in tagged_text(row)[1])

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        texts, spans = zip(*map(tagged_text, rows), strict=True)
        kinds = sorted({found["label"] for row in spans for found in row})
        if not kinds:
            raise NlpkitError("Every training tag is O, so there is nothing to learn.")
        # Windows are no longer than the texts that the model knows.
        longest = max(map(len, tokenizer.encode(texts))) + 2
        labels = ["O", *(f"{part}-{kind}" for kind in kinds for part in "BI")]
        return {"labels": labels, "max_length": max(longest, _SHORTEST_WINDOW)}

    def build(self) -> None:
        self.labels: list[str] = self.facts["labels"]
        self._frame_size = len(self.opening) + 1
        self.add_linear("classifier", len(self.labels), self.backbone.width)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        texts, spans = zip(*map(tagged_text, rows), strict=True)
        examples = []
        for text, ids, wanted in zip(texts, self.tokenizer.encode(texts), spans, strict=True):
            offsets = self.tokenizer.offsets(text)
            labels = np.zeros(len(ids), dtype=np.int64)
            for found in wanted:
                first = bisect_right(offsets, found["start"], key=lambda offset: offset[1])
                past = bisect_left(offsets, found["end"], key=lambda offset: offset[0])
                labels[first:past] = self.labels.index(f"I-{found['label']}")
                labels[first : min(first + 1, past)] = self.labels.index(f"B-{found['label']}")
            for window, _ in self._windows(len(ids)):
                framed, size = self.frame(ids[window]), len(ids[window])
                examples.append(Example((framed, labels[window]), len(framed.ids), weight=size))
        return examples

    def loss(self, examples: Sequence[Example]) -> Tensor:
        batch, labels = zip(*(example.data for example in examples), strict=True)
        losses = self.backend.cross_entropy(self._logits(batch), np.concatenate(labels))
        return self.backend.sum(losses)

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        texts = [plain_text(cell) for (cell,) in inputs]
        encoded = self.tokenizer.encode(texts)
        windows = [self._windows(len(ids)) for ids in encoded]
        framed = [
            self.frame(ids[window])
            for ids, parts in zip(encoded, windows, strict=True)
            for window, _ in parts
        ]
        results = iter(self.compute(framed, batch_size, self._probabilities))
        outputs = []
        for text, parts in zip(texts, windows, strict=True):
            own = zip(islice(results, len(parts)), parts, strict=True)
            kept = [result[middle] for result, (_, middle) in own]
            outputs.append(self._spans(text, np.concatenate(kept)) if kept else [])
        return outputs

    def questions(self, rows: Sequence[Row]) -> tuple[list[Row], list[Any]]:
        texts, spans = zip(*map(tagged_text, rows), strict=True)
        return [(text,) for text in texts], list(spans)

    def export(self, peer: str) -> Export:
        return exported_head(self, "tag", peer)

    def _windows(self, length: int) -> list[tuple[slice, slice]]:
        """Overlapping windows, each with the part of it that decides: all but its inner edges."""
        size = self.max_length - 2
        margin = size // 8
        windows, start = [], 0
        while start < length:
            is_last = start + size >= length
            deciding = slice(margin if start else 0, None if is_last else size - margin)
            windows.append((slice(start, start + size), deciding))
            start = length if is_last else start + size - 2 * margin
        return windows

    def _logits(self, batch: Sequence[Framed]) -> Tensor:
        tokens = self.tokens(batch)
        index, real = grid(tokens.starts + len(self.opening), tokens.lengths - self._frame_size)
        return self.linear("classifier", self.backbone.forward(tokens, wanted=index[real]))

    def _probabilities(self, batch: list[Framed]) -> list[Array]:
        probabilities = self.backend.numpy(self.backend.softmax(self._logits(batch)))
        counts = [len(framed.ids) - self._frame_size for framed in batch]
        return np.split(probabilities, np.cumsum(counts)[:-1])

    def _spans(self, text: str, probabilities: Array) -> list[dict[str, Any]]:
        marked = groups([self.labels[n] for n in probabilities.argmax(axis=1).tolist()])
        if not marked:
            return []
        offsets, confidences = self.tokenizer.offsets(text), probabilities.max(axis=1)
        found = [
            span(text, offsets[first][0], offsets[past - 1][1], label)
            | {"score": float(confidences[first:past].mean())}
            for first, past, label in marked
        ]
        return [entity for entity in found if entity["text"]]
