"""Find the characters and terms that a corpus uses often and a vocabulary lacks."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.text import IDEOGRAPH

logger = logging.getLogger(__name__)

_RUN = re.compile(f"{IDEOGRAPH.pattern}+")
_LATIN_WORD = re.compile("[A-Za-z]{3,24}")
_LEAST_COUNT = 5
_LONGEST_TERM = 4
# Terms are counted in this much of the corpus, so that memory doesn't grow with it.
_SAMPLE_CHARACTERS = 1_000_000
_LEAST_COHESION, _LEAST_ENTROPY = 50, 1.0


def new_tokens(
    tokenizer: Tokenizer, texts: Callable[[], Iterable[str]], characters: int, terms: int
) -> list[str]:
    found = []
    if characters:
        counts = Counter(chain.from_iterable(texts()))
        common = [c for c, n in counts.most_common() if n >= _LEAST_COUNT and c.isprintable()]
        spellings, unknown = tokenizer.spellings(), tokenizer.special.get("unk")
        found = [
            character
            for character, ids in zip(common, tokenizer.encode(common), strict=True)
            if any(i == unknown or not spellings[i] for i in ids)
        ][:characters]
    if terms:
        candidates = frequent_terms(list(_sample(texts())))
        pieces = zip(candidates, tokenizer.encode(candidates), strict=True)
        found += [term for term, ids in pieces if len(ids) > 1][:terms]
    if found:
        logger.info("Adding %d tokens from the data, such as %s.", len(found), " ".join(found[-5:]))
    return found


def _sample(texts: Iterable[str]) -> Iterator[str]:
    left = _SAMPLE_CHARACTERS
    for text in texts:
        yield text[:left]
        if (left := left - len(text)) <= 0:
            return


def frequent_terms(texts: list[str]) -> list[str]:
    """The Latin words and Chinese terms, commonest first. A term is a run of ideographs with high
    mutual information between its parts, and high entropy in the characters on either side."""
    runs = [run for text in texts for run in _RUN.findall(text)]
    counts = Counter(
        run[start : start + size]
        for run in runs
        for size in range(1, _LONGEST_TERM + 2)
        for start in range(len(run) - size + 1)
    )
    total = sum(map(len, runs))
    neighbours = defaultdict(list)
    for longer, count in counts.items():
        for side, term in enumerate((longer[1:], longer[:-1])):
            if len(term) > 1 and counts[term] >= _LEAST_COUNT:
                neighbours[term, side].append(count)

    def is_term(term: str, count: int) -> bool:
        chance = max(counts[term[:n]] * counts[term[n:]] for n in range(1, len(term))) / total
        return count >= _LEAST_COHESION * chance and all(
            _entropy(neighbours[term, side], count) >= _LEAST_ENTROPY for side in (0, 1)
        )

    terms = Counter(word for text in texts for word in _LATIN_WORD.findall(text))
    for term, count in counts.items():
        if 1 < len(term) <= _LONGEST_TERM and count >= _LEAST_COUNT and is_term(term, count):
            terms[term] = count
    return [term for term, count in terms.most_common() if count >= _LEAST_COUNT]


def _entropy(counts: list[int], total: int) -> float:
    """The entropy of a term's neighbours. Each missing neighbour counts as a distinct one."""
    alone = total - sum(counts)
    return (alone * math.log(total) - sum(n * math.log(n / total) for n in counts)) / total
