"""The four shapes of sentence data, and a threshold on cosines."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row
from nlpkit.helpers.text import truth

Shape = Literal["labelled pairs", "scored pairs", "positive pairs", "triplets"]

_INFERENCE_LABELS = {"contradiction": 0.0, "neutral": 1.0, "entailment": 2.0}


def similarity(label: str) -> float | None:
    """The number that a label or score stands for, or None for text."""
    if (known := truth(label)) is not None:
        return float(known)
    try:
        number = float(label.replace(",", "."))  # as spreadsheets in much of Europe write it
        return number if math.isfinite(number) else None
    except ValueError:
        return _INFERENCE_LABELS.get(label.strip().lower())


def shape_of(rows: Sequence[Row]) -> Shape:
    advice = "If that is the wrong column, pass --columns TEXT_A,TEXT_B,LABEL."
    for column in (0, 1):
        if all(similarity(row[column]) is not None for row in rows):
            raise NlpkitError(f"Text {column + 1} of every pair is a label or a number. {advice}")
    if len(rows[0]) == 2:
        return "positive pairs"
    values = [similarity(row[2]) for row in rows]
    if None not in values:
        odd = [row for row, value in zip(rows, values, strict=True) if value not in (0, 1)]
        if odd and 50 * len(odd) < len(rows):
            raise NlpkitError(f"Nearly every label is 0 or 1, but not that of {odd[0]}. Mend it.")
        return "scored pairs" if odd else "labelled pairs"
    few_kinds = len({row[2] for row in rows}) <= min(10, len(rows) // 3)
    if few_kinds or 2 * values.count(None) < len(values):
        first, second, label = rows[values.index(None)]
        raise NlpkitError(
            f"The pair {first[:30]!r}, {second[:30]!r} has the label {label[:30]!r}. "
            f"Use 0 and 1, or scores. {advice}"
        )
    return "triplets"


def scored_pairs(rows: Sequence[Row]) -> tuple[list[Row], list[float]]:
    """Any shape as pairs with numbers. A positive pair's negative is the next row's second text."""
    shape = shape_of(rows)
    if shape in ("labelled pairs", "scored pairs"):
        return [row[:2] for row in rows], [similarity(row[2]) or 0.0 for row in rows]
    positives: list[Row] = [row[:2] for row in rows]
    if shape == "triplets":
        negatives: list[Row] = [(row[0], row[2]) for row in rows]
    else:
        known = set(positives)
        shifted = ((row[0], rows[(n + 1) % len(rows)][1]) for n, row in enumerate(rows))
        negatives = [pair for pair in shifted if pair not in known]
    return positives + negatives, [1.0] * len(positives) + [0.0] * len(negatives)


def best_threshold(cosines: Sequence[float], similar: Sequence[bool]) -> float:
    """The cut with the highest accuracy, midway between two cosines."""
    values, which = np.unique(cosines, return_inverse=True)
    gains = np.bincount(which, weights=np.where(similar, -1, 1))
    below = int(np.concatenate([[0], np.cumsum(gains)]).argmax())
    edges = [values[0] - 0.02, *values, values[-1] + 0.02]
    return float(edges[below] + edges[below + 1]) / 2
