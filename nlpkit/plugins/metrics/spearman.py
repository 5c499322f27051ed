"""Spearman's rank correlation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.core.tokens import Array
from nlpkit.helpers.labels import is_number


class Spearman(Metric):
    reads = "score"

    def predicted_field(self, predictions: Sequence[Mapping[str, Any]]) -> str:
        """A classifier's score is its confidence, so its labels are ranked instead."""
        has_classes = any(len(own.get("probabilities") or ()) > 1 for own in predictions)
        if has_classes or self.output_kind == "number":
            return "label"
        pairs: list[Any] = [(own.get("score"), own.get("label")) for own in predictions]
        if all(is_number(score) and is_number(label) for score, label in pairs):
            # A score that decides the label, as a cosine does, puts the labels in order.
            labels = [label for _, label in sorted((float(a), float(b)) for a, b in pairs)]
            return "score" if labels == sorted(labels) else "label"
        return "score" if any(score is not None for score, _ in pairs) else "label"

    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        a, b = _centred_ranks(predictions), _centred_ranks(references)
        spread = np.linalg.norm(a) * np.linalg.norm(b)
        return {"spearman": float(a @ b / spread) if spread else 0.0}


def _centred_ranks(values: Sequence[Any]) -> Array:
    try:
        numbers = np.array([float(value) for value in values])
    except (TypeError, ValueError) as error:
        raise NlpkitError(f"spearman needs numbers: {error}. Choose another --metric.") from error
    if len(gaps := np.flatnonzero(np.isnan(numbers))):
        raise NlpkitError(f"spearman needs numbers, and row {gaps[0] + 1} has NaN. Mend it.")
    _, which, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[which]
    return np.asarray(ranks - ranks.mean())
