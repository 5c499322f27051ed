"""Greedy's output in fewer passes, by drafting from the source and checking the draft at once."""

from typing import Any

import numpy as np

from nlpkit.core.arrays import Values
from nlpkit.core.backend import Tensor
from nlpkit.plugins.decoders.greedy import GreedySearch
from nlpkit.plugins.decoders.search import SearchingDecoder

# What a pass costs before any token, in tokens: reading the weights, and starting each operation.
_FIXED_COST = {"cpu": 40, "gpu": 2000}
# The lengths are few, because a framework prepares for each new shape. A long draft plus its
# preceding token is a multiple of the kernel's 6-row tile.
_DRAFT_LENGTHS = np.array([0, 1, 2, 3, 5, 11, 17, 23])
# A place in the source gains these for matching the output's last four tokens, the latest last.
# It loses `_DETOUR` for each token, up to `_FARTHEST`, that it lies from the expected place.
_MATCH_MERITS, _DETOUR, _FARTHEST = (8192, 10240, 12800, 16000), 1500, 14
_MATCH = len(_MATCH_MERITS)
# Copied stretches come and go, so the chance that a drafted token is kept forgets quickly.
_MEMORY, _REWRITING = 0.6, 0.8


class DraftingSearch(GreedySearch):
    """A draft is what the model chose past the last rejected token, and then the source.

    In rewriting, the model's choice for a place hardly depends on the drafted tokens before it.
    So one pass finds most of the changes in its stretch, and the next confirms them.
    """

    longest_draft = int(_DRAFT_LENGTHS[-1])

    def begin(self) -> None:
        xp, (count, width) = self.xp, self.sources.shape
        self.sizes, self.merits = xp.upload(
            np.array(list(map(len, self.step.sources))), np.tile(_MATCH_MERITS, (count, 1, 1))
        )
        before = (xp.arange(width + 1)[:, None] + xp.arange(_MATCH)).reshape([1, -1])
        shifted = xp.concat([xp.full([count, _MATCH], -1), self.sources], 1)
        self.windows = xp.gather(shifted, before).reshape([count, -1, _MATCH])
        """For each place in the source, the tokens just before it."""
        self.cursors = xp.full([count], 0)
        """Where in the source each output has got to."""
        self.drafts = xp.full([count, self.longest_draft], -1)
        self.tally = xp.full([count, 3], 0)
        """Drafted tokens kept and tried since the last look, and the next draft's real length."""
        self._drafted, self._longest = 0, 0
        self._hits, self._tries = 4.5, 5.0

    def look(self) -> dict[Any, list[list[int]]]:
        tally = self.xp.host(self.tally)
        hits, tries, _ = tally.sum(0).tolist()
        self._hits, self._tries = _MEMORY * self._hits + hits, _MEMORY * self._tries + tries
        self.tally = self.xp.where(self.xp.arange(3) == 2, self.tally, 0)
        results = super().look()
        self._longest = int(tally[[name is not None for name in self.names], 2].max(initial=0))
        return results

    def join(self, other: "DraftingSearch") -> None:
        super().join(other)
        self._longest = max(self._longest, other._longest)

    def plan(self) -> tuple[int, int]:
        rows, chance = len(self.names), self._hits / self._tries
        if chance > _REWRITING:
            # Tokens past a rejection improve the next draft, which saves a pass if rows are few.
            chance **= 1 - 0.7 / rows
        gains = np.cumsum(chance ** np.arange(self.longest_draft + 1))[_DRAFT_LENGTHS]
        costs = _FIXED_COST[self.step.backend.device] + rows * (_DRAFT_LENGTHS + 1)
        best = (gains / costs).argmax()
        if not self.xp.on_device:  # There, another shape costs more than the tokens saved.
            best = min(best, np.searchsorted(_DRAFT_LENGTHS, self._longest))
        self._drafted, steps = int(_DRAFT_LENGTHS[best]), super().plan()[1]
        return self._drafted + 1, min(steps, max(2, round(steps / gains[best])))

    def advance(self) -> None:
        fed = self.latest()
        if self._drafted:
            drafts = self.drafts[:, : self._drafted]
            fed = self.xp.concat([fed, drafts], 1)
            self.history = self.extended(self.history, drafts[:, None])
        self.choose(self.step.advance(self.for_step(fed)))

    def choose(self, scores: Tensor) -> None:
        """`picks` has the model's choice in place of each drafted token, and after the last."""
        xp, n = self.xp, self._drafted
        picks = xp.top_k(self.ruled(scores, n), 1)[1].reshape([-1, n + 1])
        # With no room for drafts, their first tokens still show how good they would be.
        checked = max(1, n)
        agrees = picks[:, :checked] == self.drafts[:, :checked]
        hits, before_end = xp.leading(agrees), xp.leading(~self.rules.is_end(picks))
        counts = xp.minimum(xp.minimum(hits.clip(0, n), before_end) + 1, self.limits - self.lengths)
        counts = xp.where(self.done, 0, counts)
        tried = xp.concat([hits[:, None], (hits[:, None] + 1).clip(0, checked)], 1)
        tried = xp.where((~self.done & (self.lengths > 0))[:, None], tried, 0)

        self.history = self.extended(self.history, picks[:, None])
        self.lengths = self.lengths + counts
        self.done = self.done | (counts > before_end) | (self.lengths >= self.limits)
        guesses = None
        if n:
            self.step.rewind(self.for_step(n + 1 - counts))
            # Where the source has a token to drop, the model chooses the next one twice.
            again = (picks[:, 1:] == picks[:, :-1]) & ~agrees
            unwanted = again | (xp.arange(n) < hits[:, None])
            guesses = xp.gather(picks[:, 1:], xp.argsort(unwanted)), (~unwanted).sum(1)
        length = self._draft(counts, guesses)
        self.tally = xp.concat([self.tally[:, :2] + tried, length[:, None]], 1)

    def _draft(self, added: Values, guesses: tuple[Values, Values] | None) -> Values:
        """Set `drafts`, and return how many of their tokens are real."""
        xp, ahead = self.xp, self.xp.arange(self.longest_draft)
        backs = self.lengths[:, None] + xp.arange(_MATCH) - _MATCH
        recent = xp.gather(self.history[:, 0], (self.starts[:, None] + backs).clip(0))
        recent = xp.where(backs >= 0, recent, -2)
        self.cursors = first = self._place(recent, self.cursors + added)
        if guesses:
            guessed, count = guesses
            recent = xp.gather(xp.concat([recent, guessed], 1), count[:, None] + xp.arange(_MATCH))
            first = self._place(recent, first + count) - count
        places = first[:, None] + ahead
        drafts = xp.gather(self.sources, places.clip(0, self.sources.shape[1] - 1))
        self.drafts = xp.where(places < self.sizes[:, None], drafts, self.step.end_id)
        if guesses:
            guessed = xp.pad(guessed, self.drafts.shape, 0)
            self.drafts = xp.where(ahead < count[:, None], guessed, self.drafts)
        return self.sizes - first

    def _place(self, recent: Values, expected: Values) -> Values:
        """Where to draft from: after the best match of the last tokens, near `expected`."""
        xp, places = self.xp, self.xp.arange(self.windows.shape[1])
        merit = xp.where(self.windows == recent[:, None], self.merits, 0).sum(2)
        merit = merit - abs(places - expected[:, None]).clip(0, _FARTHEST) * _DETOUR
        return xp.where(places <= self.sizes[:, None], merit, -2 * _FARTHEST * _DETOUR).argmax(1)


class Speculative(SearchingDecoder):
    search = DraftingSearch
