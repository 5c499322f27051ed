"""Match texts by the cosine of their vectors."""

import logging
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.task import Column, EmbeddingTask, Example, Export, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array
from nlpkit.plugins.tasks.demos import questions
from nlpkit.plugins.tasks.encoding import EncodingSettings, EncodingTask, Framed
from nlpkit.plugins.tasks.sentences import losses
from nlpkit.plugins.tasks.sentences.folder import read_recipe, recipe_files
from nlpkit.plugins.tasks.sentences.pooling import pool, unit_length
from nlpkit.plugins.tasks.sentences.rows import best_threshold, scored_pairs, shape_of

logger = logging.getLogger(__name__)

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class SentenceSettings(EncodingSettings):
    pooling: Literal["mean", "cls", "max"] | None = Field(
        None, description="How token states become one vector. Default: the model's, or mean"
    )
    normalize: bool | None = Field(
        None, description="Scale vectors to length 1. Default: as the model does"
    )
    prompt: str | None = Field(None, description="Text put before every input")
    prompt_name: str | None = Field(None, description="One of the model's own prompts")
    loss: Literal["auto", "classifier", "cosent", "in-batch"] = Field(
        "auto", frozen=True, description="auto is cosent with labels or scores, else in-batch"
    )
    scale: PositiveFloat | None = Field(
        None, frozen=True, description="Multiplies cosines. Default: 10 for cosent, 20 in-batch"
    )


