from collections.abc import Sequence
from statistics import fmean

from nlpkit.core.metric import Metric


class Jaccard(Metric):
    takes = str

    def compute(self, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        rows = zip(predictions, references, strict=True)
        sets = [(set(predicted.split()), set(wanted.split())) for predicted, wanted in rows]
        return {"jaccard": fmean(len(a & b) / max(1, len(a | b)) for a, b in sets)}
