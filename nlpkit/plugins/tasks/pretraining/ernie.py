"""ERNIE 2.0's continual multi-task pretraining (Sun et al., 2020)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from nlpkit.core.arrays import Values
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.settings import FromFile
from nlpkit.core.task import Example, Row
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.tasks.encoding import EncodingSettings, EncodingTask
from nlpkit.plugins.tasks.pretraining.masking import Masker
from nlpkit.plugins.tasks.pretraining.objectives import OBJECTIVES, Passage, Question
from nlpkit.plugins.tasks.pretraining.passages import PassageSettings, PassageTask, passages
from nlpkit.plugins.tasks.sentences.pooling import apply_pooling, pooling_plan

_HELD_OUT_EVERY = 10
# Few passages have a connective, so those that do are mostly used for it. Masking comes with every
# other objective, so it seldom needs a passage to itself.
_BOOSTS = {"discourse": 20, "masking": 0.01}
_ON_THE_WHOLE = ("reordering", "distance", "discourse", "relevance")


def _stages(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [[name.strip() for name in stage.split("+")] for stage in value.split(",")]


class ErnieSettings(PassageSettings, EncodingSettings):
    stages: Annotated[list[list[str]], BeforeValidator(_stages), Field(min_length=1)] | None = (
        Field(
            None,
            description="The objectives that each stage adds, as A,B+C. Default: masking, "
            "distance+relevance, reordering+discourse, capitalisation+token-document",
        )
    )
    mask_share: float = Field(0.15, gt=0, lt=1, description="Chance that a word or term is masked")
    terms: Annotated[list[str], FromFile()] = Field(
        [], description="Phrases and entities to mask whole: A,B,C or a file of one a line"
    )
    relevance: Annotated[
        list[tuple[str, str, Literal["0", "1", "2"]]], FromFile(("query", "title", "label"))
    ] = Field(
        [],
        exclude=True,
        description="A file of query, title and label: 0 for strong, 1 for weak, 2 for unrelated",
    )

    @field_validator("stages")
    @classmethod
    def _known(cls, stages: list[list[str]] | None) -> list[list[str]] | None:
        for name in (name for stage in stages or [] for name in stage):
            if name not in OBJECTIVES:
                raise unknown_name("objective", name, OBJECTIVES)
        return stages


@dataclass(frozen=True)
class Asked:
    objective: str
    ids: list[int]
    segments: Array
    labels: dict[str, tuple[Array, Array]]
    """By objective: the places whose states answer, and the answers."""


class ErniePretrain(PassageTask, EncodingTask):
    Settings = ErnieSettings
    needs = "masking"
    special_tokens = ("start", "end", "mask")
    task_ids = len(OBJECTIVES)

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        """Each passage with its neighbours, and one of the next document."""
        documents = [list(passages(text, settings.passage_length)) for (text,) in rows]
        documents = [parts for parts in documents if parts]
        found: list[Row] = []
        for d, parts in enumerate(documents):
            other = documents[(d + 1) % len(documents)] if documents[1:] else [""]
            padded = ["", *parts, ""]
            found += [(*padded[n : n + 3], other[n * 7 % len(other)]) for n in range(len(parts))]
        return found

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        # The objectives that are slowest to learn come first, and so get the most steps.
        stages = settings.stages or [
            ["masking"],
            ["distance", "relevance"][: 1 + bool(settings.relevance)],
            ["reordering", "discourse"],
            ["capitalisation", "token-document"],
        ]
        if any("relevance" in stage for stage in stages) and len(settings.relevance) < 2:
            raise NlpkitError("The relevance objective needs rows: add --set relevance=FILE.")
        return {"stages": stages}

    def build(self) -> None:
        self._stages: list[list[str]] = self.facts["stages"]
        self._masker = Masker(self.tokenizer, self.settings.terms, self.settings.mask_share)
        for name in dict.fromkeys(name for stage in self._stages for name in stage):
            if OBJECTIVES[name].classes:
                self.add_linear(name, OBJECTIVES[name].classes, self.backbone.width)
        rows = list(self.settings.relevance)
        self._held_out_relevance = rows[::_HELD_OUT_EVERY]
        del rows[::_HELD_OUT_EVERY]
        self._relevance = rows

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [Example(Passage(*row), tokens=0) for row in rows]

    def shares(self, progress: float) -> dict[str, float]:
        """The stages are equally long. Half of one goes to what it adds, half to the earlier ones.

        At 1, which is for measuring, all have the same share.
        """
        stage = min(int(progress * len(self._stages)), len(self._stages) - 1)
        new, old = self._stages[stage], [name for names in self._stages[:stage] for name in names]
        if progress >= 1:
            return dict.fromkeys([*old, *new], 1.0)
        return {name: 1 / len(group) for group in (old, new) for name in group}

    def vary(self, example: Example, rng: np.random.Generator, progress: float) -> Example:
        shares = self.shares(progress)
        # A weighted order, in which the first objective that the passage suits is taken.
        keys = {k: rng.exponential() / share / _BOOSTS.get(k, 1) for k, share in shares.items()}
        for name in [*sorted(keys, key=keys.__getitem__), "masking"]:
            if question := self._question(name, example.data, rng, progress):
                break
        assert question
        asked = self._asked(name, question, name == "masking" or "masking" in shares, rng)
        return Example(asked, len(asked.ids))

    def _question(
        self, name: str, passage: Passage, rng: np.random.Generator, progress: float
    ) -> Question | None:
        if ask := OBJECTIVES[name].ask:
            return ask(passage, rng)
        if not (rows := self._held_out_relevance if progress >= 1 else self._relevance):
            return None
        query, title, label = rows[rng.integers(len(rows))]
        return Question((query, title), int(label))

    def _asked(self, name: str, question: Question, masks: bool, rng: np.random.Generator) -> Asked:
        tokenizer, texts = self.tokenizer, question.segments
        encoded = tokenizer.encode(texts)
        room = self.max_length - 1 - len(texts)
        most = room if sum(map(len, encoded)) <= room else room // len(texts)
        ids, units, segments = [tokenizer.special_id("start")], [-1], [0]
        for n, (text, own) in enumerate(zip(texts, encoded, strict=True)):
            offsets = tokenizer.offsets(text)[:most]
            units += [*(self._masker.units(text, offsets) + len(ids) * 10_000), -1]
            ids += [*own[:most], tokenizer.special_id("end")]
            segments += [min(n, self.backbone.segment_count - 1)] * (len(offsets) + 1)

        labels, inside = {}, np.arange(1, len(ids) - 1)
        if question.label is not None:
            labels[name] = np.array([0]), np.array([question.label])
        elif question.capitals is not None:
            changed = [question.capitals[a:b] != texts[0][a:b] for a, b in offsets]
            labels[name] = inside, np.array(changed, dtype=np.int64)
        elif question.elsewhere is not None:
            [others] = tokenizer.encode([question.elsewhere])
            labels[name] = inside, np.isin(ids[1:-1], others).astype(np.int64)
        if masks:
            fed, places = self._masker.mask(np.array(ids), np.array(units), rng)
            labels["masking"], ids = (places, np.array(ids)[places]), fed.tolist()
        labels = {key: value for key, value in labels.items() if len(value[0])}
        return Asked(name, ids, np.array(segments), labels)

    def _answers(self, examples: Sequence[Example]) -> Iterator[tuple[str, Tensor, Values, Values]]:
        """For each objective: its logits, its labels, and each label's share of its example."""
        batch: list[Asked] = [example.data for example in examples]
        tokens = Tokens.bidirectional([asked.ids for asked in batch])
        task_ids = np.array([list(OBJECTIVES).index(asked.objective) for asked in batch])
        segments = np.concatenate([asked.segments for asked in batch])
        tokens = replace(tokens, segments=segments, tasks=task_ids.repeat(tokens.lengths))
        states = self.backbone.forward(tokens)
        found = defaultdict(list)
        for row, asked in enumerate(batch):
            for name, (places, labels) in asked.labels.items():
                start = row if name in _ON_THE_WHOLE else tokens.starts[row]
                shares = np.full(len(labels), 1 / len(labels), np.float32)
                found[name].append((start + places, labels, shares))
        columns = [map(np.concatenate, zip(*parts, strict=True)) for parts in found.values()]
        sent = iter(self.backend.arrays.upload(*pooling_plan(tokens, "mean", 0), *chain(*columns)))
        # A backbone with few layers learns far sooner from mean states than from its start token.
        means = apply_pooling(self.backend, states, *islice(sent, 2))
        for name in found:
            places, labels, shares = islice(sent, 3)
            own = self.backend.take(means if name in _ON_THE_WHOLE else states, places)
            logits = self.backbone.logits(own) if name == "masking" else self.linear(name, own)
            yield name, logits, labels, shares

    def loss(self, examples: Sequence[Example]) -> Tensor:
        ops = self.backend
        nothing = ops.sum(next(iter(self.backbone.parameters.values())).reshape([-1])[:1]) * 0
        terms = [
            ops.sum(ops.cross_entropy(logits, labels) * ops.arrays.tensor(shares))
            for _, logits, labels, shares in self._answers(examples)
        ]
        return sum(terms[1:], terms[0]) if terms else nothing

    def measure(self, examples: Sequence[Example]) -> dict[str, tuple[float, int]]:
        ops, total = self.backend, 0.0
        sums: dict[str, tuple[float, int]] = {}
        for name, logits, labels, shares in self._answers(examples):
            losses = ops.numpy(ops.cross_entropy(logits, labels))
            labels, shares = map(ops.arrays.host, (labels, shares))
            right = ops.top_k(ops.float32(logits), 1)[1][:, 0] == labels
            total += float(losses @ shares)
            sums[f"{name}-loss"] = float(losses.sum()), len(labels)
            sums[f"{name}-accuracy"] = float(right.sum()), len(labels)
            for label in range(OBJECTIVES[name].classes):
                sums[f"{name}/{label}"] = float((labels == label).sum()), len(labels)
        return {"loss": (total, len(examples)), **sums}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """An objective's majority is the accuracy of always giving its commonest label."""
        scores = {"loss": means["loss"]}
        for name, objective in OBJECTIVES.items():
            if f"{name}-loss" in means:
                scores |= {key: means[key] for key in (f"{name}-loss", f"{name}-accuracy")}
                if objective.classes:
                    shares = (means[f"{name}/{label}"] for label in range(objective.classes))
                    scores[f"{name}-majority"] = max(shares)
        return scores
