"""Where in the source an output has got to, found from the tokens alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nlpkit.core.arrays import Arrays, State, Values
from nlpkit.helpers.padding import padded

LONGEST_RUN = 7
# Skipping source tokens is cheap: restoring and summarising both drop text.
_SKIP, _SUBSTITUTE, _INSERT = 1, 2, 3
_NO_TOKEN = -2


@dataclass
class Alignment(State):
    """The alignment after each of a row's last tokens. Column j is about reading token j next."""

    xp: Arrays
    sources: Values
    """[rows, longest source]: ids, with -1 for padding and for the start, which isn't copied."""
    costs: Values
    """[rows, steps, longest source]: the edit distance from the source before j to the output.

    It is stored less the cost of skipping j tokens and of inserting the whole output. What remains
    never rises along a row, so a token's update is one running minimum.
    """
    tokens: Values
    """[rows, LONGEST_RUN - 1 + steps]: the output's last tokens, with -1 for the start."""

    @classmethod
    def begin(
        cls, xp: Arrays, source_ids: Sequence[Sequence[int]], width: int | None = None
    ) -> Self:
        sources = padded(source_ids, width)
        sources[:, 0] = -1
        costs = np.full_like(sources[:, None], -_SKIP)
        costs[..., 0] = _INSERT
        tokens = np.full((len(sources), LONGEST_RUN), _NO_TOKEN)
        tokens[:, -1] = -1
        return cls(xp, *xp.upload(sources, costs, tokens))

    def after(self, tokens: Values) -> Self:
        """The last step, and then a step for each column of `tokens`."""
        xp, costs = self.xp, [self.costs[:, -1:]]
        matches = _shifted(xp, self.sources)[:, None] == tokens[..., None]
        reading = xp.where(matches, 0, _SUBSTITUTE) - _SKIP - _INSERT
        # No token comes before column 0, so reading one there must not be cheaper than inserting.
        reading = xp.where(xp.arange(matches.shape[2]) > 0, reading, 0)
        for n in range(tokens.shape[1]):
            read = _shifted(xp, costs[-1]) + reading[:, n : n + 1]
            costs.append(xp.cummin(xp.minimum(costs[-1], read)))
        recent = xp.concat([self.tokens[:, -LONGEST_RUN:], tokens], 1)
        return replace(self, costs=xp.concat(costs, 1), tokens=recent)

    def rewound(self, counts: Values) -> Self:
        """Take that many steps back in each row. The result is the last step, of as many."""
        xp, (rows, steps, _) = self.xp, self.costs.shape
        costs = self.costs.reshape([rows * steps, -1])
        then = (xp.arange(steps) - counts[:, None]).clip(0) + xp.arange(rows)[:, None] * steps
        tokens = xp.gather(self.tokens, (xp.arange(self.tokens.shape[1]) - counts[:, None]).clip(0))
        return replace(self, costs=xp.take(costs, then), tokens=tokens)

    def resized(self, steps: int) -> Self:
        """The last step, that many times, which is the shape that `after` will give."""
        xp, last = self.xp, self.costs.shape[1] - 1
        columns = (xp.arange(LONGEST_RUN - 1 + steps) + last + 1 - steps).clip(0)
        costs = xp.concat([self.costs[:, -1:]] * steps, 1)
        return replace(self, costs=costs, tokens=xp.gather(self.tokens, columns[None]))

    def select(self, rows: Values) -> Self:
        parts = (self.xp.take(part, rows) for part in (self.sources, self.costs, self.tokens))
        return type(self)(self.xp, *parts)

    def join(self, other: Self) -> Self:
        a, b = self.resized(1), other.resized(1)
        pairs = (a.sources, b.sources), (a.costs, b.costs), (a.tokens, b.tokens)
        return type(self)(self.xp, *(self.xp.stack(*pair) for pair in pairs))

    def places(self, first: int = 0) -> tuple[Values, Values]:
        """For each row and step from the first: its best-aligned column, and its last tokens."""
        xp, (_, steps, width) = self.xp, self.costs.shape
        gains = -self.costs[:, first:] - xp.arange(width) * _SKIP
        cursors = xp.where(self.sources[:, None] >= 0, gains, -(1 << 30)).argmax(2)
        backs = xp.arange(steps)[first:, None] + LONGEST_RUN - 1 - xp.arange(LONGEST_RUN)
        recent = xp.gather(self.tokens, backs.reshape([1, -1]))
        return cursors.reshape([-1]), recent.reshape([-1, LONGEST_RUN])


def run_lengths(xp: Arrays, sources: Values, recent: Values) -> Values:
    """How many of a row's `recent` tokens, latest first, equal the source's before each column."""
    count, width = sources.shape
    before = xp.arange(LONGEST_RUN - 1 + width)[LONGEST_RUN - 1 :, None] - xp.arange(LONGEST_RUN)
    earlier = xp.concat([xp.full([count, LONGEST_RUN], _NO_TOKEN - 1), sources], 1)
    windows = xp.gather(earlier, before.reshape([1, -1])).reshape([count, width, -1])
    return xp.leading(windows == recent[:, None])


def _shifted(xp: Arrays, x: Values) -> Values:
    return xp.concat([x[..., :1], x[..., :-1]], -1)
