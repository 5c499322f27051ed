"""Score predictions against references."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.core.task import Column
from nlpkit.engine.data import input_rows
from nlpkit.engine.settings import make_metrics, refuse_unknown

_PREDICTION = Column("prediction", ("output", "hypothesis"))
_REFERENCE = Column("reference", ("target", "restored", "right_data", "title", "label", "output"))


def score(
    metric: str | Sequence[str],
    predictions: Sequence[Any],
    references: Sequence[Any],
    **settings: Any,
) -> dict[str, float]:
    """Named scores from 0 to 1, by one metric or several."""
    metrics = make_metrics({"metric": metric, **settings})
    refuse_unknown(settings, [part.settings for part in metrics.values()], training=False)
    if isinstance(predictions, str) or isinstance(references, str):
        raise NlpkitError("Give the predictions and the references as lists.")
    if len(predictions) != len(references) or not len(references):
        raise NlpkitError(
            f"There are {len(predictions)} predictions and {len(references)} references. "
            "Scoring needs one prediction per reference, and at least one."
        )
    return apply_metrics(metrics, predictions, references)[0]


def apply_metrics(
    metrics: Mapping[str, Metric], predictions: Sequence[Any], references: Sequence[Any]
) -> tuple[dict[str, float], float]:
    """All the scores, and one number from the first metric that is higher when it is better."""
    scores: dict[str, float] = {}
    merits = []
    for name, metric in metrics.items():
        found = metric.compute(predictions, references)
        merits.append(fmean(found.values()) * (1 if metric.higher_is_better else -1))
        prefix = f"{name}/" if scores.keys() & found.keys() else ""
        scores |= {prefix + key: float(value) for key, value in found.items()}
    return scores, merits[0]


def read_scored_files(
    predictions: str, references: str, columns: str | None
) -> tuple[list[str], list[str]]:
    """`columns` is "A,B", one for each file. Either side may be left empty."""
    predicted, _, wanted = (columns or "").partition(",")
    return _column(predictions, _PREDICTION, predicted), _column(references, _REFERENCE, wanted)


def _column(path: str, column: Column, choice: str) -> list[str]:
    return [text for (text,) in input_rows(path, [column], [], choice or None).rows]
