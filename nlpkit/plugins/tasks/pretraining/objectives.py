"""ERNIE 2.0's objectives, each of which makes a question of a passage, or can't."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from nlpkit.helpers.text import lowered
from nlpkit.plugins.tasks.pretraining.passages import at_least

_MOST_PIECES = 3
ORDERS = [order for n in range(1, _MOST_PIECES + 1) for order in permutations(range(n))]
_CONNECTIVES = {
    "contrast": "但是|然而|不过|可是|但|but|however|yet|nevertheless",
    "result": "因此|所以|从而|因而|于是|therefore|thus|hence|as a result|so",
    "reason": "因为|由于|鉴于|because|since",
    "addition": "此外|另外|同时|并且|而且|且|moreover|furthermore|in addition|also",
    "condition": "如果|假如|一旦|若(?!干)|if|unless",
    "sequence": "随后|然后|之后|此后|then|afterwards|later",
    "detail": "其中|例如|比如|包括|for example|for instance|in particular",
}
_CONNECTIVE = re.compile(
    rf"(?<=[，。；！？,.;!?])\s*(?:{'|'.join(f'({w})' for w in _CONNECTIVES.values())})"
    r"(?![a-z])[，,]?\s*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Passage:
    before: str
    text: str
    after: str
    foreign: str
    """A passage of another document, or "" if there is none."""


@dataclass(frozen=True)
class Question:
    segments: tuple[str, ...]
    label: int | None = None
    """For an objective on the whole input."""
    capitals: str | None = None
    """The first segment before it was lower-cased."""
    elsewhere: str | None = None
    """Other parts of the first segment's document."""


def _masking(passage: Passage, rng: np.random.Generator) -> Question:
    return Question((passage.text,))


def _capitalisation(passage: Passage, rng: np.random.Generator) -> Question | None:
    lower = lowered(passage.text)
    return Question((lower,), capitals=passage.text) if lower != passage.text else None


def _token_document(passage: Passage, rng: np.random.Generator) -> Question:
    if elsewhere := passage.before + passage.after:
        return Question((passage.text,), elsewhere=elsewhere)
    first, second = _pieces(passage.text, 2, rng)
    return Question((first,), elsewhere=second)


def _reordering(passage: Passage, rng: np.random.Generator) -> Question:
    label = int(rng.integers(len(ORDERS)))
    pieces = _pieces(passage.text, len(ORDERS[label]), rng)
    return Question(tuple(pieces[n] for n in ORDERS[label]), label)


def _distance(passage: Passage, rng: np.random.Generator) -> Question | None:
    """0: adjacent; 1: apart in one document; 2: from two documents."""
    if not passage.foreign:
        return None
    parts = at_least(3, passage.before + passage.text + passage.after)
    label, first = int(rng.integers(3)), int(rng.integers(len(parts) - 2))
    seconds = (parts[first + 1 : first + 2], parts[first + 2 :], at_least(1, passage.foreign))[
        label
    ]
    return Question((parts[first], seconds[rng.integers(len(seconds))]), label)


def _discourse(passage: Passage, rng: np.random.Generator) -> Question | None:
    """The connective is taken out, and names the relation."""
    matches = [m for m in _CONNECTIVE.finditer(passage.text) if m.end() < len(passage.text)]
    if not matches:
        return None
    match = matches[rng.integers(len(matches))]
    first, second = passage.text[: match.start()], passage.text[match.end() :]
    return Question((at_least(1, first)[-1], at_least(1, second)[0]), (match.lastindex or 1) - 1)


def _pieces(text: str, count: int, rng: np.random.Generator) -> list[str]:
    parts = at_least(count, text)
    cuts = [0, *sorted(rng.choice(len(parts) - 1, count - 1, replace=False) + 1), len(parts)]
    return ["".join(parts[cuts[n] : cuts[n + 1]]) for n in range(count)]


@dataclass(frozen=True)
class Objective:
    ask: Callable[[Passage, np.random.Generator], Question | None] | None
    """None for relevance, whose questions come from a file."""
    classes: int


# An objective's place here is its task id.
OBJECTIVES = {
    "masking": Objective(_masking, 0),
    "capitalisation": Objective(_capitalisation, 2),
    "token-document": Objective(_token_document, 2),
    "reordering": Objective(_reordering, len(ORDERS)),
    "distance": Objective(_distance, 3),
    "discourse": Objective(_discourse, len(_CONNECTIVES)),
    "relevance": Objective(None, 3),
}
