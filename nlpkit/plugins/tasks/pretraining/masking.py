"""ERNIE 1.0's knowledge masking (Sun et al., 2019): whole words, phrases and entities."""

import re
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array
from nlpkit.plugins.tokenizers.segmenter import words


class Masker:
    def __init__(self, tokenizer: Tokenizer, terms: Sequence[str], share: float) -> None:
        self._tokenizer, self._share = tokenizer, share
        longest_first = sorted(terms, key=len, reverse=True)
        self._terms = re.compile("|".join(map(re.escape, longest_first)) or "(?!)", re.IGNORECASE)
        self._ordinary_ids = np.setdiff1d(np.arange(len(tokenizer)), list(tokenizer.special_ids))

    def units(self, text: str, offsets: Sequence[tuple[int, int]]) -> Array:
        """For each token, the number of its term, or else of its word."""
        parts, start = [], 0
        for term in self._terms.finditer(text):
            parts += [*words(text[start : term.start()]), term[0]]
            start = term.end()
        ends = list(accumulate(map(len, parts + words(text[start:]))))
        return np.searchsorted(ends, [end - 1 for _, end in offsets], side="right")

    def mask(self, ids: Array, units: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """The ids to feed, and the places to predict. A unit of -1 is never chosen."""
        candidates = np.unique(units[units >= 0])
        chosen = candidates[rng.random(len(candidates)) < self._share]
        if not len(chosen) and len(candidates):
            chosen = rng.choice(candidates, 1)
        places = np.flatnonzero(np.isin(units, chosen))
        draws, fed = rng.random(len(places)), ids.copy()
        fed[places[draws < 0.8]] = self._tokenizer.special_id("mask")
        fed[places[draws >= 0.9]] = rng.choice(self._ordinary_ids, int((draws >= 0.9).sum()))
        return fed, places
