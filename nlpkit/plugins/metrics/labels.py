"""Metrics for labels and labelled spans."""

import logging
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.helpers.text import truth

logger = logging.getLogger(__name__)


class Accuracy(Metric):
    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        predicted, wanted = _comparable(predictions, references)
        return {"accuracy": fmean(p == w for p, w in zip(predicted, wanted, strict=True))}


class F1(Metric):
    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        predicted, wanted = _comparable(predictions, references)
        pairs = list(zip(predicted, wanted, strict=True))
        if isinstance(wanted[0], frozenset):
            found = sum(len(p & w) for p, w in pairs)
            return {"f1": 2 * found / max(1, sum(len(p) + len(w) for p, w in pairs))}
        hits, mentions = Counter(p for p, w in pairs if p == w), Counter(predicted + wanted)
        classes = [True] if isinstance(wanted[0], bool) else list(mentions)
        return {"f1": fmean(2 * hits[label] / max(1, mentions[label]) for label in classes)}


def _comparable(*sides: Sequence[Any]) -> list[list[Any]]:
    """Spans as sets, yes-or-no labels as booleans however they are spelled, the rest as text."""
    values = [value for side in sides for value in side]
    if all(isinstance(value, list) for value in values):
        return [[frozenset(map(_span, spans)) for spans in side] for side in sides]
    if any(isinstance(value, list) for value in values):
        raise NlpkitError("Spans can't be compared with tags or labels. Use `nlpkit evaluate`.")
    if all(truth(value) is not None for value in values):
        return [list(map(truth, side)) for side in sides]
    predicted, wanted = (list(map(_label, side)) for side in sides)
    if set(predicted).isdisjoint(wanted):
        logger.warning(
            "No predicted label, such as %.30r, is among the references, such as %.30r. "
            "The model is poor, or the two use different names.",
            predicted[0],
            wanted[0],
        )
    return [predicted, wanted]


def _span(span: Any) -> tuple[Any, ...]:
    try:
        return span["start"], span["end"], span["label"]
    except (TypeError, LookupError) as error:
        raise NlpkitError(
            f"A list must hold spans, each with a start, an end and a label, not {span!r:.60}. "
            "To score a model against tags, use `nlpkit evaluate`."
        ) from error


def _label(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
