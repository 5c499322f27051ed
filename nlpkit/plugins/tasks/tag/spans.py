"""A row of tokens and tags, as a text and its spans."""

import re
from collections.abc import Sequence
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row
from nlpkit.helpers.labels import TAG, groups
from nlpkit.helpers.text import IDEOGRAPH, TOKEN_SEPARATOR


def span(text: str, start: int, end: int, label: str) -> dict[str, Any]:
    """Make a span, without the white space that some tokenizers count as part of a word."""
    inside = text[start:end]
    start += len(inside) - len(inside.lstrip())
    inside = inside.strip()
    return {"text": inside, "label": label, "start": start, "end": start + len(inside)}


def plain_text(cell: str | tuple[str, ...]) -> str:
    return _join(_listed(cell))[0]


def _listed(cell: str | tuple[str, ...]) -> list[str]:
    return cell.split(TOKEN_SEPARATOR) if isinstance(cell, str) else list(cell)


def _tags(row: Row) -> list[str]:
    return " ".join(_listed(row[1])).replace(TOKEN_SEPARATOR, " ").split()


def tag_numbers(row: Row) -> list[int]:
    """The row's tags if they are numbers, and otherwise none."""
    tags = _tags(row) if all(isinstance(own, str) for own in row[1]) else []
    return list(map(int, tags)) if all(re.fullmatch("[0-9]{1,6}", tag) for tag in tags) else []


def with_names(row: Row, names: Sequence[str]) -> Row:
    if not (numbers := tag_numbers(row)):
        return row
    if not names:
        raise NlpkitError(
            "The tags are numbers, which don't say what they mark. List their names in order from "
            "0, as in --set tag_names=O,B-PER,I-PER, or name a file that has one a line."
        )
    if max(numbers) >= len(names):
        raise NlpkitError(
            f"A row has the tag {max(numbers)}, and tag_names has {len(names)} names, from 0."
        )
    return row[0], tuple(names[n] for n in numbers)


def tagged_text(row: Row) -> tuple[str, list[dict[str, Any]]]:
    """A row of tokens and tags, or of a text and offsets, as text and its spans."""
    cell = row[0]
    if isinstance(cell, str) and all(isinstance(own, dict) for own in row[1]):
        places = sorted({(own["start"], own["end"], own["label"]) for own in row[1]})
        found = [span(cell, *own) for own in places]
        return cell if found else plain_text(cell), [own for own in found if own["text"]]
    if any(isinstance(own, dict) for own in row[1]):
        raise NlpkitError("offsets point into a text, and this row has a list of tokens")
    tags = _tags(row)
    if bad := [tag for tag in tags if not TAG.fullmatch(tag)]:
        raise NlpkitError(f"{bad[0][:30]!r} is not a tag such as O, B-PER or I-PER")
    tokens = _listed(cell)
    if tokens == [cell]:
        tokens = list(cell) if len(cell) == len(tags) else cell.split()
    if len(tokens) != len(tags):
        raise NlpkitError(f"there are {len(tokens)} tokens and {len(tags)} tags")
    text, starts = _join(tokens)
    return text, [
        span(text, starts[first], starts[past - 1] + len(tokens[past - 1]), label)
        for first, past, label in groups(tags)
    ]


def _join(tokens: Sequence[str]) -> tuple[str, list[int]]:
    """The text, and where each token starts. Only words that aren't Chinese get a space between."""
    has_words = any(len(token) > 1 for token in tokens)
    is_chinese = any(map(IDEOGRAPH.search, tokens))
    parts, starts, length = [], [], 0
    for before, token in zip(["", *tokens], tokens, strict=False):
        # Chinese tagged by character may keep a few words whole, while it spells out numbers.
        spaced = len(before + token) > 2 if is_chinese else has_words
        gap = " " if spaced and before and not IDEOGRAPH.search(before[-1:] + token[:1]) else ""
        starts.append(length + len(gap))
        parts.append(gap + token)
        length += len(parts[-1])
    return "".join(parts), starts
