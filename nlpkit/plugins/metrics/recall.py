"""Recall at rank 1, for retrieval."""

from collections.abc import Sequence
from statistics import fmean

from nlpkit.core.metric import Metric


class RecallAtOne(Metric):
    """A prediction is a query's first hit, and a reference lists the query's right texts."""

    takes = str
    several_references = True

    def compute(
        self, predictions: Sequence[str], references: Sequence[Sequence[str]]
    ) -> dict[str, float]:
        queries = zip(predictions, references, strict=True)
        return {"recall@1": fmean((hit in right) / len(set(right)) for hit, right in queries)}
