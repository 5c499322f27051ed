"""Beam search, as transformers defines it."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from nlpkit.core.arrays import Values
from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.decoders.rules import RuleSettings
from nlpkit.plugins.decoders.search import Search, SearchingDecoder


class BeamSettings(RuleSettings):
    beams: PositiveInt = Field(4, description="How many hypotheses the search keeps")
    n: PositiveInt = Field(1, description="How many results to give, best first")
    length_penalty: float = Field(1.0, description="The exponent α. Higher favours longer outputs")
    length_penalty_style: Literal["transformers", "ernie-gen"] = Field(
        "transformers", description="Divide a score by length^α, or by ((5 + length) / 6)^α"
    )
    early_stopping: bool | Literal["never"] = Field(
        False, description="Stop once `beams` hypotheses have ended, as in transformers"
    )

    @model_validator(mode="after")
    def _enough_beams(self) -> Self:
        if self.n > self.beams:
            raise ValueError(f"n = {self.n} needs as many beams. Add --set beams={self.n}")
        return self


class BeamSearch(Search):
    settings: BeamSettings

    @property
    def rows(self) -> int:
        return self.settings.beams

    def begin(self) -> None:
        xp, shape = self.xp, [len(self.names), self.rows]
        self.totals = xp.where(xp.arange(self.rows) == 0, xp.full(shape, 0.0), -np.inf)
        """Each beam's log-probability, which is -inf for an empty slot."""
        self.ended, self.merits = (
            xp.full(self.history.shape, -1),
            xp.doubles(xp.full(shape, -np.inf)),
        )
        """The best hypotheses that have ended, and their scores after the length penalty."""

    def choose(self, scores: Tensor) -> None:
        xp, beams, count = self.xp, self.rows, len(self.names)
        # Enough candidates are left even if every beam chooses every end token.
        width = (1 + len(self.step.end_ids)) * beams
        each = min(width, scores.shape[1])
        gains, tokens = xp.top_k(self.ruled(self.step.backend.log_softmax(scores)), each)
        candidates = (self.totals[..., None] + gains.reshape([count, beams, each])).reshape(
            [count, -1]
        )
        best = xp.argsort(-candidates)[:, :width]
        totals, parents = xp.gather(candidates, best), best // each
        tokens = xp.gather(tokens.reshape([count, -1]), best)

        is_real, is_end = (totals > -np.inf) & ~self.done[:, None], self.rules.is_end(tokens)
        stops = is_end | (self.lengths + 1 >= self.limits)[:, None]
        if xp.maybe(ending := (is_real & stops)[:, :beams]):
            length = self.lengths[:, None] + 1
            merits = self._penalized(totals, length, length - xp.integers(is_end))[:, :beams]
            self._end(xp.where(ending, merits, -np.inf), parents[:, :beams], tokens[:, :beams])

        goes_on = is_real & ~stops
        going = xp.argsort(~goes_on)[:, :beams]
        self.totals = xp.gather(xp.where(goes_on, totals, -np.inf), going)
        self.branch(xp.gather(parents, going), xp.gather(tokens, going))
        self.done = ~self._can_improve()

    def _end(self, merits: Values, parents: Values, tokens: Values) -> None:
        xp = self.xp
        new = self.extended(self.pick(self.history, parents), tokens[..., None])
        merits = xp.concat([self.merits, merits], 1)
        kept = xp.argsort(-merits)[:, : self.rows]
        self.ended = self.pick(xp.concat([self.ended, new], 1), kept)
        self.merits = xp.gather(merits, kept)

    def _penalized(self, totals: Values, length: Values, length_without_end: Values) -> Values:
        xp, ernie_gen = self.xp, self.settings.length_penalty_style == "ernie-gen"
        base = xp.doubles(length_without_end + 5) / 6 if ernie_gen else xp.doubles(length)
        return xp.doubles(totals) / base**self.settings.length_penalty

    def _can_improve(self) -> Values:
        settings, best, worst_kept = self.settings, self.totals[:, 0], self.merits[:, -1]
        if settings.early_stopping is True:
            return (best > -np.inf) & ~(worst_kept > -np.inf)
        hopes = settings.early_stopping == "never" and settings.length_penalty > 0
        length = self.limits if hopes else self.lengths
        return self._penalized(best, length, length) > worst_kept

    def outputs(self, finished: Array) -> list[Array]:
        return self.ranked(self.ended, self.merits, finished, self.settings.n)


class Beam(SearchingDecoder):
    Settings = BeamSettings
    settings: BeamSettings
    search = BeamSearch

    @property
    def results(self) -> int:
        return self.settings.n

    @property
    def rows(self) -> int:
        return self.settings.beams
