"""Read labels, spans and tags such as B-PER, so that equal answers compare equal."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.helpers.text import TOKEN_SEPARATOR, truth

TAG = re.compile(r"O|(?P<part>[BIMESLU])(?:[-_](?P<label>\S+))?|(?P<kind>\w+)-(?P<end>[BIMES])")
"""The part of a span comes before its label, as in B-LOC, or after it, as in LAC's LOC-B."""

LEVELS = "##"
"""Between the levels of a label in a hierarchy, as in PaddleNLP's files."""

_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")
_BETWEEN_LABELS = re.compile(f"[,，;；|、\t\n{TOKEN_SEPARATOR}]")
_MIXED = "Spans can't be compared with tags or labels. Use `nlpkit evaluate`."


def comparable(predictions: Sequence[Any], references: Sequence[Any]) -> list[list[Any]]:
    """Both sides, with entities or several labels as sets, yes or no as booleans, or else text."""
    sides = (predictions, references)
    values = [*predictions, *references]
    if all(isinstance(value, frozenset) for value in values):
        return list(map(list, sides))
    if any(map(are_tags, sides)):
        if any(map(_are_spans, sides)):
            raise NlpkitError(_MIXED)
        return _entities(predictions, references)
    lists = [value for value in values if isinstance(value, list)]
    if any(isinstance(item, dict) for item in chain(*lists)):
        if len(lists) < len(values):
            raise NlpkitError(_MIXED)
        return [[frozenset(map(_span, spans)) for spans in side] for side in sides]
    if lists:
        return [[frozenset(map(label_text, label_list(row))) for row in side] for side in sides]
    labels = [list(map(label_text, side)) for side in sides]
    if all(truth(label) is not None for label in chain(*labels)):
        return [list(map(truth, side)) for side in labels]
    return labels


def class_scores(predicted: Sequence[Any], wanted: Sequence[Any]) -> dict[Any, dict[str, float]]:
    """Each class's precision, recall, F1 and support, from the two sides of `comparable`."""
    hits, given, support = Counter[Any](), Counter[Any](), Counter[Any]()
    for ours, theirs in zip(map(item_set, predicted), map(item_set, wanted), strict=True):
        hits.update(map(class_of, ours & theirs))
        given.update(map(class_of, ours))
        support.update(map(class_of, theirs))
    return {
        label: {
            "precision": hits[label] / max(1, given[label]),
            "recall": hits[label] / max(1, support[label]),
            "f1": 2 * hits[label] / (given[label] + support[label]),
            "support": support[label],
        }
        for label in sorted(given | support, key=lambda label: (-support[label], str(label)))
    }


def item_set(row: Any) -> frozenset[Any]:
    return row if isinstance(row, frozenset) else frozenset([row])


def class_of(item: Any) -> Any:
    """An item is a label, or an entity as (start, end, label)."""
    return item[2] if isinstance(item, tuple) else item


def from_json(cell: Any) -> Any:
    """The list or dict that a sheet's cell holds as JSON. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def label_list(cell: Any) -> list[Any]:
    """A row's labels, from a list, from JSON, or from a text with separators such as commas."""
    if not isinstance(cell := from_json(cell), str):
        return list(cell) if isinstance(cell, list | tuple) else [cell]
    if cell.lstrip().startswith(('["', "['")):
        raise NlpkitError(f'{cell!r:.60} is not a JSON list. Write ["a", "b"] or a,b')
    return [label for label in _BETWEEN_LABELS.split(cell) if label.strip()]


def label_text(value: Any) -> str:
    """1.0 is the label 1, as a table with a gap makes floats of integers. 007 stays 007."""
    text = str(value).strip()
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def are_tags(rows: Sequence[Any]) -> bool:
    """Whether the rows are sentences' tags. Rows of one word each, such as S, M, L, are labels."""
    sentences = list(map(tags_of, rows))
    if all(len(tags) < 2 for tags in sentences):
        return False
    fits = [isinstance(tag, str) and bool(TAG.fullmatch(tag)) for tag in chain(*sentences)]
    return 2 * sum(fits) > len(fits)


def groups(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """(first, past the last, label) for each span, in BIO, BMES, BIOES or BILOU.

    A tag that continues nothing begins a span.
    """
    found: list[tuple[int, int, str]] = []
    open_label = None
    for n, tag in enumerate(tags):
        part, label = tag_parts(tag)
        if part in "IMEL" and label == open_label:
            found[-1] = (found[-1][0], n + 1, label)
        elif part != "O":
            found.append((n, n + 1, label))
        open_label = label if part in "BIM" else None
    return found


def tag_parts(tag: str) -> tuple[str, str]:
    """The letter for its place in a span, and the span's label."""
    if match := TAG.fullmatch(tag):
        return match["part"] or match["end"] or "O", match["label"] or match["kind"] or "span"
    # An annotation tool's label may have spaces in it.
    return (tag[0], tag[2:]) if tag.startswith(("B-", "I-")) else ("I", tag)


def _are_spans(rows: Sequence[Any]) -> bool:
    return all(isinstance(row, list) and all(isinstance(x, dict) for x in row) for row in rows)


def tags_of(row: Any) -> list[Any]:
    return row if isinstance(row, list) else str(row).replace(TOKEN_SEPARATOR, " ").split()


def _entities(predictions: Sequence[Any], references: Sequence[Any]) -> list[list[Any]]:
    sides = [list(map(tags_of, side)) for side in (predictions, references)]
    for n, (predicted, wanted) in enumerate(zip(*sides, strict=True), 1):
        for tag in (*predicted, *wanted):
            if not TAG.fullmatch(str(tag)):
                raise NlpkitError(f"Row {n} has {tag!r:.40}, not a tag such as O, B-PER or I-PER.")
        if len(predicted) != len(wanted):
            raise NlpkitError(
                f"Row {n} has {len(predicted)} predicted tags and {len(wanted)} reference tags. "
                "Both need one tag for each token."
            )
    return [[frozenset(groups(tags)) for tags in side] for side in sides]


def _span(span: Any) -> tuple[Any, ...]:
    try:
        return span["start"], span["end"], span["label"]
    except (TypeError, LookupError) as error:
        raise NlpkitError(
            "A list must hold labels, tags, or spans with a start, an end and a label, not "
            f"{span!r:.60}."
        ) from error
