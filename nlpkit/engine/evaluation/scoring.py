"""Score predictions against references."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from nlpkit.core.data import Column, Kind
from nlpkit.core.errors import NlpkitError
from nlpkit.core.metric import Metric
from nlpkit.engine.data.cells import as_value
from nlpkit.engine.settings import make_metrics, refuse_unknown
from nlpkit.helpers.labels import is_number, label_text


def score(
    metric: str | Sequence[str],
    predictions: Iterable[Any],
    references: Iterable[Any],
    kind: Kind | None = None,
    **settings: Any,
) -> dict[str, float]:
    """Named scores, by one metric or several. Each side is a list, an array or a Series.

    With a `kind`, the values are read as a column of that kind is: "a,b" is then two labels.
    """
    metrics = make_metrics({"metric": metric, **settings})
    if not metrics:
        raise NlpkitError("Name at least one metric.")
    refuse_unknown(settings, [part.settings for part in metrics.values()], training=False)
    predicted, wanted = _listed(predictions, "predictions"), _listed(references, "references")
    if len(predicted) != len(wanted) or not wanted:
        raise NlpkitError(
            f"There are {len(predicted)} predictions and {len(wanted)} references. "
            "Scoring needs one prediction per reference, and at least one."
        )
    if kind:
        predicted, wanted = _read(predicted, "prediction", kind), _read(wanted, "reference", kind)
    for name, own in metrics.items():
        own.output_kind = kind
        outputs, targets = both_inputs(name, own, predicted, wanted)
        # Beside lists of labels, an empty cell is a row that has none.
        if own.takes is object and not isinstance(outputs[0], list | frozenset):
            _refuse_gaps(name, outputs, "prediction")
            _refuse_gaps(name, targets, "reference")
    known = predicted[0].get("probabilities") or () if isinstance(predicted[0], dict) else ()
    if problem := mismatch(metrics, predicted, wanted, known):
        raise NlpkitError(f"{problem} Give both the same names, or choose others with --columns.")
    return apply_metrics(metrics, predicted, wanted)[0]


def _listed(values: Any, side: str) -> list[Any]:
    is_table = hasattr(values, "columns") or hasattr(values, "column_names")
    if is_table or isinstance(values, str | bytes | Mapping | Set) or not np.iterable(values):
        raise NlpkitError(
            f"Give the {side} as a list, an array or one column of a table, not as a "
            f"{type(values).__name__}."
        )
    items = _plain(values if hasattr(values, "__array__") else list(values))
    is_column = getattr(values, "shape", ())[1:] == (1,)
    return [item[0] for item in items] if is_column else list(items)


def _read(items: list[Any], side: str, kind: Kind) -> list[Any]:
    column, values = Column(side, kind=kind), list[Any]()
    try:
        for item in items:
            values.append(item if isinstance(item, dict) else _plain(as_value(item, column)))
    except NlpkitError as error:
        raise NlpkitError(f"Row {len(values) + 1}: {error}.") from error
    return values


def _plain(value: Any) -> Any:
    """Convert to Python's own types. A float32 becomes the number that it prints as."""
    if isinstance(value, np.floating):
        return float(str(value))
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind not in "fO":
            return array.tolist()
        return list(map(_plain, array)) if array.ndim else _plain(array[()])
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _refuse_gaps(name: str, values: Sequence[Any], side: str) -> None:
    """A table's missing value is saved as an empty cell or as "nan", which is no class."""
    texts = [value.strip().lower() if isinstance(value, str) else value for value in values]
    are_numbers = all(text == "" or is_number(text) for text in texts)
    gaps = ("", "nan") if are_numbers else ("",) if side == "reference" else ()
    if missing := [n for n, text in enumerate(texts, 1) if text in gaps]:
        raise NlpkitError(f"{name} can't score {side} {missing[0]}, which is missing.")


def mismatch(
    metrics: Mapping[str, Metric],
    predictions: Sequence[Any],
    references: Sequence[Any],
    known: Collection[str],
) -> str | None:
    """Why these can't be scored against each other, or None. `known` are the model's labels."""
    problems = (
        metric.mismatch(*both_inputs(name, metric, predictions, references), known)
        for name, metric in metrics.items()
    )
    return next(filter(None, problems), None)


def apply_metrics(
    metrics: Mapping[str, Metric], predictions: Sequence[Any], references: Sequence[Any]
) -> tuple[dict[str, float], float]:
    """All the scores, and one number from the first metric that is higher when it is better."""
    scores: dict[str, float] = {}
    merits = []
    for name, metric in metrics.items():
        found = metric.compute(*both_inputs(name, metric, predictions, references))
        merits.append(fmean(found.values()) * (1 if metric.higher_is_better else -1))
        prefix = f"{name}/" if scores.keys() & found.keys() else ""
        scores |= {prefix + key: float(value) for key, value in found.items()}
    return scores, merits[0]


def both_inputs(
    name: str, metric: Metric, predictions: Sequence[Any], references: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    predicted = metric_inputs(name, metric, predictions, "prediction")
    return predicted, metric_inputs(name, metric, references, "reference")


def metric_inputs(name: str, metric: Metric, items: Sequence[Any], side: str) -> list[Any]:
    """Take the value that the metric scores from each prediction or reference, and check it."""
    field, values = metric.reads, []
    if side == "prediction" and all(isinstance(item, dict) for item in items):
        field = metric.predicted_field(items)
    for n, item in enumerate(items, 1):
        value = item.get(field) if isinstance(item, dict) and metric.takes is not dict else item
        if metric.output_kind == "labels" and field == "label" and isinstance(value, list):
            value = frozenset(map(label_text, value))
        several = side == "reference" and metric.takes is str and isinstance(value, list) and value
        options = several or [value]
        if any(map(_is_missing, options)):
            raise NlpkitError(
                f"{name} can't score {side} {n}, which is missing or NaN: {item!s:.60}"
            )
        # A reference comes from one column, so it isn't a dict even where the output is.
        takes = object if side == "reference" and metric.takes is dict else metric.takes
        if not all(isinstance(option, takes) for option in options):
            raise NlpkitError(
                f"{name} can't score {side} {n}, {item!s:.60}. Fix it, or choose another --metric."
            )
        if (most := metric.most_characters) and (length := max(map(len, options))) > most:
            raise NlpkitError(
                f"{name} scores texts of up to {most:,} characters, and {side} {n} has "
                f"{length:,}. Split it."
            )
        values.append(options if side == "reference" and metric.several_references else options[0])
    return values


def _is_missing(value: Any) -> bool:
    if isinstance(value, Real):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")  # pandas' own gaps
