"""Label a text or a pair of texts, from one token's state in each of its windows."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Example, Export, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array
from nlpkit.helpers.labels import label_text
from nlpkit.plugins.tasks.classify import demo
from nlpkit.plugins.tasks.classify.classes import require_classes, wrong_column
from nlpkit.plugins.tasks.classify.cross_encoders import (
    SCORE_FUNCTIONS,
    reading_facts,
    score_function,
)
from nlpkit.plugins.tasks.encoding import Framed
from nlpkit.plugins.tasks.published_heads import (
    add_pool_layer,
    exported_head,
    pool_layer,
    published_head,
)
from nlpkit.plugins.tasks.sentences.pooling import pool
from nlpkit.plugins.tasks.windows import WindowedTask, Windows, WindowSettings, count_tokens

_POOL_ACTIVATIONS = {"electra": "gelu", "distilbert": "relu"}
_FIRST_OF_A_PAIR = ("text_a", "sentence1", "premise", "query", "question", "question1", "q1")
_SECOND_OF_A_PAIR = ("sentence2", "question2", "q2", "hypothesis", "passage", "document")


class ClassifySettings(WindowSettings):
    pairs: bool | None = Field(
        None,
        description="Whether a published classifier reads two texts. Default: cross-encoders do",
    )
    labels_are_classes: bool | None = Field(
        None,
        frozen=True,
        description="Train on labels that look like ratings, lists of labels or texts",
    )


class Classify(WindowedTask):
    Settings = ClassifySettings
    columns = (
        Column("text", (*_FIRST_OF_A_PAIR, "sentence", "content", "review", "title", "文本")),
        Column("text_b", (*_SECOND_OF_A_PAIR, "title", "sentence"), optional=True),
        Column("label", ("category", "class", "target", "标签", "类别"), kind="label"),
    )
    metrics: tuple[str, ...] = ("accuracy", "f1")
    baseline_name = "commonest label"

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        config = checkpoint.config
        state = published_head(
            checkpoint,
            "ForSequenceClassification",
            activation=_POOL_ACTIVATIONS.get(config["model_type"], "tanh"),
            problem=config.get("problem_type"),
        )
        if state.trained:
            state.facts.update(reading_facts(config, folder, state.facts["labels"]))
        return state

    @classmethod
    def looks_swapped(cls, rows: Sequence[Row]) -> bool:
        return 4 * len({row[0] for row in rows}) < len({row[-1] for row in rows})

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        spellings: dict[str, str] = {}  # 1 and 1.0 are one class
        counts = Counter(spellings.setdefault(label_text(row[-1]), row[-1]) for row in rows)
        if len(counts) < 2:
            raise NlpkitError(wrong_column(counts))
        if not settings.labels_are_classes:
            require_classes(counts)
        facts = {"labels": sorted(counts), "commonest": counts.most_common(1)[0][0]}
        return facts | {"pairs": len(rows[0]) == 3, "problem": None, "activation_fn": None}

    def build(self) -> None:
        self.labels: list[str] = self.facts["labels"]
        pairs = self.facts["pairs"] if self.settings.pairs is None else self.settings.pairs
        self.input_columns = self.columns[: 1 + pairs]
        self._score_function = score_function(self.facts)
        if len(self.labels) == 1:
            self.metrics = ("spearman",)
        add_pool_layer(self)
        self.add_linear("classifier", len(self.labels), self.backbone.width)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        classes = {label_text(label): n for n, label in enumerate(self.labels)}
        return [
            Example((text, classes[label_text(row[-1])]), count_tokens(text), cut=text[0].cut)
            for text, row in zip(self._windows([row[:-1] for row in rows]), rows, strict=True)
        ]

    def loss(self, examples: Sequence[Example]) -> Tensor:
        batch, labels = zip(*(example.data for example in examples), strict=True)
        logits = self.linear("classifier", self.mean_vectors(batch, self._pooled))
        return self.backend.sum(self.backend.cross_entropy(logits, np.array(labels)))

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        def logits(batch: list[Framed]) -> Callable[[], Array]:
            return self.backend.read_later(self.linear("classifier", self._pooled(batch)))

        # The classifier is linear, so the mean of the logits is what training computes.
        means = self.overlapped(
            inputs, lambda rows: self.start_means(self._windows(rows), batch_size, logits)
        )
        return [self._output(row.astype(np.float64)) for row in chain.from_iterable(means)]

    def baseline(self, inputs: Sequence[Row]) -> list[Any] | None:
        return [self.facts["commonest"]] * len(inputs) if "commonest" in self.facts else None

    def export(self, peer: str) -> Export:
        return exported_head(self, "classify", peer)

    def _windows(self, inputs: Sequence[Row]) -> list[Windows]:
        return list(map(self.windows, *map(self.tokenizer.encode, zip(*inputs, strict=True))))

    def _pooled(self, batch: Sequence[Framed]) -> Tensor:
        if self.facts.get("summary") != "mean":
            return pool_layer(self, self.summaries(batch))
        states = self.backbone.forward(tokens := self.tokens(batch))
        return pool_layer(self, pool(self.backend, states, tokens, ["mean"], 0))

    def _output(self, logits: Array) -> dict[str, Any]:
        def by_label(values: Array) -> dict[str, float]:
            return dict(zip(self.labels, values.tolist(), strict=True))

        name, more = self._score_function, {}
        if name == "Identity" and len(logits) > 1 and self.facts.get("activation_fn"):
            # sentence-transformers gives these logits, or with apply_softmax the probabilities.
            name, more = "Softmax", {"logits": by_label(logits)}
        scores = SCORE_FUNCTIONS[name](logits)
        output = {"label": self.labels[logits.argmax()], "score": float(scores.max())}
        return output | {"probabilities": by_label(scores)} | more
