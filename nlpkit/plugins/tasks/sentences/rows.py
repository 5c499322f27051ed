"""The four shapes of sentence data, and a threshold on similarities."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row
from nlpkit.helpers.labels import from_json
from nlpkit.helpers.text import truth

Shape = Literal["labelled pairs", "scored pairs", "positive pairs", "triplets"]

_INFERENCE_LABELS = {"contradiction": 0.0, "neutral": 1.0, "entailment": 2.0}
# Too few rows may lack some of a scale's grades by chance.
ENOUGH_ROWS = 12


def similarity(label: str) -> float | None:
    """The number that a label or score stands for, or None for text."""
    if (known := truth(label)) is not None:
        return float(known)
    try:
        number = float(label.replace(",", "."))  # as spreadsheets in much of Europe write it
        return number if math.isfinite(number) else None
    except ValueError:
        return _INFERENCE_LABELS.get(label.strip().lower())


def unlisted(rows: list[Row]) -> list[Row]:
    """A row for each of a list's positives. If any row lists negatives, all have tuples."""
    cells = [(row[0], *map(_list_or_text, row[1:])) for row in rows]
    rows = [(row[0], text, *row[2:]) for row in cells for text in _as_tuple(row[1])]
    if not any(isinstance(own, tuple) for row in rows for own in row[2:]):
        return rows
    rows = [(*row[:2], _as_tuple(row[2])) for row in rows]
    return rows if any(row[2] for row in rows) else [row[:2] for row in rows]


def _list_or_text(cell: str | tuple[str, ...]) -> str | tuple[str, ...]:
    """A sheet holds a list as JSON."""
    listed = from_json(cell)
    if isinstance(listed, list | tuple) and all(isinstance(text, str) for text in listed):
        return tuple(dict.fromkeys(filter(str.strip, listed)))
    return cell


def _as_tuple(cell: str | tuple[str, ...]) -> tuple[str, ...]:
    return cell if isinstance(cell, tuple) else (cell,)


def negatives_of(row: Row) -> tuple[str, ...]:
    return _as_tuple(row[2]) if len(row) == 3 else ()


def shape_of(rows: Sequence[Row]) -> Shape:
    advice = "If that is the wrong column, pass --columns TEXT_A,TEXT_B,LABEL."
    for column in (0, 1):
        if all(similarity(row[column]) is not None for row in rows):
            raise NlpkitError(f"Text {column + 1} of every pair is a label or a number. {advice}")
    if len(rows[0]) == 2:
        return "positive pairs"
    if isinstance(rows[0][2], tuple):
        return "triplets"
    values = [similarity(row[2]) for row in rows]
    if None not in values:
        odd = [row for row, value in zip(rows, values, strict=True) if value not in (0, 1)]
        if odd and 50 * len(odd) < len(rows):
            raise NlpkitError(f"Nearly every label is 0 or 1, but not that of {odd[0]}. Fix it.")
        return "scored pairs" if odd else "labelled pairs"
    few_kinds = len({row[2] for row in rows}) <= min(10, len(rows) // 3)
    if few_kinds or 2 * values.count(None) < len(values):
        first, second, label = rows[values.index(None)]
        raise NlpkitError(
            f"The pair {first[:30]!r}, {second[:30]!r} has the label {label[:30]!r}. "
            "Use 0 and 1, or scores, or list the labels from least to most similar with "
            f"--set label_order=A,B. {advice}"
        )
    return "triplets"


def refuse_class_ids(rows: Sequence[Row]) -> None:
    """Inference data numbers its classes in any order, and marks an unlabelled row with -1."""
    labels = {str(row[2]).strip().removesuffix(".0") for row in rows if len(row) == 3}
    if labels == {"1", "2", "3"} or {"2"} < labels <= {"-1", "0", "1", "2"}:
        ids = sorted(labels - {"-1"})
        raise NlpkitError(
            f"The labels are {', '.join(sorted(labels))}, which may be grades or the ids of "
            "classes. List them from least to most similar: "
            f"--set label_order={','.join(ids[::-1])} if {ids[0]} is entailment and {ids[-1]} is "
            f"contradiction, or --set label_order={','.join(ids)} if a higher one is more similar."
            + " First remove the rows of -1, if they have no label."
            * ("-1" in labels)
        )


def ranked_labels(rows: Sequence[Row], order: Sequence[str]) -> list[Row]:
    """The rows, with each label replaced by its place in `order`."""
    ranks = {label.removesuffix(".0"): str(n) for n, label in enumerate(order)}
    labels = [str(row[2]).strip().removesuffix(".0") for row in rows]
    # A run keeps its order, and must not apply that of three classes to a file of 0 and 1.
    is_binary = set(labels) == {"0", "1"} and len(order) > 2 and len(rows) > 2 * ENOUGH_ROWS
    if is_binary or not ranks.keys() >= set(labels):
        found = ", ".join(label[:20] for label in sorted(set(labels))[:8])
        raise NlpkitError(
            f"label_order is {','.join(order)}, and these rows have the labels {found}. Give their "
            'order with --set label_order=A,B, or read them as scores with --set label_order="".'
        )
    return [(*row[:2], ranks[label]) for row, label in zip(rows, labels, strict=True)]


def right_answers(pairs: Sequence[Row]) -> dict[str, list[str]]:
    """Each first text of positive pairs or triplets, with its second texts."""
    answers: dict[str, list[str]] = {}
    for query, answer in dict.fromkeys(row[:2] for row in pairs):
        answers.setdefault(query, []).append(answer)
    return answers


def scored_pairs(rows: Sequence[Row]) -> tuple[list[Row], list[float]]:
    """Any shape as pairs with numbers. A positive pair's negative is the next row's second text."""
    shape = shape_of(rows)
    if shape in ("labelled pairs", "scored pairs"):
        return [row[:2] for row in rows], [similarity(row[2]) or 0.0 for row in rows]
    positives: list[Row] = [row[:2] for row in rows]
    if shape == "triplets":
        negatives: list[Row] = [(row[0], text) for row in rows for text in negatives_of(row)[:1]]
    else:
        known = set(positives)
        shifted = ((row[0], rows[(n + 1) % len(rows)][1]) for n, row in enumerate(rows))
        negatives = [pair for pair in shifted if pair not in known]
    return positives + negatives, [1.0] * len(positives) + [0.0] * len(negatives)


def best_threshold(scores: Sequence[float], similar: Sequence[bool], highest: float = 1.0) -> float:
    """The cut with the highest accuracy, midway between two scores. None is over `highest`."""
    values, which = np.unique(scores, return_inverse=True)
    gains = np.bincount(which, weights=np.where(similar, -1, 1))
    below = int(np.concatenate([[0], np.cumsum(gains)]).argmax())
    edges = [values[0] - 0.02, *values, min(values[-1] + 0.02, highest)]
    return float(edges[below] + edges[below + 1]) / 2
