"""The words that a tagger labels whole, and the cuts that let an entity begin inside one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.text import IDEOGRAPH

# Ideographs, then Thai and Lao, Tibetan and Burmese, Khmer, kana, and Hangul, whose words end in
# particles. No space marks where a name ends in these scripts, so each token stands alone.
_UNSPACED = re.compile(
    f"{IDEOGRAPH.pattern}|[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\uac00-\ud7af]"
)
# Below this share, entities' edges inside one kind of word are exceptions, or mistakes.
_USUAL_SHARE = 0.02


class Word(NamedTuple):
    token: int
    """The first of its tokens."""
    start: int
    end: int


class Words:
    """A tokenizer that also cuts a text wherever the training entities had an edge inside a word.

    `cuts` lists such places: by the shapes on each side, as "00" for between any two digits, or by
    the characters on each side, as "vs|ac".
    """

    def __init__(self, tokenizer: Tokenizer, cuts: Sequence[str] = ()) -> None:
        self._tokenizer, self._cuts = tokenizer, set(cuts)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not self._cuts:
            return self._tokenizer.encode(texts)
        parts = [[text[a:b] for a, b in self._parts(text)] for text in texts]
        encoded = iter(self._tokenizer.encode(list(chain(*parts))))
        return [list(chain(*islice(encoded, len(own)))) for own in parts]

    def words(self, text: str) -> list[Word]:
        """Runs of tokens that spell one word of a spaced script, or that share a character."""
        words: list[Word] = []
        count = 0
        for first, last in self._parts(text):
            part = text[first:last]
            reached = 0
            for n, (start, end) in enumerate(self._tokenizer.offsets(part)):
                if n and (start < reached or _is_one_word(part[reached - 1 : start + 1])):
                    words[-1] = Word(*words[-1][:2], first + max(end, reached))
                else:
                    words.append(Word(count, first + start, first + end))
                count, reached = count + 1, max(end, reached)
        return words

    def _parts(self, text: str) -> list[tuple[int, int]]:
        places = range(1, len(text)) if self._cuts else ()
        cuts = [n for n in places if {_shapes(text, n), _around(text, n)} & self._cuts]
        return list(pairwise([0, *cuts, len(text)]))


def learn_cuts(
    texts: Sequence[str], spans: Sequence[list[dict[str, Any]]], tokenizer: Tokenizer
) -> list[str]:
    """The `cuts` that put every entity's edges between words."""
    uncut, marked, present = Words(tokenizer), Counter[str](), Counter[str]()
    places: set[tuple[str, str]] = set()
    for text, entities in zip(texts, spans, strict=True):
        edges = {entity[side] for entity in entities for side in ("start", "end")}
        for _, start, end in uncut.words(text):
            inside = [n for n in range(start + 1, end) if " " not in text[n - 1 : n + 1]]
            present.update({_shapes(text, n) for n in inside})
            for n in edges.intersection(inside):
                marked[_shapes(text, n)] += 1
                places.add((_shapes(text, n), _around(text, n)))
    usual = {shapes for shapes, count in marked.items() if count >= _USUAL_SHARE * present[shapes]}
    return sorted({shapes if shapes in usual else around for shapes, around in places})


def _is_one_word(text: str) -> bool:
    return len(text) > 1 and all(_shape(character) in "0Aa" for character in text)


def _shapes(text: str, place: int) -> str:
    return _shape(text[place - 1]) + _shape(text[place])


def _around(text: str, place: int) -> str:
    return f"{text[max(0, place - 2) : place]}|{text[place : place + 2]}"


@cache
def _shape(character: str) -> str:
    if _UNSPACED.match(character):
        return "中"
    if character.isdigit():
        return "0"
    if unicodedata.category(character)[0] in "LM":  # an accent may be a character of its own
        return "A" if character.isupper() else "a"
    return " " if character.isspace() else "."
