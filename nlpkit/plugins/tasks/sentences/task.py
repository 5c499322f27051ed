"""Match texts by the similarity of their vectors, which is usually the cosine."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat

from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Example, Row
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array
from nlpkit.plugins.tasks.sentences import demo, losses
from nlpkit.plugins.tasks.sentences.embedding import Embedder, EmbeddingSettings
from nlpkit.plugins.tasks.sentences.pooling import unit_length
from nlpkit.plugins.tasks.sentences.rows import (
    ENOUGH_ROWS,
    best_threshold,
    ranked_labels,
    refuse_class_ids,
    right_answers,
    scored_pairs,
    shape_of,
    similarity,
)
from nlpkit.plugins.tasks.sentences.similarity import nearest, pair_scores
from nlpkit.plugins.tasks.windows import Windows, count_tokens

logger = logging.getLogger(__name__)

_ANSWERS = ("answer", "passage", "document", "response", "答案", "pos")
_RETRIEVAL_METRICS = ("recall@1",)


def _as_labels(value: Any) -> Any:
    items = value.replace("，", ",").split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return items
    return [label for item in items if (label := str(item).strip())]


class SentenceSettings(EmbeddingSettings):
    label_order: Annotated[list[str] | None, BeforeValidator(_as_labels)] = Field(
        None, description="The labels from least to most similar, such as 2,1,0"
    )
    loss: Literal["auto", "classifier", "cosent", "in-batch"] = Field(
        "auto", frozen=True, description="auto is cosent with labels or scores, else in-batch"
    )
    scale: PositiveFloat | None = Field(
        None,
        frozen=True,
        description="Multiplies similarities. Default: 10 for cosent and 20 in-batch, "
        "or 1 for vectors that aren't scaled to length 1",
    )


class SentenceTransformer(Embedder):
    Settings = SentenceSettings
    columns = (
        Column(
            "text_a",
            ("sentence1", "question1", "query", "question", "anchor", "premise", "句子1", "问题"),
        ),
        Column(
            "text_b",
            ("sentence2", "question2", "title", "positive", "hypothesis", "句子2", *_ANSWERS),
        ),
        Column(
            "label",
            ("score", "similarity", "is_duplicate", "negative", "neg", "标签"),
            optional=True,
            takes=(str, int, bool, float),
        ),
    )
    metrics: tuple[str, ...] = ("accuracy", "f1", "spearman")

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def row_labels(cls, rows: Sequence[Row]) -> Iterable[str]:
        values = [similarity(row[2]) for row in rows if len(row) == 3]
        return map(_word, map(bool, values)) if set(values) <= {0, 1} else ()

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        is_ranked = settings.label_order and len(rows[0]) == 3
        return ranked_labels(rows, settings.label_order) if is_ranked else rows

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        if not settings.label_order:
            refuse_class_ids(rows)
        shape = shape_of(rows)
        loss = settings.loss
        if loss == "auto":
            loss = "in-batch" if shape in ("positive pairs", "triplets") else "cosent"
        values = sorted(set(scored_pairs(rows)[1]))
        if len(values) < 2 and loss != "in-batch":
            raise NlpkitError(
                "Every pair has the same label. If all are similar, add --set loss=in-batch."
            )
        if loss == "classifier" and len(values) > 10:
            raise NlpkitError("The classifier loss needs a few labels. Use --set loss=cosent.")
        if loss == "in-batch" and shape == "scored pairs":
            raise NlpkitError("The in-batch loss can't use scores. Use --set loss=cosent.")
        logger.info("The rows are %s; the loss is %s.", shape, loss)
        classes = values if loss == "classifier" else []
        return {"shape": shape, "loss": loss, "classes": classes, "threshold": None, "roles": True}

    def build(self) -> None:
        facts = self.facts
        if self.settings.similarity not in (None, facts.get("similarity", "cosine")):
            facts.pop("threshold", None)
        super().build()
        self.couples_examples = facts.get("loss") != "classifier"
        if facts.get("classes"):
            self.add_linear("classifier", len(facts["classes"]), 3 * self.width)
        if facts.get("shape", "scored pairs") == "scored pairs":
            self.metrics = ("spearman",)
        elif facts["shape"] == "positive pairs":
            self.metrics = _RETRIEVAL_METRICS

    @property
    def _roles(self) -> tuple[str | None, str | None]:
        """The prompt roles of a pair's texts. Older runs fitted their threshold without any."""
        has_roles = self.facts.get("roles", "shape" not in self.facts)
        return ("query", "document") if has_roles else (None, None)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        pairs, values = scored_pairs(rows)
        if self.facts["loss"] == "in-batch":
            if self.facts["shape"] == "labelled pairs":
                rows = [pair for pair, value in zip(pairs, values, strict=True) if value]
                logger.info("The in-batch loss trains on the %d similar pairs.", len(rows))
            pairs, values = list(rows), [1.0] * len(rows)
        # A triplet's negative is a document too.
        columns = map(self.text_windows, zip(*pairs, strict=True), (*self._roles, self._roles[1]))
        return [
            Example(
                (texts, row, value), sum(map(count_tokens, texts)), cut=any(t[0].cut for t in texts)
            )
            for texts, row, value in zip(zip(*columns, strict=True), pairs, values, strict=True)
        ]

    def loss(self, examples: Sequence[Example]) -> Tensor:
        ops, count, name = self.backend, len(examples), self.facts["loss"]
        encoded, rows, values = zip(*(example.data for example in examples), strict=True)
        vectors = self._shared_vectors(list(chain.from_iterable(zip(*encoded, strict=True))))
        scale = 1.0
        if name != "classifier" and (self.similarity == "cosine" or self.facts.get("normalize")):
            vectors, scale = unit_length(ops, vectors), 10.0 if name == "cosent" else 20.0
        scale = self.settings.scale or scale
        numbers = ops.arrays.arange(vectors.shape[0])
        u, v = ops.take(vectors, numbers[:count]), ops.take(vectors, numbers[count:])
        if name == "cosent":
            scores = losses.pair_similarities(ops, self.similarity, u, v)
            return losses.cosent(ops, scores * scale, np.array(values))
        if name == "in-batch":
            texts, right = list(chain(*zip(*rows, strict=True))), {row[:2] for row in rows}
            also_right = [[a == b or (a, b) in right for b in texts[count:]] for a in texts[:count]]
            scores = losses.all_similarities(ops, self.similarity, u, v)
            return losses.in_batch(ops, scores * scale, np.array(also_right))
        logits = self.linear("classifier", ops.concat([u, v, abs(u - v)], axis=1))
        return ops.sum(ops.cross_entropy(logits, np.searchsorted(self.facts["classes"], values)))

    def _shared_vectors(self, texts: list[Windows]) -> Tensor:
        """Where examples are compared, each process encodes a share, and all see every vector."""
        ops = self.backend
        if ops.world == 1 or not self.couples_examples:
            return self.mean_vectors(texts, self.pooled)
        # A process with no share still needs a loss that has gradients. Its vector isn't taken.
        mine = texts[ops.rank :: ops.world] or texts[:1]
        return ops.interleave(self.mean_vectors(mine, self.pooled), len(texts))

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        def start(rows: Sequence[Row]) -> Callable[[], list[Any]]:
            firsts, seconds = map(self.text_windows, zip(*rows, strict=True), self._roles)
            vectors = self.start_vectors([*firsts, *seconds], batch_size)
            return lambda: pair_scores(self.similarity, *np.split(vectors(), 2)).tolist()

        return list(map(self._output, chain.from_iterable(self.overlapped(inputs, start))))

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        sides = map(self.characters_embedded, zip(*inputs, strict=True), self._roles)
        return [
            None
            if counts == (None, None)
            else sum(len(text) if n is None else n for text, n in zip(pair, counts, strict=True))
            for pair, counts in zip(inputs, zip(*sides, strict=True), strict=True)
        ]

    def require_predictions(self) -> None:
        if self.facts.get("threshold") is None:
            raise NlpkitError(
                "This model only gives vectors, for `nlpkit embed` and `nlpkit index`. It has no "
                "threshold or head to predict with. Train it, for this or another task: "
                "nlpkit run sentence-transformer --backbone MODEL --train FILE"
            )

    def questions(self, rows: Sequence[Row]) -> tuple[list[Row], list[Any]]:
        """Positive pairs become queries, each with the list of its right texts.

        Scored pairs count as similar in the upper half of their range.
        """
        if shape_of(rows) == "positive pairs":
            answers = right_answers(rows)
            return [(query, own[0]) for query, own in answers.items()], list(answers.values())
        may_be_grades = self.facts.get("shape") == "scored pairs" and len(rows) < ENOUGH_ROWS
        if not self.settings.label_order and not may_be_grades:
            refuse_class_ids(rows)
        pairs, values = scored_pairs(rows)
        if len(values) > 1 and set(values) == {-1}:
            raise NlpkitError("Every label is -1, so the rows are unlabelled. Use nlpkit predict.")
        middle = 0.5 if set(values) <= {0, 1} else (min(values) + max(values)) / 2
        return pairs, [{"label": _word(value > middle), "score": value} for value in values]

    def metrics_for(self, references: Sequence[Any], chosen: Sequence[str]) -> Sequence[str]:
        """The default metrics follow the rows. Others that don't suit the rows are refused."""
        for_pairs, are_queries = type(self).metrics, isinstance(references[0], list)
        unsuited = [m for m in chosen if m in (for_pairs if are_queries else _RETRIEVAL_METRICS)]
        if not unsuited:
            return chosen
        if are_queries and self.facts.get("shape") not in ("positive pairs", "triplets"):
            raise NlpkitError(
                "The pairs to score have no label. For the model's outputs on them, use `nlpkit "
                "predict`. If every pair is a text and its match, add --metric recall@1."
            )
        suited = _RETRIEVAL_METRICS if are_queries else for_pairs
        if tuple(chosen) in (self.metrics, for_pairs):
            return suited
        rows = "positive pairs, which have no labels" if are_queries else "rows with a third column"
        raise NlpkitError(f"{unsuited[0]} can't score {rows}. Use --metric {suited[0]}.")

    def retrieve(
        self,
        inputs: Sequence[Row],
        references: Sequence[Any],
        embed: Callable[[Sequence[str], str | None], Array],
        calibrate: bool,
    ) -> list[Any] | None:
        """Each query's nearest among all the second texts, as a search would find it."""
        if not isinstance(references[0], list):
            return None
        texts = list(dict.fromkeys(chain.from_iterable(references)))
        queries, documents = (
            embed([query for query, _ in inputs], "query"),
            embed(texts, "document"),
        )
        if calibrate:
            # The threshold parts each query's own text from the next query's.
            places = {text: n for n, text in enumerate(texts)}
            own = np.array([places[text] for _, text in inputs])
            chosen = np.concatenate([own, np.roll(own, -1)])
            scores = pair_scores(self.similarity, np.tile(queries, (2, 1)), documents[chosen])
            similar = [
                texts[n] in right for n, right in zip(chosen, [*references] * 2, strict=True)
            ]
            self._fit_threshold(scores.tolist(), similar)
        return [texts[n] for n in nearest(self.similarity, queries, documents)]

    def calibrate(self, outputs: list[Any], references: Sequence[Any]) -> list[Any]:
        scores = [output["score"] for output in outputs]
        similar = [reference["label"] == _word(True) for reference in references]
        self._fit_threshold(scores, similar)
        return list(map(self._output, scores))

    def _fit_threshold(self, scores: list[float], similar: list[bool]) -> None:
        """Even if no pair of dev is similar, a text must stay similar to itself."""
        highest = {"cosine": 1.0, "dot": math.inf}.get(self.similarity, 0.0)
        self.facts["threshold"] = best_threshold(scores, similar, highest)

    def _output(self, score: float) -> dict[str, Any]:
        threshold = self.facts.get("threshold")
        return ({} if threshold is None else {"label": _word(score > threshold)}) | {"score": score}


def _word(similar: bool) -> str:
    return "similar" if similar else "dissimilar"
