"""Find labelled spans by tagging each token."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Example, Export, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array, grid
from nlpkit.helpers.labels import groups
from nlpkit.plugins.tasks.encoding import EncodingTask, Framed
from nlpkit.plugins.tasks.published_heads import (
    add_pool_layer,
    exported_head,
    pool_layer,
    published_head,
)
from nlpkit.plugins.tasks.tag import demo
from nlpkit.plugins.tasks.tag.files import token_a_line
from nlpkit.plugins.tasks.tag.spans import plain_text, span, tagged_text
from nlpkit.plugins.tasks.tag.words import Words, learn_cuts

logger = logging.getLogger(__name__)

_SHORTEST_WINDOW = 128
_CUTS_KEY = "nlpkit_cuts"


class Tag(EncodingTask):
    columns = (
        Column("text", ("tokens", "words", "text_a", "sentence", "文本"), takes=(str, int, list)),
        Column("tags", ("labels", "label", "ner_tags", "标签"), kind="texts"),
    )
    metrics = ("f1",)
    output_kind = "spans"

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        cuts = checkpoint.config.get(_CUTS_KEY, [])
        return published_head(checkpoint, "ForTokenClassification", cuts=cuts)

    @classmethod
    def parse_columns(cls, lines: Iterable[str], columns: Sequence[str]) -> dict[int, Row] | None:
        return token_a_line(lines, columns)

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
        cuts = learn_cuts(texts, spans, tokenizer)
        # Windows are no longer than the texts that the model knows.
        longest = max(map(len, Words(tokenizer, cuts).encode(texts))) + 2
        labels = ["O", *(f"{part}-{kind}" for kind in kinds for part in "BI")]
        return {"labels": labels, "cuts": cuts, "max_length": max(longest, _SHORTEST_WINDOW)}

    def build(self) -> None:
        self.labels: list[str] = self.facts["labels"]
        self._words = Words(self.tokenizer, self.facts.get("cuts", ()))
        self._frame_size = len(self.opening) + 1
        if "pool_norm" in self.facts:
            add_pool_layer(self)
        self.add_linear("classifier", len(self.labels), self.backbone.width)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        texts, spans = zip(*map(tagged_text, rows), strict=True)
        examples = []
        for text, ids, wanted in zip(texts, self._words.encode(texts), spans, strict=True):
            words = self._words.words(text)
            tokens = [*(word.token for word in words), len(ids)]
            labels = np.zeros(len(ids), dtype=np.int64)
            for found in wanted:
                first = tokens[bisect_right(words, found["start"], key=lambda word: word.end)]
                past = tokens[bisect_left(words, found["end"], key=lambda word: word.start)]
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
        return list(chain.from_iterable(self.overlapped(texts, partial(self._start, batch_size))))

    def _start(self, batch_size: int, texts: Sequence[str]) -> Callable[[], list[Any]]:
        encoded = self._words.encode(texts)
        windows = [self._windows(len(ids)) for ids in encoded]
        framed = [
            self.frame(ids[window])
            for ids, parts in zip(encoded, windows, strict=True)
            for window, _ in parts
        ]
        collect = self.start_computing(framed, batch_size, self._probabilities)

        def entities() -> list[Any]:
            results, outputs = iter(collect()), []
            for text, parts in zip(texts, windows, strict=True):
                own = zip(islice(results, len(parts)), parts, strict=True)
                kept = [result[middle] for result, (_, middle) in own]
                outputs.append(self._spans(text, np.concatenate(kept)) if kept else [])
            return outputs

        return entities

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        """A long text is read in windows, so all of it is read."""
        return [None] * len(inputs)

    def questions(self, rows: Sequence[Row]) -> tuple[list[Row], list[Any]]:
        texts, spans = zip(*map(tagged_text, rows), strict=True)
        return [(text,) for text in texts], list(spans)

    def export(self, peer: str) -> Export:
        cuts = self.facts.get("cuts", [])
        exported = exported_head(self, "tag", peer, {_CUTS_KEY: cuts})
        if cuts:
            logger.warning(
                "This model's training entities begin or end inside words, which %s reads whole. "
                "Its results may differ there.",
                peer,
            )
        return exported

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
        states = self.backbone.forward(tokens, wanted=index[real])
        states = pool_layer(self, states) if "pool_norm" in self.facts else states
        return self.linear("classifier", states)

    def _probabilities(self, batch: list[Framed]) -> Callable[[], list[Array]]:
        probabilities = self.backend.read_later(self.backend.softmax(self._logits(batch)))
        counts = [len(framed.ids) - self._frame_size for framed in batch]
        return lambda: np.split(probabilities(), np.cumsum(counts)[:-1])

    def _spans(self, text: str, probabilities: Array) -> list[dict[str, Any]]:
        """A word takes the tag of its first token, as in transformers' `first` aggregation."""
        best = probabilities.argmax(axis=1)
        if all(self.labels[n] == "O" for n in np.unique(best)):
            return []
        words = self._words.words(text)
        firsts = [word.token for word in words]
        confidences = probabilities.max(axis=1)[firsts]
        found = [
            span(text, words[first].start, words[past - 1].end, label)
            | {"score": float(confidences[first:past].mean())}
            for first, past, label in groups([self.labels[n] for n in best[firsts].tolist()])
        ]
        return [entity for entity in found if entity["text"]]
