"""Align a message with a rewriting of it, to see what became of each character."""

import unicodedata
from collections.abc import Container, Mapping
from itertools import groupby
from typing import TypeAlias

from rapidfuzz.distance import Levenshtein

from nlpkit.helpers.text import IDEOGRAPH

Known: TypeAlias = Mapping[str, Container[str]]
"""For each character, the characters that it has been seen to stand for."""

# A longer stretch with nothing in common is no restoration, and is slow to align.
_LONGEST_STRETCH = 48


def rewritten(source: str, output: str, known: Known) -> list[str]:
    """For each character of `source`, the text that stands for it in `output`.

    Inserted text goes with the character before it, or with the first.
    """
    parts = list(source)
    edits = Levenshtein.opcodes(source, output)
    for is_equal, group in groupby(edits, lambda edit: edit.tag == "equal"):
        first, *_, last = [*group] * 2
        start, end = first.src_start, last.src_end
        new = output[first.dest_start : last.dest_end][: 2 * _LONGEST_STRETCH]
        if is_equal or not source or end - start > _LONGEST_STRETCH:
            continue
        if start < end:
            parts[start:end] = _aligned(source[start:end], new, known)
        elif start:
            parts[start - 1] += new
        else:
            parts[0] = new + parts[0]
    return parts


def _aligned(old: str, new: str, known: Known) -> list[str]:
    """Weighted edit distance. Unit costs can't tell which of " 領" became "领"."""
    # best[j] is the cheapest way to turn the characters so far into new[:j], with its parts.
    best: list[tuple[int, tuple[str, ...]]] = [(10 * j, (new[:j],)) for j in range(len(new) + 1)]
    for character in old:
        dropping = 8 if IDEOGRAPH.match(character) else 6 if character.isalnum() else 2
        dropping -= "" in known.get(character, ())  # In a tie, drop what the pairs have dropped.
        row = [(best[0][0] + dropping, (*best[0][1], ""))]
        for j, written in enumerate(new):
            *before, part = row[j][1]
            options = [
                (row[j][0] + 10, (*before, part + written)),
                (best[j + 1][0] + dropping, (*best[j + 1][1], "")),
                (best[j][0] + _replacing(character, written, known), (*best[j][1], written)),
            ]
            row.append(min(options, key=lambda option: option[0]))
        best = row
    leading, first, *others = best[-1][1]
    return [leading + first, *others]


def _replacing(old: str, new: str, known: Known) -> int:
    if unicodedata.normalize("NFKC", old) == new:
        return 0
    if new in known.get(old, ()):
        return 1
    if is_blank(old):
        return 11
    return 4 if old.isalnum() == new.isalnum() else 7


def is_blank(character: str) -> bool:
    """White space, or an invisible character such as U+2062."""
    return character.isspace() or unicodedata.category(character) == "Cf"
