"""Metrics that compare texts exactly as written."""

from collections.abc import Sequence
from statistics import fmean

from rapidfuzz.distance import Levenshtein

from nlpkit.core.metric import Metric
from nlpkit.plugins.metrics.overlap import MOST_CHARACTERS


class ExactMatch(Metric):
    takes = str
    several_references = True

    def compute(
        self, predictions: Sequence[str], references: Sequence[list[str]]
    ) -> dict[str, float]:
        return {"exact-match": fmean(p in r for p, r in zip(predictions, references, strict=True))}


class CharacterErrorRate(Metric):
    higher_is_better = False
    most_characters = MOST_CHARACTERS
    takes = str
    several_references = True

    def compute(
        self, predictions: Sequence[str], references: Sequence[list[str]]
    ) -> dict[str, float]:
        nearest = [
            min((Levenshtein.distance(text, option), len(option)) for option in options)
            for text, options in zip(predictions, references, strict=True)
        ]
        edits, characters = map(sum, zip(*nearest, strict=True))
        return {"cer": min(1.0, edits / max(1, characters))}
