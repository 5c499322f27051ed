"""Match texts by the similarity of their vectors, which is usually the cosine."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Example, Retrieval, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array
from nlpkit.helpers.similarity import pair_scores
from nlpkit.plugins.tasks.sentences import demo, losses
from nlpkit.plugins.tasks.sentences.embedding import Embedder, EmbeddingSettings
from nlpkit.plugins.tasks.sentences.negatives import Negatives
from nlpkit.plugins.tasks.sentences.pooling import unit_length
from nlpkit.plugins.tasks.sentences.rows import (
    ENOUGH_ROWS,
    best_threshold,
    negatives_of,
    ranked_labels,
    refuse_class_ids,
    right_answers,
    scored_pairs,
    shape_of,
    similarity,
    unlisted,
)
from nlpkit.plugins.tasks.windows import Windows, count_tokens

logger = logging.getLogger(__name__)

_ANSWERS = ("answer", "passage", "document", "response", "答案", "pos", "positives")
_SEARCH_METRICS = ("ndcg@10", "mrr@10", "recall@1", "recall@10")
_SEARCHED = ("positive pairs", "triplets")
# A run mines this many times, evenly spaced. A step draws from the nearest few of each query.
_MINING_ROUNDS, _MINED_PER_DRAWN, _MINING_BATCH = 3, 4, 64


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
    negatives: PositiveInt = Field(
        1, frozen=True, description="Listed or mined negatives that a query gets in each step"
    )
    mine_negatives: bool = Field(
        False, frozen=True, description="Find hard negatives among the rows' texts while training"
    )
    mining_margin: float = Field(
        0.05,
        ge=0,
        lt=1,
        frozen=True,
        description="A mined negative must score this share below the right text",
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
            takes=(str, int, list),
        ),
        Column(
            "label",
            ("score", "similarity", "is_duplicate", "negative", "neg", "negatives", "标签"),
            optional=True,
            takes=(str, int, bool, float, list),
        ),
    )
    metrics: tuple[str, ...] = ("accuracy", "f1", "spearman")

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def row_labels(cls, rows: Sequence[Row]) -> Iterable[str]:
        values = [similarity(str(row[2])) for row in rows if len(row) == 3]
        return map(_word, map(bool, values)) if set(values) <= {0, 1} else ()

    @classmethod
    def check(cls, row: Row) -> None:
        if not unlisted([row]):
            raise NlpkitError("its list of positives holds no text")
        listed = (text for cell in row if isinstance(cell, tuple) for text in cell)
        if any(text.startswith("{'") and text.endswith("}") for text in listed):
            raise NlpkitError("a list of positives or negatives must hold texts, and not objects")

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        rows = unlisted(rows)
        is_ranked = settings.label_order and len(rows[0]) == 3
        return ranked_labels(rows, settings.label_order) if is_ranked else rows

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        if not settings.label_order:
            refuse_class_ids(rows)
        shape = shape_of(rows)
        loss = settings.loss
        if loss == "auto":
            loss = "in-batch" if shape in _SEARCHED else "cosent"
        values = sorted(set(scored_pairs(rows)[1]))
        if len(values) < 2 and loss != "in-batch":
            raise NlpkitError(
                "Every pair has the same label. If all are similar, add --set loss=in-batch."
            )
        if loss == "classifier" and len(values) > 10:
            raise NlpkitError("The classifier loss needs a few labels. Use --set loss=cosent.")
        if loss == "in-batch" and shape == "scored pairs":
            raise NlpkitError("The in-batch loss can't use scores. Use --set loss=cosent.")
        if settings.mine_negatives and loss != "in-batch":
            raise NlpkitError("Mined negatives are for the in-batch loss. Use --set loss=in-batch.")
        logger.info("The rows are %s; the loss is %s.", shape, loss)
        classes = values if loss == "classifier" else []
        facts = {"shape": shape, "loss": loss, "classes": classes, "threshold": None}
        # Older runs lack these two, and keep the way in which they were trained and scored.
        return facts | {"roles": True, "ranks": True}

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
        elif facts["shape"] == "positive pairs" or (
            facts["shape"] == "triplets" and facts.get("ranks")
        ):
            self.metrics = _SEARCH_METRICS
        self._negatives = Negatives([])

    def state(self) -> TaskState:
        """The mined negatives are a fact so that a run resumes with them. A model needs none."""
        facts = {name: value for name, value in self.facts.items() if name != "mined"}
        return replace(super().state(), facts=facts)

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
            self._negatives = Negatives(rows if self.facts.get("ranks") else [])
            # `vary` draws from a list of negatives.
            pairs = [row[:2] if isinstance(row[-1], tuple) else row for row in rows]
            values = [1.0] * len(rows)
        # A triplet's negative is a document too.
        columns = map(self.text_windows, zip(*pairs, strict=True), (*self._roles, self._roles[1]))
        return [
            Example(
                (texts, row, value), sum(map(count_tokens, texts)), cut=any(t[0].cut for t in texts)
            )
            for texts, row, value in zip(zip(*columns, strict=True), pairs, values, strict=True)
        ]

    def vary(self, example: Example, rng: np.random.Generator, progress: float) -> Example:
        texts, row, value = example.data
        choices = self._negatives.listed.get(row[0], [])
        if self.settings.mine_negatives:
            choices = list(dict.fromkeys([*choices, *self._mined(row[0], progress)]))
        if not choices:
            return example
        drawn = [choices[n] for n in rng.permutation(len(choices))[: self.settings.negatives]]
        windows = self.text_windows(drawn, self._roles[1])
        tokens = example.tokens + sum(map(count_tokens, windows))
        return replace(example, data=((*texts, *windows), (*row, *drawn), value), tokens=tokens)

    def _mined(self, query: str, progress: float) -> list[str]:
        negatives, settings = self._negatives, self.settings
        now = int(progress * _MINING_ROUNDS)
        if self.facts.get("mined", {}).get("round") != now:
            logger.info("Mining negatives among %d texts.", len(negatives.documents))
            sides = (list(negatives.answers), negatives.documents)
            queries, documents = map(self._embed_in_shares, sides, self._roles)
            count = _MINED_PER_DRAWN * settings.negatives
            found = negatives.mine(
                self.similarity, queries, documents, count, settings.mining_margin
            )
            self.facts["mined"] = {"round": now, "documents": self.backend.exchange(found)[0]}
        numbers = self.facts["mined"]["documents"][negatives.places[query]]
        return [negatives.documents[n] for n in numbers]

    def _embed_in_shares(self, texts: list[str], role: str | None) -> Array:
        ops = self.backend
        size = -(-len(texts) // ops.world)
        with ops.inference():
            mine = texts[ops.rank * size :][:size]
            parts = [self.embed(mine, _MINING_BATCH, role)] if mine else []
        return np.concatenate(list(chain.from_iterable(ops.exchange(parts))))

    def loss(self, examples: Sequence[Example]) -> Tensor:
        ops, count, name = self.backend, len(examples), self.facts["loss"]
        encoded, rows, values = zip(*(example.data for example in examples), strict=True)
        vectors = self._shared_vectors(_by_column(encoded))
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
            texts, right = _by_column(rows), {row[:2] for row in rows}
            right |= {(a, b) for a in texts[:count] for b in self._negatives.answers.get(a, ())}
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
        if any(isinstance(second, tuple) for _, second in inputs):
            raise NlpkitError("A pair to predict has two texts, and this data has a list.")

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
        """Scored pairs count as similar in the upper half of their range."""
        may_be_grades = self.facts.get("shape") == "scored pairs" and len(rows) < ENOUGH_ROWS
        if not self.settings.label_order and not may_be_grades:
            refuse_class_ids(rows)
        pairs, values = scored_pairs(rows)
        if len(values) > 1 and set(values) == {-1}:
            raise NlpkitError("Every label is -1, so the rows are unlabelled. Use nlpkit predict.")
        middle = 0.5 if set(values) <= {0, 1} else (min(values) + max(values)) / 2
        return pairs, [{"label": _word(value > middle), "score": value} for value in values]

    def retrieval(self, rows: Sequence[Row], metrics: Sequence[str]) -> Retrieval | None:
        """Triplets are searched too, unless the metrics are those of pairs."""
        if (shape := shape_of(rows)) not in _SEARCHED:
            return None
        metrics = metrics or (self.metrics if "shape" in self.facts else ())
        if shape == "triplets" and set(metrics) & set(type(self).metrics):
            return None
        others = [text for row in rows for text in negatives_of(row)]
        return Retrieval(right_answers(rows), others)

    def metrics_for(self, references: Sequence[Any], chosen: Sequence[str]) -> Sequence[str]:
        """The default metrics follow the rows. Others that don't suit the rows are refused."""
        for_pairs, are_queries = type(self).metrics, isinstance(references[0], list)
        unsuited = [m for m in chosen if (m in for_pairs if are_queries else "@" in m)]
        if not unsuited:
            return chosen
        if are_queries and self.facts.get("shape") not in (*_SEARCHED, None):
            raise NlpkitError(
                "The pairs to score have no label. For the model's outputs on them, use `nlpkit "
                "predict`. If every pair is a text and its match, add --metric recall@1."
            )
        suited = _SEARCH_METRICS if are_queries else for_pairs
        if tuple(chosen) in (self.metrics, for_pairs):
            return suited
        rows = "positive pairs, which have no labels" if are_queries else "labelled or scored pairs"
        raise NlpkitError(f"{unsuited[0]} can't score {rows}. Use --metric {suited[0]}.")

    def calibrate_search(
        self, rows: Sequence[Row], embed: Callable[[Sequence[str], str | None], Array]
    ) -> None:
        """The threshold parts a query's own text from its negative, or from the next row's text."""
        pairs, values = scored_pairs(rows)
        queries, documents = map(embed, zip(*pairs, strict=True), self._roles)
        scores = pair_scores(self.similarity, queries, documents)
        self._fit_threshold(scores.tolist(), list(map(bool, values)))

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


def _by_column(rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Every row's first item, then every second, and so on. Rows may differ in length."""
    return [item for column in zip_longest(*rows) for item in column if item is not None]


def _word(similar: bool) -> str:
    return "similar" if similar else "dissimilar"
