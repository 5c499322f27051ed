"""Refuse labels that are not classes: several topics a row, ratings, or a column of texts."""

import re
from collections import Counter

from nlpkit.core.errors import NlpkitError

_LIST_MARKS = re.compile(r"[,，;；|、\[\]'\"]")
_NAME_MARKS = re.compile(r"\s*[/+&#\s]\s*")
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*|[-+]?\d+,[1-9]")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_WAY_OUT = "If each different label really is one class, add --set labels_are_classes=true."


def require_classes(counts: Counter[str]) -> None:
    if combined := _combination(list(counts)):
        raise NlpkitError(
            f"The label {combined[:40]!r} combines several labels. That is multi-label "
            f"classification, and classify gives a text one label. {_WAY_OUT}"
        )
    fraction = next(filter(_FRACTION.fullmatch, counts), None)
    if fraction and all(map(_NUMBER.fullmatch, counts)):
        raise NlpkitError(
            f"The labels are numbers such as {fraction}. Predicting a number is regression, which "
            f"classify doesn't do. Round them to a few whole grades. {_WAY_OUT}"
        )
    if len(counts) > max(20, counts.total() // 2):
        raise NlpkitError(f"{wrong_column(counts)} {_WAY_OUT}")


def wrong_column(counts: Counter[str]) -> str:
    return (
        f"The {counts.total()} training rows have {len(counts)} different labels, such as "
        f"{next(iter(counts))[:30]!r}. If that is the wrong column, pass --columns TEXT,LABEL, "
        "such as --columns 2,1."
    )


def _combination(labels: list[str]) -> str | None:
    """A label whose parts all occur in other labels too.

    Names of classes share words, as "very good" and "very bad" or "phone/good" and "phone/bad" do.
    So parts with only spaces or such marks between them must each be a whole label.
    """
    parts = {label: set(map(str.strip, _LIST_MARKS.split(label))) - {""} for label in labels}
    uses = Counter(part for own in parts.values() for part in own)
    for label, own in parts.items():
        if len(own) > 1 and all(uses[part] > 1 for part in own):
            return label
        if len(words := _NAME_MARKS.split(label)) > 1 and all(word in parts for word in words):
            return label
    return None
