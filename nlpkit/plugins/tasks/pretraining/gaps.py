"""Choose the sentences that PEGASUS takes out of a passage: those most like the rest."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from rapidfuzz.distance import LCSseq

from nlpkit.core.tokens import Array
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tokenizers.segmenter import words

_UNIT = re.compile(rf"{IDEOGRAPH.pattern}|(?:(?!{IDEOGRAPH.pattern})\w)+")

Units = Sequence[Sequence[str]]


def scoring_units(sentence: str, stop_words: Collection[str]) -> list[str]:
    """Ideographs and other scripts' words, in lower case."""
    sentence = sentence.lower()
    if stop_words:
        sentence = " ".join(word for word in words(sentence) if word not in stop_words)
    return _UNIT.findall(sentence)


def independent(units: Units, count: int, count_repeats: bool) -> list[int]:
    table = _counts(units)
    scores = _rouge_1(table, table.sum(axis=0), count_repeats)
    return sorted(np.argsort(-scores, kind="stable")[:count].tolist())


def sequential(units: Units, count: int, count_repeats: bool) -> list[int]:
    table, chosen = _counts(units), list[int]()
    for _ in range(count):
        scores = _rouge_1(table + table[chosen].sum(axis=0), table.sum(axis=0), count_repeats)
        scores[chosen] = -1
        chosen.append(int(scores.argmax()))
    return sorted(chosen)


def by_rouge_l(
    units: Units, lengths: Sequence[int], ratio: float, count_repeats: bool
) -> list[int]:
    """Grow the selection until its characters are over `ratio` of the others'."""
    codes: dict[str, int] = {}
    # As one character a unit, which is what rapidfuzz compares fastest.
    texts = ["".join(chr(codes.setdefault(u, len(codes))) for u in own) for own in units]
    chosen: list[int] = []
    rest = list(range(len(texts)))

    def score(candidate: int) -> float:
        selection = "".join([texts[n] for n in sorted([*chosen, candidate])])
        others = "".join([texts[n] for n in rest if n != candidate])
        if count_repeats:
            return LCSseq.similarity(selection, others) / max(1, len(selection) + len(others))
        blocks = LCSseq.editops(selection, others).as_matching_blocks()
        common = {unit for block in blocks for unit in selection[block.a : block.a + block.size]}
        return len(common) / max(1, len(set(selection)) + len(set(others)))

    def size(part: list[int]) -> int:
        return sum(lengths[n] for n in part)

    while len(rest) > 1 and size(chosen) <= ratio * size(rest):
        chosen.append(max(rest, key=score))
        rest.remove(chosen[-1])
    return rest if size(chosen) > size(rest) else sorted(chosen)


def _counts(units: Units) -> Array:
    """[sentences, distinct units]."""
    codes: dict[str, int] = {}
    columns = [codes.setdefault(unit, len(codes)) for own in units for unit in own]
    rows = np.arange(len(units)).repeat([len(own) for own in units])
    cells = rows * len(codes) + np.array(columns, dtype=np.int64)
    return np.bincount(cells, minlength=len(units) * len(codes)).reshape(len(units), len(codes))


def _rouge_1(selections: Array, whole: Array, count_repeats: bool) -> Array:
    """Each selection's F score against what it leaves of the whole."""
    others = whole - selections
    if not count_repeats:
        selections, others = selections > 0, others > 0
    sizes = selections.sum(axis=1) + others.sum(axis=1)
    return np.asarray(2 * np.minimum(selections, others).sum(axis=1) / np.maximum(sizes, 1))
