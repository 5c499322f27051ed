"""Label a text or a pair of texts, from one token's state."""

from collections import Counter
from collections.abc import Iterable, Sequence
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
from nlpkit.plugins.tasks.demos import topics
from nlpkit.plugins.tasks.encoding import EncodingSettings, EncodingTask, Framed
from nlpkit.plugins.tasks.published_heads import exported_head, published_head

_POOL_ACTIVATIONS = {"electra": "gelu", "distilbert": "relu"}
_FIRST_OF_A_PAIR = ("text_a", "sentence1", "premise", "query", "question")


class ClassifySettings(EncodingSettings):
    pairs: bool | None = Field(
        None,
        description="Whether a published classifier reads two texts. Default: cross-encoders do",
    )


class Classify(EncodingTask):
    Settings = ClassifySettings
    columns = (
        Column("text", (*_FIRST_OF_A_PAIR, "sentence", "content", "review", "title", "文本")),
        Column(
            "text_b",
            ("sentence2", "hypothesis", "passage", "document", "title", "sentence"),
            optional=True,
        ),
        Column(
            "label", ("category", "class", "target", "标签", "类别"), takes=(str, int, bool, float)
        ),
    )
    metrics: tuple[str, ...] = ("accuracy", "f1")
    baseline_name = "commonest label"

    @classmethod
    def demo(cls) -> list[Row]:
        return topics.rows()

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        config = checkpoint.config
        state = published_head(
            checkpoint,
            "ForSequenceClassification",
            activation=_POOL_ACTIVATIONS.get(config["model_type"], "tanh"),
            problem=config.get("problem_type"),
        )
        # A model with one output is a cross-encoder.
        state.facts["pairs"] = len(state.facts.get("labels", ())) == 1
        return state

    @classmethod
    def check(cls, row: Row) -> None:
        if not row[-1].strip():
            raise NlpkitError("the label is empty")

    @classmethod
    def row_labels(cls, rows: Sequence[Row]) -> Iterable[str]:
        return (row[-1].strip() for row in rows)

    @classmethod
    def looks_swapped(cls, rows: Sequence[Row]) -> bool:
        return 4 * len({row[0] for row in rows}) < len({row[-1] for row in rows})

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        counts = Counter(row[-1].strip() for row in rows)
        if len(counts) < 2 or len(counts) > max(20, len(rows) // 2):
            raise NlpkitError(
                f"The {len(rows)} training rows have {len(counts)} different labels, such as "
                f"{rows[0][-1][:30]!r}. If that is the wrong column, pass --columns TEXT,LABEL, "
                "such as --columns 2,1."
            )
        facts = {"labels": sorted(counts), "commonest": counts.most_common(1)[0][0]}
        return facts | {"pairs": len(rows[0]) == 3, "problem": None}

    def build(self) -> None:
        self.labels: list[str] = self.facts["labels"]
        pairs = self.facts["pairs"] if self.settings.pairs is None else self.settings.pairs
        self.input_columns = self.columns[: 1 + pairs]
        if len(self.labels) == 1:
            self.metrics = ("spearman",)
        self.add_linear("pool", self.backbone.width, self.backbone.width)
        self.add_linear("classifier", len(self.labels), self.backbone.width)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        classes = {label: n for n, label in enumerate(self.labels)}
        return [
            Example((framed, classes[row[-1].strip()]), len(framed.ids), cut=framed.cut)
            for framed, row in zip(self._frame([row[:-1] for row in rows]), rows, strict=True)
        ]

    def loss(self, examples: Sequence[Example]) -> Tensor:
        batch, labels = zip(*(example.data for example in examples), strict=True)
        return self.backend.sum(self.backend.cross_entropy(self._logits(batch), np.array(labels)))

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        logits = self.compute(
            self._frame(inputs), batch_size, lambda batch: self.backend.numpy(self._logits(batch))
        )
        return [self._output(row.astype(np.float64)) for row in logits]

    def baseline(self, inputs: Sequence[Row]) -> list[Any] | None:
        return [self.facts["commonest"]] * len(inputs) if "commonest" in self.facts else None

    def _frame(self, inputs: Sequence[Row]) -> list[Framed]:
        return list(map(self.frame, *map(self.tokenizer.encode, zip(*inputs, strict=True))))

    def _logits(self, batch: Sequence[Framed]) -> Tensor:
        pooled = self.linear("pool", self.summaries(batch), self.facts.get("activation", "tanh"))
        return self.linear("classifier", pooled)

    def export(self, peer: str) -> Export:
        return exported_head(self, "classify", peer)

    def _output(self, logits: Array) -> dict[str, Any]:
        problem = self.facts["problem"]
        if problem == "regression":
            scores = logits
        elif len(logits) == 1 or problem == "multi_label_classification":
            scores = np.exp(-np.logaddexp(0, -logits))
        else:
            scores = np.exp(logits - np.logaddexp.reduce(logits))
        output = {"label": self.labels[logits.argmax()], "score": float(scores.max())}
        return output | {"probabilities": dict(zip(self.labels, scores.tolist(), strict=True))}
