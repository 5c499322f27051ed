"""Metrics of a search, as trec_eval defines them where a text is either right or wrong."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

from nlpkit.core.metric import Metric
from nlpkit.helpers.labels import from_json


class RankingMetric(Metric):
    """A prediction lists a query's hits, best first. A reference lists its right texts."""

    reads = "ranking"
    name: ClassVar[str]
    k: ClassVar[int] = 10

    def predicted_field(self, predictions: Sequence[Any]) -> str:
        return self.reads if self.reads in predictions[0] else "label"

    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        scores = []
        for hits, right in zip(map(_texts, predictions), map(_texts, references), strict=True):
            top = hits[: self.k]
            ranks = sorted(top.index(text) + 1 for text in set(right) if text in top)
            scores.append(self.score(ranks, len(set(right))) if ranks else 0.0)
        return {f"{self.name}@{self.k}": fmean(scores)}

    @abstractmethod
    def score(self, ranks: list[int], right: int) -> float:
        """One query's score, from the ranks up to k that hold any of its `right` texts."""


class Recall(RankingMetric):
    name = "recall"

    def score(self, ranks: list[int], right: int) -> float:
        return len(ranks) / right


class ReciprocalRank(RankingMetric):
    name = "mrr"

    def score(self, ranks: list[int], right: int) -> float:
        return 1 / ranks[0]


class Ndcg(RankingMetric):
    name = "ndcg"

    def score(self, ranks: list[int], right: int) -> float:
        return _gain(ranks) / _gain(range(1, min(right, self.k) + 1))


def _gain(ranks: Sequence[int]) -> float:
    return sum(1 / math.log2(rank + 1) for rank in ranks)


def _texts(value: Any) -> list[str]:
    """From a text, or a list of texts or of a search's hits."""
    items = listed if isinstance(listed := from_json(value), list | tuple) else [value]
    return [str(item.get("text", item) if isinstance(item, dict) else item) for item in items]
