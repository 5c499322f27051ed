"""Greedy's output in fewer passes, by drafting from the source and checking the draft at once."""

import numpy as np

from nlpkit.core.decoder import Step
from nlpkit.core.tokens import Array
from nlpkit.plugins.decoders.greedy import Drafter, Greedy

# What a pass costs before any token, in tokens: reading the weights, and starting each operation.
_FIXED_COST = {"cpu": 40, "gpu": 2000}
# The lengths are few, because a framework prepares for each new shape. A long draft plus its
# preceding token is a multiple of the kernel's 6-row tile.
_DRAFT_LENGTHS = np.array([0, 1, 2, 3, 5, 11, 17, 23])
_LONGEST_MATCH = 4
# Copied stretches come and go, so the chance that a drafted token is kept forgets quickly.
_MEMORY, _REWRITING = 0.6, 0.8


class SourceDrafter(Drafter):
    """A draft is what the model chose past the last rejected token, and then the source.

    In rewriting, the model's choice for a place hardly depends on the drafted tokens before it.
    So one pass finds most of the changes in its stretch, and the next confirms them.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._sources = [np.array(source) for source in step.sources]
        self._cursors = [(0, 0) for _ in step.sources]
        """For each output, its length at the last draft and its place in the source then."""
        self._guesses: list[list[int]] = [[] for _ in step.sources]
        self._hits, self._tries = 4.5, 5.0
        self._unchecked: Array | None = None

    def draft(self, outputs: list[Array], owners: Array) -> Array:
        length = self._best_length(len(owners))
        # With no room for drafts, a few rows still show how good they would be.
        rows = len(owners) if length else min(2, len(owners))
        drafts = np.full((rows, max(1, length)), self._step.end_id)
        longest = 0
        for draft, output, owner in zip(drafts, outputs, owners, strict=False):
            self._cursors[owner] = len(output), self._place(output, owner)
            guesses = self._guesses[owner]
            place = self._place(np.concatenate([output, guesses]), owner)
            tokens = [*guesses, *self._sources[owner][place : place + len(draft)]][: len(draft)]
            draft[: len(tokens)] = tokens
            longest = max(longest, len(tokens))
        self._unchecked = None if length else drafts[:, 0]
        if not length:
            return super().draft(outputs, owners)
        return drafts[:, : _DRAFT_LENGTHS[np.searchsorted(_DRAFT_LENGTHS, longest)]]

    def _best_length(self, rows: int) -> int:
        chance = self._hits / self._tries
        if chance > _REWRITING:
            # Tokens past a rejection improve the next draft, which saves a pass if rows are few.
            chance **= 1 - 0.7 / rows
        gains = np.cumsum(chance ** np.arange(_DRAFT_LENGTHS[-1] + 1))
        costs = _FIXED_COST[self._step.backend.device] + rows * (_DRAFT_LENGTHS + 1)
        return int(_DRAFT_LENGTHS[(gains[_DRAFT_LENGTHS] / costs).argmax()])

    def _place(self, output: Array, owner: int) -> int:
        """Where to draft from: after the best match of the output's end, near the last place."""
        source, (length, cursor) = self._sources[owner], self._cursors[owner]
        places = np.arange(len(source) + 1)
        merit = -0.15 * np.minimum(abs(places - cursor - (len(output) - length)), 14)
        for back in range(1, min(_LONGEST_MATCH, len(output), len(source)) + 1):
            merit[back:] += (source[: len(source) + 1 - back] == output[-back]) * 0.8**back * 2
        return int(merit.argmax())

    def learn(self, owners: Array, drafts: Array, picks: Array, accepted: Array) -> None:
        hits, tries = accepted.sum(), np.minimum(accepted + 1, drafts.shape[1]).sum()
        if self._unchecked is not None:
            tries = len(self._unchecked)
            hits = (picks[:tries, 0] == self._unchecked).sum()
        self._hits, self._tries = _MEMORY * self._hits + hits, _MEMORY * self._tries + tries
        # Where the source has a token to drop, the model chooses the next one twice.
        again = (picks[:, 1:] == picks[:, :-1]) & (picks[:, :-1] != drafts)
        for row, owner in enumerate(owners.tolist()):
            past = slice(accepted[row], None)
            self._guesses[owner] = picks[row, 1:][past][~again[row, past]].tolist()


class Speculative(Greedy):
    def drafter(self, step: Step) -> Drafter:
        return SourceDrafter(step)
