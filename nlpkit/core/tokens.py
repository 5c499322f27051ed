"""A batch of tokens without padding, and which token may see which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

UNSEEN = 1 << 30
"""The level of a token that no other token sees."""

_PER_TOKEN = ("ids", "positions", "segments", "tasks", "levels", "reaches")


@dataclass(frozen=True)
class Tokens:
    """Sequences laid end to end. `lengths` has one value per sequence, the rest one per token.

    Within a sequence, token i sees token j if `levels[j] <= reaches[i]`. It also sees itself,
    and whatever a cache holds for its sequence. Bidirectional, causal, prefix and infilling
    attention are all choices of these two numbers.
    """

    ids: Array
    positions: Array
    segments: Array
    tasks: Array
    levels: Array
    reaches: Array
    lengths: Array

    @classmethod
    def bidirectional(cls, sequences: Sequence[Sequence[int]]) -> Self:
        ids = np.fromiter(chain.from_iterable(sequences), np.int64)
        lengths = np.array([len(sequence) for sequence in sequences])
        zeros = np.zeros_like(ids)
        return cls(ids, count_up(lengths), zeros, zeros, zeros, zeros, lengths)

    @classmethod
    def join(cls, *parts: Self) -> Self:
        """Concatenate the parts sequence by sequence: the nth of each makes the result's nth."""
        owners = np.concatenate([part.owners for part in parts])
        order = np.argsort(owners, kind="stable")
        per_token = {
            name: np.concatenate([getattr(part, name) for part in parts])[order]
            for name in _PER_TOKEN
        }
        return cls(**per_token, lengths=np.sum([part.lengths for part in parts], axis=0))

    def rows(self, start: int, stop: int) -> Self:
        span = slice(self.lengths[:start].sum(), self.lengths[:stop].sum())
        per_token = {name: getattr(self, name)[span] for name in _PER_TOKEN}
        return type(self)(**per_token, lengths=self.lengths[start:stop])

    def where(self, kept: Array) -> Self:
        per_token = {name: getattr(self, name)[kept] for name in _PER_TOKEN}
        lengths = np.bincount(self.owners[kept], minlength=len(self.lengths))
        return type(self)(**per_token, lengths=lengths)

    def causal(self) -> Self:
        """A copy in which no token of level 0 sees a later token."""
        order = np.arange(len(self.ids)) - len(self.ids)
        levels = np.where(self.levels == 0, order, self.levels)
        return replace(self, levels=levels, reaches=np.where(self.levels == 0, order, self.reaches))

    @property
    def owners(self) -> Array:
        """The index of each token's sequence."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @property
    def starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    @property
    def places_source_first(self) -> Array:
        """Each token's index if all source tokens (level 0) were moved before the rest."""
        return np.argsort(np.argsort(self.levels != 0, kind="stable"))

    @property
    def are_bidirectional(self) -> bool:
        return bool(self.levels.max() <= self.reaches.min())

    @property
    def are_causal(self) -> bool:
        """Whether each token sees just itself and the tokens before it."""
        levels, reaches = self.levels, self.reaches
        in_order = (levels[:-1] <= np.minimum(levels, reaches)[1:]) & (reaches[:-1] < levels[1:])
        return bool((in_order | (np.diff(self.owners) > 0)).all())

    def visibility(self) -> Array:
        """[sequences, longest, longest]: whether i sees j. Padding sees itself alone."""
        index, real = grid(self.starts, self.lengths)
        levels = np.where(real, self.levels[index], UNSEEN)
        reaches = np.where(real, self.reaches[index], -UNSEEN)
        sees = levels[:, None, :] <= reaches[:, :, None]
        return np.asarray(sees | np.eye(index.shape[1], dtype=bool))


def count_up(counts: Array) -> Array:
    """Concatenate range(count) for each count: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.asarray(np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts))


def grid(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Runs of indices as a [runs, longest] table padded with 0, and which cells are real."""
    columns = np.arange(lengths.max())
    real = columns < lengths[:, None]
    return np.where(real, starts[:, None] + columns, 0), real
