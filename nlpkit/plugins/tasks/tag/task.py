"""Find labelled spans in a text."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import FromFile
from nlpkit.core.task import Column, Example, Export, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array, grid
from nlpkit.helpers.labels import TAG
from nlpkit.plugins.tasks.encoding import EncodingSettings, EncodingTask, Framed
from nlpkit.plugins.tasks.published_heads import exported_head, published_head
from nlpkit.plugins.tasks.tag import demo
from nlpkit.plugins.tasks.tag.files import token_a_line
from nlpkit.plugins.tasks.tag.heads import Head, SpanHead, TagHead, Window, apart
from nlpkit.plugins.tasks.tag.spans import plain_text, span, tag_numbers, tagged_text, with_names
from nlpkit.plugins.tasks.tag.words import Words, learn_cuts

logger = logging.getLogger(__name__)

_SHORTEST_WINDOW = 128
# The span head's memory grows with the square of a window's length.
_SPAN_WINDOW = 256
# In a smaller share of the rows, entities that overlap are more likely an annotator's slip.
_USUAL_OVERLAP = 0.01
_CUTS_KEY, _DECODING_KEY = "nlpkit_cuts", "nlpkit_tag_decoding"


class TagSettings(EncodingSettings):
    head: Literal["tags", "spans"] | None = Field(
        None,
        frozen=True,
        description="Tag each token, or score each span. Default: spans if entities overlap",
    )
    tag_names: Annotated[list[str], FromFile()] = Field(
        [], description="The names of numbered tags, from 0: O,B-PER,I-PER or a file of one a line"
    )
    tag_decoding: Literal["viterbi", "greedy"] | None = Field(
        None,
        description="Take the best well-formed sequence of tags, or each word's best tag. "
        "Default: viterbi if nlpkit trains the model",
    )

    @field_validator("tag_names")
    @classmethod
    def _are_tags(cls, names: list[str]) -> list[str]:
        if bad := [name for name in names if not TAG.fullmatch(name)]:
            raise ValueError(f"{bad[0]!r} is not a tag such as O, B-PER or I-PER")
        return names


class Tag(EncodingTask):
    Settings = TagSettings
    columns = (
        Column(
            "text",
            ("tokens", "words", "text_a", "sentence", "文本", "data"),
            takes=(str, int, list),
        ),
        Column(
            "tags",
            ("labels", "label", "ner_tags", "标签", "entities", "spans", "annotations"),
            takes=(str, int, dict),
            kind="texts",
        ),
    )
    metrics = ("f1",)
    output_kind = "spans"

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        config = checkpoint.config
        facts = {"cuts": config.get(_CUTS_KEY, []), "decoding": config.get(_DECODING_KEY)}
        return published_head(checkpoint, "ForTokenClassification", **facts)

    @classmethod
    def parse_columns(cls, lines: Iterable[str], columns: Sequence[str]) -> dict[int, Row] | None:
        return token_a_line(lines, columns)

    @classmethod
    def check(cls, row: Row) -> None:
        # The names of numbered tags are a setting, so only their count is checked here.
        tagged_text((row[0], ("O",) * len(numbers)) if (numbers := tag_numbers(row)) else row)

    @classmethod
    def row_labels(cls, rows: Sequence[Row]) -> Iterable[str]:
        for row in rows:
            numbers = map(str, filter(None, own)) if (own := tag_numbers(row)) else None
            yield from numbers or (found["label"] for found in tagged_text(row)[1])

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        return [with_names(row, settings.tag_names) for row in rows]

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        texts, spans = zip(*map(tagged_text, rows), strict=True)
        kinds = sorted({found["label"] for row in spans for found in row})
        if not kinds:
            raise NlpkitError("Every training tag is O, so there is nothing to learn.")
        cuts = learn_cuts(texts, spans, tokenizer)
        words = Words(tokenizer, cuts)
        # Windows are no longer than the texts that the model knows.
        length = max(map(len, words.encode(texts))) + 2
        places = ([(own["start"], own["end"]) for own in row] for row in spans)
        overlapping = sum(len(apart(own)) < len(own) for own in places)
        is_usual = overlapping >= _USUAL_OVERLAP * len(rows)
        if (head := settings.head or ("spans" if is_usual else "tags")) == "spans":
            # Windows share a quarter of their tokens, so each entity is whole in one of them.
            widest = max(map(len, words.encode([own["text"] for row in spans for own in row])))
            length, labels = min(length, max(_SPAN_WINDOW, 4 * widest + 16)), kinds
        else:
            labels = ["O", *(f"{part}-{kind}" for kind in kinds for part in "BI")]
        if overlapping:
            how = "The head scores spans" if head == "spans" else "Tags mark only the longest"
            logger.info(
                "Training rows whose entities overlap: %d. %s (--set head).", overlapping, how
            )
        facts = {"labels": labels, "cuts": cuts, "max_length": max(length, _SHORTEST_WINDOW)}
        return facts | {"head": head, "overlapping": is_usual, "decoding": "viterbi"}

    def build(self) -> None:
        self.labels: list[str] = self.facts["labels"]
        self._words = Words(self.tokenizer, self.facts.get("cuts", ()))
        self._head: Head = (SpanHead if self.facts.get("head") == "spans" else TagHead)(self)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        texts, spans = zip(*map(tagged_text, rows), strict=True)
        examples = []
        for text, ids, wanted in zip(texts, self._words.encode(texts), spans, strict=True):
            words, windows = self._words.words(text), self._windows(len(ids))
            entities = [
                (
                    bisect_right(words, own["start"], key=lambda word: word.end),
                    bisect_left(words, own["end"], key=lambda word: word.start),
                    own["label"],
                )
                for own in wanted
            ]
            firsts = np.array([*(word.token for word in words), len(ids)])
            targets = self._head.targets(entities, firsts, windows)
            for (part, _), target in zip(windows, targets, strict=True):
                framed, weight = self.frame(ids[part]), self._head.weight(len(ids[part]))
                examples.append(Example((framed, target), len(framed.ids), weight=weight))
        return examples

    def loss(self, examples: Sequence[Example]) -> Tensor:
        batch, targets = zip(*(example.data for example in examples), strict=True)
        return self._head.loss(*self._states(batch), targets)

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
            results = iter(collect())
            return [
                self._spans(text, list(islice(results, len(parts))), parts) if parts else []
                for text, parts in zip(texts, windows, strict=True)
            ]

        return entities

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        """A long text is read in windows, so all of it is read."""
        return [None] * len(inputs)

    def questions(self, rows: Sequence[Row]) -> tuple[list[Row], list[Any]]:
        texts, spans = zip(*map(tagged_text, rows), strict=True)
        return [(text,) for text in texts], list(spans)

    def export(self, peer: str) -> Export:
        if isinstance(self._head, SpanHead):
            raise NlpkitError(
                f"This model scores spans, and {peer} has no such head. To export a tagger, train "
                "it with --set head=tags."
            )
        cuts = self.facts.get("cuts", [])
        notes = {_CUTS_KEY: cuts, _DECODING_KEY: self.facts.get("decoding")}
        exported = exported_head(self, "tag", peer, notes)
        if cuts:
            logger.warning(
                "This model's training entities begin or end inside words, which %s reads whole. "
                "Its results may differ there.",
                peer,
            )
        return exported

    def _windows(self, length: int) -> list[Window]:
        size = self.max_length - 2
        margin = size // 8
        windows, start = [], 0
        while start < length:
            is_last = start + size >= length
            deciding = slice(margin if start else 0, None if is_last else size - margin)
            windows.append(Window(slice(start, start + size), deciding))
            start = length if is_last else start + size - 2 * margin
        return windows

    def _states(self, batch: Sequence[Framed]) -> tuple[Tensor, Array]:
        """The states of the tokens between the special ones, and each window's count of them."""
        tokens = self.tokens(batch)
        lengths = tokens.lengths - len(self.opening) - 1
        index, real = grid(tokens.starts + len(self.opening), lengths)
        return self.backbone.forward(tokens, wanted=index[real]), lengths

    def _probabilities(self, batch: list[Framed]) -> Callable[[], list[Array]]:
        """For each window, those of its tokens' tags or of its likely spans."""
        return self._head.start(*self._states(batch))

    def _spans(self, text: str, results: list[Array], windows: list[Window]) -> list[Any]:
        words = cache(partial(self._words.words, text))
        entities = self._head.entities(results, windows, lambda: [word.token for word in words()])
        found = [
            span(text, words()[first].start, words()[past - 1].end, label) | {"score": score}
            for first, past, label, score in entities
        ]
        return [entity for entity in found if entity["text"]]
