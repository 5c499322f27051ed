"""ROUGE as Lin (2004) defines it."""

from collections import Counter
from collections.abc import Sequence
from unicodedata import category

from rapidfuzz.distance import LCSseq

from nlpkit.plugins.metrics.overlap import OverlapMetric


class Rouge(OverlapMetric):
    names = ("rouge-1", "rouge-2", "rouge-l")

    def words(self, text: str) -> list[str]:
        return "".join(c if category(c)[0] in "LMN" else " " for c in text.lower()).split()

    def pair(self, prediction: list[str], reference: list[str]) -> Sequence[float]:
        scores = []
        for n in (1, 2):
            predicted, wanted = _ngrams(prediction, n), _ngrams(reference, n)
            scores.append(_f1((predicted & wanted).total(), predicted.total(), wanted.total()))
        common = LCSseq.similarity(prediction, reference)
        return [*scores, _f1(common, len(prediction), len(reference))]


def _ngrams(units: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(units[i:] for i in range(n)), strict=False))


def _f1(shared: int, predicted: int, wanted: int) -> float:
    return 2 * shared / (predicted + wanted) if shared else 0.0
