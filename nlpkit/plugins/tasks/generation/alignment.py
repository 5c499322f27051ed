"""Where in the source an output has got to, found from the tokens alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nlpkit.core.tokens import Array

LONGEST_RUN = 7
BEHIND, AHEAD = 3, 8
# Skipping source tokens is cheap: restoring and summarising both drop text.
_SKIP, _SUBSTITUTE, _INSERT = 1, 2, 3


@dataclass(frozen=True)
class Alignment:
    """Each array is [rows, longest source]. Column j is about reading source token j next."""

    sources: Array
    """Ids, with -1 for padding and for the start token, which can't be copied."""
    runs: Array
    """How many of the last output tokens equal the source tokens just before j."""
    costs: Array
    """The edit distance from the source before j to the output so far."""

    @classmethod
    def begin(cls, source_ids: Sequence[Sequence[int]]) -> Self:
        sources = padded(source_ids)
        sources[:, 0] = -1
        columns = np.broadcast_to(np.arange(sources.shape[1]), sources.shape)
        costs = np.where(columns == 0, _INSERT, (columns - 1) * _SKIP)
        return cls(sources, (columns == 1).astype(np.int64), costs)

    def after(self, tokens: Array) -> Self:
        """The alignment once each row has output one more token."""
        matches = self.sources[:, :-1] == tokens[:, None]
        runs = np.zeros_like(self.runs)
        runs[:, 1:] = (self.runs[:, :-1] + 1) * matches
        costs = self.costs + _INSERT
        costs[:, 1:] = np.minimum(costs[:, 1:], self.costs[:, :-1] + _SUBSTITUTE * ~matches)
        skips = np.arange(costs.shape[1]) * _SKIP
        return type(self)(self.sources, runs, np.minimum.accumulate(costs - skips, axis=1) + skips)

    def trail(self, tokens: Array) -> list[Self]:
        """This alignment, and the one after each column of `tokens`."""
        trail = [self]
        for column in tokens.T:
            trail.append(trail[-1].after(column))
        return trail

    @classmethod
    def interleave(cls, trail: Sequence[Self]) -> Self:
        """A row for each of the trail's steps, for one source after another."""
        sources = trail[0].sources.repeat(len(trail), axis=0)
        runs = np.hstack([step.runs for step in trail]).reshape(sources.shape)
        return cls(sources, runs, np.hstack([step.costs for step in trail]).reshape(sources.shape))

    def select(self, rows: Array | slice) -> Self:
        return type(self)(self.sources[rows], self.runs[rows], self.costs[rows])

    def features(self) -> tuple[Array, Array]:
        """Each position's run length and its offset from the best-aligned one, as classes."""
        costs = np.where(self.sources >= 0, self.costs, np.iinfo(np.int64).max)
        cursor = costs.argmin(axis=1)[:, None]
        offsets = np.arange(costs.shape[1]) - cursor
        return np.minimum(self.runs, LONGEST_RUN), offsets.clip(-BEHIND, AHEAD) + BEHIND


def padded(sequences: Sequence[Sequence[int]]) -> Array:
    table = np.full((len(sequences), max(map(len, sequences))), -1, dtype=np.int64)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence)] = sequence
    return table
