"""Tagged text as people store it, and the spans that tags mark."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row
from nlpkit.helpers.tags import TAG, groups
from nlpkit.helpers.text import IDEOGRAPH, TOKEN_SEPARATOR

_SAMPLE_LINES = 500


def span(text: str, start: int, end: int, label: str) -> dict[str, Any]:
    """Without the white space that some tokenizers count as part of a word."""
    inside = text[start:end]
    start += len(inside) - len(inside.lstrip())
    inside = inside.strip()
    return {"text": inside, "label": label, "start": start, "end": start + len(inside)}


def plain_text(cell: str | tuple[str, ...]) -> str:
    return _join(_listed(cell))[0]


def _listed(cell: str | tuple[str, ...]) -> list[str]:
    return cell.split(TOKEN_SEPARATOR) if isinstance(cell, str) else list(cell)


def tagged_text(row: Row) -> tuple[str, list[dict[str, Any]]]:
    """A row of tokens and tags, as text and its spans."""
    cell, tags = row[0], " ".join(_listed(row[1])).split()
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
    spaced = any(len(token) > 1 for token in tokens)
    parts, starts, length = [], [], 0
    for before, token in zip(["", *tokens], tokens, strict=False):
        gap = " " if spaced and before and not IDEOGRAPH.search(before[-1:] + token[:1]) else ""
        starts.append(length + len(gap))
        parts.append(gap + token)
        length += len(parts[-1])
    return "".join(parts), starts


def token_a_line(lines: Iterable[str]) -> dict[int, Row] | None:
    """CoNLL's layout: a token first and its tag last, with a blank line after each sentence."""
    lines = iter(lines)
    sample = list(islice(lines, _SAMPLE_LINES))
    filled = [fields for fields in map(_fields, sample) if fields]
    tagged = [fields for fields in filled if fields[1:] and TAG.fullmatch(fields[-1])]
    if not tagged or any(TOKEN_SEPARATOR in line for line in sample):
        return None
    # Lines that hold whole sentences vary in their number of tags, and have no gaps between.
    [(width, count)] = Counter(map(len, tagged)).most_common(1)
    has_gaps = not all(map(_fields, sample[:-1]))
    if count < 0.6 * len(filled) or not (has_gaps or width == 2):
        return None
    numbered = width > 2 and all(f[0].isdigit() for f in tagged if len(f) == width)

    sentences: dict[int, list[tuple[str, str]]] = {}
    first_line = None
    for n, fields in enumerate(map(_fields, chain(sample, lines)), 1):
        if not fields or fields[0] == "-DOCSTART-":
            first_line = None
        elif TAG.fullmatch(fields[-1]) or not (n == 1 or fields[0].startswith("#")):
            first_line = first_line or n
            # A tag with no token tags a space.
            token = fields[numbered] if fields[1 + numbered :] else " "
            sentences.setdefault(first_line, []).append((token, fields[-1]))
    return {n: tuple(zip(*pairs, strict=True)) for n, pairs in sentences.items()}


def _fields(line: str) -> list[str]:
    fields = line.split()
    if "\t" in line and TAG.fullmatch(line.rpartition("\t")[2].strip()):
        return [field.strip() for field in line.split("\t") if field.strip()]
    if len(fields) == 1 and "," in line:
        if line.startswith(",,") and TAG.fullmatch(fields[0][2:]):  # a comma that isn't quoted
            return [",", fields[0][2:]]
        return [field for field in next(csv.reader(fields)) if field]
    return fields
