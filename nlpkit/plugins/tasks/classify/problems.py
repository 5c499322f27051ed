"""Tell from the labels whether a row has one class, several labels or a number."""

import ast
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, Literal, TypeAlias

from nlpkit.core.errors import NlpkitError
from nlpkit.helpers.labels import LEVELS, is_number

Problem: TypeAlias = Literal["single-label", "multi-label", "regression"]
Cell: TypeAlias = str | tuple[str, ...]

_SEPARATORS = re.compile(r"[,，;；|、]")
_NAME_MARKS = re.compile(r"\s*[/+&#\s]\s*")
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*|[-+]?\d+,[1-9]")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]\d+)?")
_MOST_CLASSES = 20
_WAY_OUT = "If each different label really is one class, add --set problem=single-label."


def listed(cell: Cell) -> Cell:
    """A sheet holds a list as JSON, or as Python prints it."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            items = ast.literal_eval(cell)
            if isinstance(items, list) and all(isinstance(item, str | int) for item in items):
                return tuple(str(item).strip() for item in items)
    return cell


def one_label(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    if len(cell) != 1:
        raise NlpkitError(f"A row has the labels {list(cell)!r:.60}, and the model gives it one.")
    return cell[0]


def several_labels(cell: Cell, separator: str | None = None) -> list[str]:
    """A label in a hierarchy brings those above it: a##b gives a and a##b."""
    if isinstance(cell := listed(cell), str):
        cell = tuple(cell.split(separator) if separator else _SEPARATORS.split(cell))
    paths = (label.strip().split(LEVELS) for label in cell)
    labels = (label for path in paths for label in accumulate(path, lambda a, b: a + LEVELS + b))
    return list(dict.fromkeys(filter(None, labels)))


def number(cell: Cell) -> float:
    text = one_label(cell)
    # A comma before three digits may set thousands apart.
    text = text.replace(",", ".") if re.fullmatch(r"[-+]?\d+,\d\d?", text) else text
    if not (is_number(text) and math.isfinite(float(text))):
        raise NlpkitError(f"Regression needs numbers, and a row has the label {text!r:.60}.")
    return float(text)


def evident_problem(cells: Sequence[Cell]) -> Problem | None:
    """The problem, where the labels leave no doubt that it isn't single-label."""
    distinct = set(map(listed, set(cells)))
    if any(len(cell) != 1 for cell in distinct if isinstance(cell, tuple)):
        return "multi-label"
    labels = set(map(one_label, distinct))
    if all(map(_NUMBER.fullmatch, labels)):  # 1,5 could be two labels, or a fraction
        fractions = [label for label in labels if "." in label and _FRACTION.fullmatch(label)]
        return "regression" if len(fractions) > _MOST_CLASSES else None
    # A list that a tool has made needs no splitting.
    split = (_parts(cell) for cell in distinct if isinstance(cell, str))
    return "multi-label" if any(len(own) > 1 and own <= labels for own in split) else None


def find_problem(cells: Sequence[Cell]) -> Problem:
    """Where the labels could be read in two ways, this asks."""
    if problem := evident_problem(cells):
        return problem
    counts = Counter(map(one_label, cells))
    are_numbers = all(map(_NUMBER.fullmatch, counts))
    regression = "To predict a number, add --set problem=regression. " * are_numbers
    if combined := _combination(list(counts)):
        mark = None if _SEPARATORS.search(combined) else _NAME_MARKS.search(combined)
        flag = f"label_separator='{mark[0].strip() or ' '}'" if mark else "problem=multi-label"
        raise NlpkitError(
            f"The label {combined[:40]!r} may combine several labels. For multi-label "
            f"classification, add --set {flag}. {regression}{_WAY_OUT}"
        )
    if are_numbers and (fraction := next(filter(_FRACTION.fullmatch, counts), None)):
        raise NlpkitError(f"The labels are numbers such as {fraction}. {regression}{_WAY_OUT}")
    if len(counts) > max(_MOST_CLASSES, counts.total() // 2):
        raise NlpkitError(f"{wrong_column(counts)} {regression}{_WAY_OUT}")
    return "single-label"


def wrong_column(counts: Counter[Any]) -> str:
    return (
        f"The {counts.total()} training rows have {len(counts)} different labels, such as "
        f"{next(iter(counts))!r:.32}. If that is the wrong column, pass --columns TEXT,LABEL, "
        "such as --columns 2,1."
    )


def _parts(label: str) -> set[str]:
    return set(map(str.strip, _SEPARATORS.split(label))) - {""}


def _combination(labels: list[str]) -> str | None:
    """A label whose parts all occur in other labels too.

    Names of classes share words, as "very good" and "very bad" or "phone/good" and "phone/bad" do.
    So parts with only spaces or such marks between them must each be a whole label.
    """
    parts = {label: _parts(label) for label in labels}
    uses = Counter(part for own in parts.values() for part in own)
    for label, own in parts.items():
        if len(own) > 1 and all(uses[part] > 1 for part in own):
            return label
        if len(words := _NAME_MARKS.split(label)) > 1 and all(word in parts for word in words):
            return label
    return None