class SentenceTransformer(EncodingTask, EmbeddingTask):
    Settings = SentenceSettings
    columns = (
        Column("text_a", ("sentence1", "question1", "query", "anchor", "premise", "句子1")),
        Column("text_b", ("sentence2", "question2", "title", "positive", "hypothesis", "句子2")),
        Column(
            "label",
            ("score", "similarity", "is_duplicate", "negative", "标签"),
            optional=True,
            takes=(str, int, bool, float),
        ),
    )
    metrics: tuple[str, ...] = ("accuracy", "f1", "spearman")

    @classmethod
    def demo(cls) -> list[Row]:
        return questions.rows()

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        return TaskState(facts=read_recipe(folder), trained=True)

    @classmethod
    def row_labels(cls, rows: Sequence[Row]) -> Iterable[str]:
        is_labelled = shape_of(rows) == "labelled pairs"
        return (_word(value > 0) for value in scored_pairs(rows)[1]) if is_labelled else ()

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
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
        return {"shape": shape, "loss": loss, "classes": classes, "threshold": None}

    def build(self) -> None:
        settings, facts = self.settings, self.facts
        # As facts, these outlast the settings when the run becomes another's backbone.
        facts["pooling"] = (
            [settings.pooling] if settings.pooling else facts.get("pooling", ["mean"])
        )
        for name in ("normalize", "max_length", "prompt", "prompt_name"):
            if getattr(settings, name) is not None:
                facts[name] = getattr(settings, name)
        width = self.backbone.width * len(facts["pooling"])
        self.dimension = min(facts.get("truncate_dim") or width, width)
        self.couples_examples = facts.get("loss") != "classifier"
        if facts.get("classes"):
            self.add_linear("classifier", len(facts["classes"]), 3 * width)
        if facts.get("shape", "scored pairs") == "scored pairs":
            self.metrics = ("spearman",)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        pairs, values = scored_pairs(rows)
        if self.facts["loss"] == "in-batch":
            if self.facts["shape"] == "labelled pairs":
                rows = [pair for pair, value in zip(pairs, values, strict=True) if value]
                logger.info("The in-batch loss trains on the %d similar pairs.", len(rows))
            pairs, values = list(rows), [1.0] * len(rows)
        prompt = self._prompt(None)
        columns = (self._frame(texts, prompt) for texts in zip(*pairs, strict=True))
        return [
            Example((texts, value), sum(len(t.ids) for t in texts), cut=any(t.cut for t in texts))
            for texts, value in zip(zip(*columns, strict=True), values, strict=True)
        ]

    def loss(self, examples: Sequence[Example]) -> Tensor:
        ops, count = self.backend, len(examples)
        scale = self.settings.scale or (10.0 if self.facts["loss"] == "cosent" else 20.0)
        rows, values = zip(*(example.data for example in examples), strict=True)
        texts = list(chain.from_iterable(zip(*rows, strict=True)))
        by_length = np.argsort([len(text.ids) for text in texts], kind="stable")
        vectors = self._shared_pool([texts[n] for n in by_length])
        if self.facts["loss"] != "classifier":
            vectors = unit_length(ops, vectors)
        places = np.argsort(by_length)
        u, v = ops.take(vectors, places[:count]), ops.take(vectors, places[count:])
        if self.facts["loss"] == "cosent":
            return losses.cosent(ops, u, v, np.array(values), scale)
        if self.facts["loss"] == "in-batch":
            right = {row[:2] for row in rows}
            also_right = [[a == b or (a, b) in right for b in texts[count:]] for a in texts[:count]]
            return losses.in_batch(ops, u, v, np.array(also_right), scale)
        logits = self.linear("classifier", ops.concat([u, v, abs(u - v)], axis=1))
        return ops.sum(ops.cross_entropy(logits, np.searchsorted(self.facts["classes"], values)))

    def _shared_pool(self, texts: list[Framed]) -> Tensor:
        """Where examples are compared, each process encodes a share, and all see every vector."""
        ops, prompt = self.backend, self._prompt(None)
        if ops.world == 1 or not self.couples_examples:
            return self._pool(texts, prompt)
        mine = texts[ops.rank :: ops.world]
        vectors = ops.gather(self._pool(mine, prompt) if mine else None)
        order = np.argsort(np.arange(len(texts)) % ops.world, kind="stable")
        return ops.take(vectors, np.argsort(order))

    def export(self, peer: str) -> Export:
        checkpoint = self.backbone.export("", paddle=peer == "paddlenlp")
        facts = self.facts | {"max_length": self.max_length}
        return Export(checkpoint, recipe_files(facts, self.backbone.width))

    def embed(self, texts: Sequence[str], batch_size: int, role: str | None = None) -> Array:
        prompt = self._prompt(role)

        def vectors(batch: list[Framed]) -> Array:
            pooled = self._pool(batch, prompt)
            pooled = unit_length(self.backend, pooled) if self.facts.get("normalize") else pooled
            return self.backend.numpy(pooled)[:, : self.dimension]

        return np.stack(self.compute(self._frame(texts, prompt), batch_size, vectors))

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        vectors = self.embed([text for pair in inputs for text in pair], batch_size)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        cosines = (vectors[::2] * vectors[1::2]).sum(axis=1).clip(-1, 1)
        return list(map(self._output, cosines.tolist()))

    def require_predictions(self) -> None:
        if self.facts.get("threshold") is None:
            raise NlpkitError(
                "This model only gives vectors, for `nlpkit embed` and `nlpkit index`. It has no "
                "threshold or head to predict with. Train it, for this or another task: "
                "nlpkit run sentence-transformer --backbone MODEL --train FILE"
            )

    def questions(self, rows: Sequence[Row]) -> tuple[list[Row], list[Any]]:
        """Scored pairs count as similar in the upper half of their range."""
        pairs, values = scored_pairs(rows)
        middle = 0.5 if set(values) <= {0, 1} else (min(values) + max(values)) / 2
        return pairs, [{"label": _word(value > middle), "score": value} for value in values]

    def calibrate(self, outputs: list[Any], references: Sequence[Any]) -> list[Any]:
        cosines = [output["score"] for output in outputs]
        similar = [reference["label"] == _word(True) for reference in references]
        self.facts["threshold"] = best_threshold(cosines, similar)
        return list(map(self._output, cosines))

    def _output(self, cosine: float) -> dict[str, Any]:
        threshold = self.facts.get("threshold")
        return ({} if threshold is None else {"label": _word(cosine > threshold)}) | {
            "score": cosine
        }

    def _prompt(self, role: str | None) -> str:
        if role and role not in _PROMPT_NAMES:
            raise unknown_name("role", role, _PROMPT_NAMES)
        if "prompt" in self.facts:
            return str(self.facts["prompt"])
        prompts = self.facts.get("prompts", {})
        if (asked := self.facts.get("prompt_name")) and asked not in prompts:
            raise unknown_name("prompt_name", asked, prompts)
        names = (asked, *_PROMPT_NAMES.get(role or "", ()), self.facts.get("default_prompt"))
        return next((prompts[name] for name in names if name in prompts), "")

    def _frame(self, texts: Sequence[str], prompt: str) -> list[Framed]:
        texts = [prompt + text for text in texts]
        if self.facts.get("lower_case"):
            texts = [text.lower() for text in texts]
        return list(map(self.frame, self.tokenizer.encode(texts)))

    def _pool(self, batch: Sequence[Framed], prompt: str) -> Tensor:
        skips_prompt = prompt and not self.facts.get("pools_prompt", True)
        skip = len(self._frame([""], prompt)[0].ids) - 1 if skips_prompt else 0
        tokens = self.tokens(batch)
        if self.facts["pooling"] == ["cls"] and not skip:
            return self.backbone.forward(tokens, wanted=tokens.starts)
        return pool(
            self.backend, self.backbone.forward(tokens), tokens, self.facts["pooling"], skip
        )


def _word(similar: bool) -> str:
    return "similar" if similar else "dissimilar"
