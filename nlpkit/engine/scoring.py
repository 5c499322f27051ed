"""Score predictions against references."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.core.task import Column
from nlpkit.engine.data import input_file
from nlpkit.engine.outputs import is_several, unguarded
from nlpkit.engine.settings import make_metrics, refuse_unknown

_PREDICTION = Column("prediction", ("output", "hypothesis", "score"))
_LABELS = ("label", "标签", "score")
_TEXTS = ("title", "summary", "标题", "摘要", "output")
_REFERENCE = Column("reference", ("target", "tgt", "restored", "right_data", *_LABELS, *_TEXTS))


def score(
    metric: str | Sequence[str],
    predictions: Sequence[Any],
    references: Sequence[Any],
    **settings: Any,
) -> dict[str, float]:
    """Named scores, by one metric or several."""
    metrics = make_metrics({"metric": metric, **settings})
    if not metrics:
        raise NlpkitError("Name at least one metric.")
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
        found = metric.compute(
            metric_inputs(name, metric, predictions, "prediction"),
            metric_inputs(name, metric, references, "reference"),
        )
        merits.append(fmean(found.values()) * (1 if metric.higher_is_better else -1))
        prefix = f"{name}/" if scores.keys() & found.keys() else ""
        scores |= {prefix + key: float(value) for key, value in found.items()}
    return scores, merits[0]


def metric_inputs(name: str, metric: Metric, items: Sequence[Any], side: str) -> list[Any]:
    values = []
    for n, item in enumerate(items, 1):
        value = item.get(metric.reads) if isinstance(item, dict) else item
        several = side == "reference" and metric.takes is str and isinstance(value, list) and value
        options = several or [value]
        if not all(option is not None and isinstance(option, metric.takes) for option in options):
            raise NlpkitError(
                f"{name} can't score {side} {n}, {str(item)[:60]}. "
                "Mend it, or choose another --metric."
            )
        values.append(options if side == "reference" and metric.several_references else options[0])
    return values


def read_scored_files(
    predictions: str, references: str, columns: str | None, **reading: Any
) -> tuple[list[Any], list[Any]]:
    """`columns` is "A,B", one for each file. Either side may be left empty."""
    predicted, _, wanted = (columns or "").partition(",")
    return _column(predictions, _PREDICTION, predicted, reading), _column(
        references, _REFERENCE, wanted, reading
    )


def _column(path: str, column: Column, choice: str, reading: dict[str, Any]) -> list[Any]:
    """Reads `predict`'s records too: the first of several texts, and the score beside a label."""
    items = []
    usage = "PREDICTION,REFERENCE (either may be empty)"
    for value, record in input_file(
        path, [column], [], choice or None, usage, **reading
    ).raw_entries():
        if column is _PREDICTION and is_several(value):
            value = value[0]
        value = unguarded(path, value) if "output" in record else value
        with_score = {"label": value, "score": record.get("score", value)}
        items.append(with_score if "score" in record and not choice else value)
    return items
