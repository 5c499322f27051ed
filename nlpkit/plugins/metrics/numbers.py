"""Metrics for predicted numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.core.tokens import Array


class Pearson(Metric):
    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        a, b = _numbers("pearson", predictions), _numbers("pearson", references)
        return {"pearson": float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0}


class MeanAbsoluteError(Metric):
    higher_is_better = False
    is_bounded = False

    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        return {
            "mae": float(abs(_numbers("mae", predictions) - _numbers("mae", references)).mean())
        }


def _numbers(name: str, values: Sequence[Any]) -> Array:
    try:
        return np.array([float(value) for value in values])
    except (TypeError, ValueError) as error:
        raise NlpkitError(f"{name} needs numbers: {error}. Choose another --metric.") from error
