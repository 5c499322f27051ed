"""Metrics that compare texts exactly as written."""

from collections.abc import Sequence
from statistics import fmean

from rapidfuzz.distance import Levenshtein

from nlpkit.core.metric import Metric


class ExactMatch(Metric):
    takes = str

    def compute(self, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        return {"exact-match": fmean(p == r for p, r in zip(predictions, references, strict=True))}


class CharacterErrorRate(Metric):
    higher_is_better = False
    takes = str

    def compute(self, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        edits = sum(map(Levenshtein.distance, predictions, references))
        return {"cer": min(1.0, edits / max(1, sum(map(len, references))))}
