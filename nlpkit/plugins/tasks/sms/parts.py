"""Cut a long message into parts, alone or together with its restoration."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Container
from itertools import pairwise

from rapidfuzz.distance import Levenshtein

from nlpkit.core.task import Row
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tasks.sms.contacts import CONTACT

_BREAK = re.compile(r"[。！？；，!?;,\n]")


def windows(text: str, tokenizer: Tokenizer, most: int) -> list[str]:
    """Parts that add up to the text, of `most` tokens or fewer."""
    starts = _token_starts(text, tokenizer)
    parts, start, first_token = [], 0, 0
    while first_token + most < len(starts):
        limit = max(starts[first_token + most], start + 1)
        end = _break_point(text, start, limit, range(len(text)))
        parts.append(text[start:end])
        start, first_token = end, bisect_right(starts, end - 1)
    return [*parts, text[start:]]


def aligned_parts(pair: Row, tokenizer: Tokenizer, most: int) -> list[Row]:
    """Pairs that add up to this one, cut only beside characters that both texts share.

    A part has `most` tokens or fewer in all, unless it has no such place to be cut at.
    """
    source, target = pair
    in_target = {
        block.a + n: block.b + n
        for block in Levenshtein.editops(source, target).as_matching_blocks()
        for n in range(block.size + 1)
    }
    in_target |= {0: 0, len(source): len(target)}
    places = sorted(in_target)
    source_starts, target_starts = (_token_starts(text, tokenizer) for text in pair)

    def tokens_before(place: int) -> int:
        return bisect_left(source_starts, place) + bisect_left(target_starts, in_target[place])

    cuts = [0]
    while (start := cuts[-1]) < len(source):
        furthest = bisect_right(places, tokens_before(start) + most, key=tokens_before) - 1
        limit = places[max(furthest, bisect_right(places, start))]
        cuts.append(
            limit if limit == len(source) else _break_point(source, start, limit, in_target)
        )
    return [(source[a:b], target[in_target[a] : in_target[b]]) for a, b in pairwise(cuts)]


def _token_starts(text: str, tokenizer: Tokenizer) -> list[int]:
    return [start for start, _ in tokenizer.offsets(text)]


def _break_point(text: str, start: int, limit: int, allowed: Container[int]) -> int:
    """After the last punctuation in the second half, else at the limit; never inside a contact."""
    contacts = [match.span() for match in CONTACT.finditer(text, start, 2 * limit - start)]
    breaks = [match.end() for match in _BREAK.finditer(text, (start + limit) // 2, limit)]
    for end in (*reversed(breaks), *range(limit, start, -1)):
        if end in allowed and not any(first < end < last for first, last in contacts):
            return end
    return limit
