"""Rules that every decoder applies to the scores before it chooses."""

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat

from nlpkit.core.arrays import State, Values
from nlpkit.core.decoder import Step
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings


class RuleSettings(Settings):
    min_length: NonNegativeInt = Field(0, description="The fewest tokens in an output")
    repetition_penalty: PositiveFloat = Field(
        1.0, description="Above 1, lowers the scores of tokens already output"
    )
    no_repeat_ngram: NonNegativeInt = Field(0, description="Forbid repeating n-grams of this size")
    repeat_source: bool = Field(
        False, description="Exempt the source's n-grams from no_repeat_ngram"
    )
    forced_first_id: NonNegativeInt | None = Field(None, description="A token that must come first")
    forced_last_id: NonNegativeInt | None = Field(
        None, description="A token that must come last, if the length limit is reached"
    )


class Rules(State):
    """Scores are [sources, predictions, vocabulary]. A prediction is a beam's or a draft's."""

    def __init__(self, step: Step, settings: RuleSettings) -> None:
        self._xp, self._settings = step.backend.arrays, settings
        self.reads_history = settings.repetition_penalty != 1 or settings.no_repeat_ngram > 0
        self._ends, self._banned = self._xp.upload(
            np.array(step.end_ids), np.array(step.banned_ids, np.int64)
        )

    def is_end(self, tokens: Values) -> Values:
        return (tokens[..., None] == self._ends).any(-1)

    def against_repeats(
        self, scores: Values, history: Values, ends: Values, sources: Values
    ) -> Values:
        """A prediction follows the first `ends` tokens of its `history`, which has the prompt too.

        `history` is [sources, predictions or 1, tokens], and `ends` [sources, predictions or 1].
        """
        xp, settings, n = self._xp, self._settings, self._settings.no_repeat_ngram
        is_past = xp.arange(history.shape[2]) < ends[..., None]
        if (penalty := settings.repetition_penalty) != 1:
            tokens, has_any = self._chosen(history, is_past)
            old = xp.gather(scores, tokens)
            new = xp.where(old < 0, old * penalty, old / penalty)
            scores = xp.scatter(scores, tokens, xp.where(has_any, new, old))
        if not 0 < n <= history.shape[2]:
            return scores
        latest = (
            xp.gather(history, (ends[..., None] + xp.arange(n) - n + 1).clip(0)) if n > 1 else None
        )
        repeats = self._follows(history, latest, is_past)
        if not xp.maybe(repeats):
            return scores
        exempt = None
        if settings.repeat_source and n <= sources.shape[1]:
            sources = sources[:, None]
            follows = self._follows(sources, latest, (sources >= 0) & (sources < scores.shape[2]))
            exempt, has_exempt = self._chosen(sources[..., n - 1 :], follows)
            before = xp.gather(scores, exempt)
        tokens, has_any = self._chosen(history[..., n - 1 :], repeats)
        scores = xp.scatter(scores, tokens, xp.where(has_any, -np.inf, xp.gather(scores, tokens)))
        if exempt is None:
            return scores
        return xp.scatter(scores, exempt, xp.where(has_exempt, before, xp.gather(scores, exempt)))

    def _follows(self, tokens: Values, latest: Values, is_real: Values) -> Values:
        """Whether each n-gram of the tokens begins with the output's latest n - 1."""
        n = self._settings.no_repeat_ngram
        count, follows = tokens.shape[2] - n + 1, is_real[..., n - 1 :]
        for j in range(n - 1):
            follows = follows & (tokens[..., j : j + count] == latest[..., j : j + 1])
        return follows

    def _chosen(self, tokens: Values, mask: Values) -> tuple[Values, Values]:
        """The tokens that the mask marks, and whether there are any. Others repeat one of them.

        The shape then doesn't depend on the mask, and a repeated token gets the same score again.
        """
        xp, has_any = self._xp, mask.any(-1)[..., None]
        first = xp.gather(tokens, xp.integers(mask).argmax(-1)[..., None])
        return xp.where(mask, tokens, xp.where(has_any, first, 0)), has_any

    def by_length(self, scores: Values, lengths: Values, limits: Values) -> Values:
        """Ban and force tokens. `lengths` counts the tokens output before each prediction."""
        xp, settings = self._xp, self._settings
        if self._banned.shape[0]:
            scores = xp.scatter(scores, self._banned[None, None], -np.inf)
        if settings.min_length and xp.maybe(is_short := lengths[..., None] < settings.min_length):
            costs = xp.where(is_short, -np.inf, 0.0)
            scores = xp.scatter(scores, self._ends[None, None], costs, add=True)
        if settings.forced_first_id is not None:
            scores = self._force(scores, lengths == 0, settings.forced_first_id)
        if settings.forced_last_id is not None:
            scores = self._force(scores, lengths + 1 == limits[:, None], settings.forced_last_id)
        return scores

    def _force(self, scores: Values, rows: Values, token: int) -> Values:
        xp, vocabulary = self._xp, scores.shape[2]
        if token >= vocabulary:
            raise NlpkitError(f"The forced id {token} is past the last id, {vocabulary - 1}.")
        if not xp.maybe(rows):
            return scores
        forced = xp.where(xp.arange(vocabulary) == token, 0.0, -np.inf)
        return xp.where(rows[..., None], forced, scores)
