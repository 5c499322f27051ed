"""Label a text or a pair of texts, from one token's state in each of its windows."""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Example, Export, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array
from nlpkit.plugins.tasks.classify import demo
from nlpkit.plugins.tasks.classify.cross_encoders import reading_facts
from nlpkit.plugins.tasks.classify.objectives import OBJECTIVES, objective_for
from nlpkit.plugins.tasks.classify.problems import (
    Problem,
    evident_problem,
    find_problem,
    listed,
    one_label,
    several_labels,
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

logger = logging.getLogger(__name__)

_POOL_ACTIVATIONS = {"electra": "gelu", "distilbert": "relu"}
_FIRST_OF_A_PAIR = ("text_a", "sentence1", "premise", "query", "question", "question1", "q1")
_SECOND_OF_A_PAIR = ("sentence2", "question2", "q2", "hypothesis", "passage", "document")
_FACTS_KEY = "nlpkit_classify"
# Facts that hold for one problem only, and that a model mustn't inherit from its backbone.
_CLEARED = ("problem", "activation_fn", "class_weights", "odds", "thresholds", "scale")


def _weights_by_label(value: Any) -> Any:
    if isinstance(value, str) and ":" in value:
        pairs = (pair.rpartition(":") for pair in value.split(","))
        return {label.strip(): weight for label, _, weight in pairs}
    return value


class ClassifySettings(WindowSettings):
    pairs: bool | None = Field(
        None,
        description="Whether a published classifier reads two texts. Default: cross-encoders do",
    )
    problem: Problem | None = Field(
        None,
        frozen=True,
        description="Whether a row has one label, several, or a number. Default: as the data shows",
    )
    label_separator: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="What stands between a row's labels. Default: a comma, semicolon or bar"
    )
    class_weights: Annotated[
        Literal["balanced"] | dict[str, PositiveFloat] | None, BeforeValidator(_weights_by_label)
    ] = Field(
        None,
        frozen=True,
        description="How much each label counts in the loss: balanced, or as in A:3,B:0.5",
    )
    threshold: Annotated[float, Field(ge=0, le=1)] | None = Field(
        None,
        description="The probability at which a multi-label classifier gives a label. "
        "Default: each label's own, fitted on dev",
    )


class Classify(WindowedTask):
    Settings = ClassifySettings
    columns = (
        Column("text", (*_FIRST_OF_A_PAIR, "sentence", "content", "review", "title", "文本")),
        Column("text_b", (*_SECOND_OF_A_PAIR, "title", "sentence"), optional=True),
        Column(
            "label",
            ("category", "class", "target", "标签", "类别", "labels"),
            takes=(str, int, list),
            kind="label",
        ),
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
            state.facts.update(config.get(_FACTS_KEY) or {})
        return state

    @classmethod
    def looks_swapped(cls, rows: Sequence[Row]) -> bool:
        return 4 * len({row[0] for row in rows}) < len({row[-1] for row in rows})

    @classmethod
    def check(cls, row: Row) -> None:
        labels = listed(row[-1])
        if (
            isinstance(labels, tuple)
            and set(labels) <= {"0", "1"}
            and len(set(labels)) < len(labels)
        ):
            raise NlpkitError(
                "the label is a list of 0s and 1s: list the names of the row's labels"
            )

    @classmethod
    def row_labels(cls, rows: Sequence[Row]) -> Iterable[str]:
        cells = [row[-1] for row in rows]
        if (problem := evident_problem(cells)) == "multi-label":
            return chain.from_iterable(map(several_labels, cells))
        return () if problem else map(one_label, cells)

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        cells, problem = [row[-1] for row in rows], settings.problem
        if not problem and settings.label_separator:
            problem = "multi-label"
        if not problem and (problem := find_problem(cells)) != "single-label":
            logger.info("The labels show that this is %s. --set problem changes this.", problem)
        facts = OBJECTIVES[problem].study(cells, settings)
        return dict.fromkeys(_CLEARED) | facts | {"pairs": len(rows[0]) == 3}

    def build(self) -> None:
        self.labels: list[str] = self.facts["labels"]
        pairs = self.facts["pairs"] if self.settings.pairs is None else self.settings.pairs
        self.input_columns = self.columns[: 1 + pairs]
        self._objective = objective = objective_for(self.facts, self.settings)
        self.metrics, self.output_kind = objective.metrics, objective.kind
        self.baseline_name = objective.baseline_name
        add_pool_layer(self)
        width = self.backbone.width
        self.add_linear("classifier", len(self.labels), width, objective.initial_bias())

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        inputs, references = self.questions(rows)
        return [
            Example((text, reference), count_tokens(text), cut=text[0].cut)
            for text, reference in zip(self._windows(inputs), references, strict=True)
        ]

    def loss(self, examples: Sequence[Example]) -> Tensor:
        batch, references = zip(*(example.data for example in examples), strict=True)
        logits = self.linear("classifier", self.mean_vectors(batch, self._pooled))
        return self.backend.sum(self._objective.losses(self.backend, logits, references))

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        def logits(batch: list[Framed]) -> Callable[[], Array]:
            return self.backend.read_later(self.linear("classifier", self._pooled(batch)))

        # The classifier is linear, so the mean of the logits is what training computes.
        means = self.overlapped(
            inputs, lambda rows: self.start_means(self._windows(rows), batch_size, logits)
        )
        return [
            self._objective.output(row.astype(np.float64)) for row in chain.from_iterable(means)
        ]

    def questions(self, rows: Sequence[Row]) -> tuple[list[Row], list[Any]]:
        return [row[:-1] for row in rows], [self._objective.reference(row[-1]) for row in rows]

    def calibrate(self, outputs: list[Any], references: Sequence[Any]) -> list[Any]:
        return self._objective.calibrate(outputs, references)

    def baseline(self, inputs: Sequence[Row]) -> list[Any] | None:
        return [self.facts["commonest"]] * len(inputs) if "commonest" in self.facts else None

    def export(self, peer: str) -> Export:
        weights, facts = self.state().weights, {}
        if scale := self.facts.get("scale"):
            mean, deviation = scale
            weights["classifier.weight"] = weights["classifier.weight"] * deviation
            weights["classifier.bias"] = weights["classifier.bias"] * deviation + mean
            facts = {"scale": [0, 1], "pairs": self.facts["pairs"]}
        elif self.facts.get("thresholds"):
            facts = {key: self.facts[key] for key in ("thresholds", "always_labelled", "pairs")}
        return exported_head(self, "classify", peer, {_FACTS_KEY: facts}, weights)

    def _windows(self, inputs: Sequence[Row]) -> list[Windows]:
        return list(map(self.windows, *map(self.tokenizer.encode, zip(*inputs, strict=True))))

    def _pooled(self, batch: Sequence[Framed]) -> Tensor:
        if self.facts.get("summary") != "mean":
            return pool_layer(self, self.summaries(batch))
        states = self.backbone.forward(tokens := self.tokens(batch))
        return pool_layer(self, pool(self.backend, states, tokens, ["mean"], 0))
