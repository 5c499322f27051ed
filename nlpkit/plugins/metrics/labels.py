"""Metrics for a label, for sets of labels, and for entities given as spans or as tags."""

from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from nlpkit.core.metric import Metric
from nlpkit.helpers.labels import (
    TAG,
    are_tags,
    class_scores,
    comparable,
    groups,
    label_text,
    tags_of,
)


class LabelMetric(Metric):
    def mismatch(
        self, predictions: Sequence[Any], references: Sequence[Any], known: Collection[str]
    ) -> str | None:
        predicted, wanted = map(set, comparable(predictions, references))
        possible = set(map(label_text, known))
        if isinstance(example := next(iter(wanted)), bool):
            return None
        if isinstance(example, frozenset):
            # A set holds labels, or entities as (start, end, label).
            predicted, wanted = (
                {item if isinstance(item, str) else item[2] for row in side for item in row}
                for side in (predicted, wanted)
            )
            possible |= {label for tag in known for _, _, label in groups([tag])}
            predicted = predicted or {label for label in possible if not TAG.fullmatch(label)}
        if not predicted or not wanted or wanted & (predicted | possible):
            return None
        return (
            f"The predictions ({_some(predicted)}) and the references ({_some(wanted)}) have no "
            "label in common."
        )


class Accuracy(LabelMetric):
    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        predicted, wanted = comparable(predictions, references)
        if self.output_kind != "labels" and (are_tags(predictions) or are_tags(references)):
            sides = (predictions, references)
            predicted, wanted = ([tag for row in side for tag in tags_of(row)] for side in sides)
        return {"accuracy": fmean(p == w for p, w in zip(predicted, wanted, strict=True))}


class F1(LabelMetric):
    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        predicted, wanted = comparable(predictions, references)
        pairs = list(zip(predicted, wanted, strict=True))
        if isinstance(wanted[0], frozenset):
            found = sum(len(p & w) for p, w in pairs)
            return {"f1": 2 * found / max(1, sum(len(p) + len(w) for p, w in pairs))}
        hits, mentions = Counter(p for p, w in pairs if p == w), Counter(predicted + wanted)
        classes = [True] if isinstance(wanted[0], bool) else list(mentions)
        return {"f1": fmean(2 * hits[label] / max(1, mentions[label]) for label in classes)}


class MacroF1(LabelMetric):
    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        classes = class_scores(*comparable(predictions, references)).values()
        return {"macro-f1": fmean(own["f1"] for own in classes) if classes else 0.0}


def _some(labels: Collection[Any]) -> str:
    shown = [f"{label!r:.30}" for label in sorted(labels, key=str)[:3]]
    return ", ".join(shown) + ", …" * (len(labels) > len(shown))
