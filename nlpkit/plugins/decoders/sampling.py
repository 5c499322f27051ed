"""Sampling without replacement: stochastic beam search (Kool, van Hoof and Welling, 2019).

Each candidate's log-probability gets Gumbel noise, conditioned on its parent's. The n highest are
then n different samples, and the first is distributed exactly as an ordinary sample is.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nlpkit.core.arrays import Values
from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.decoders.rules import RuleSettings
from nlpkit.plugins.decoders.search import Search, SearchingDecoder

# Noise is drawn on the host for many steps at once: this many values a row, at most.
_NOISE_AT_ONCE = 2048


class SamplingSettings(RuleSettings):
    n: PositiveInt = Field(1, description="How many different samples to draw")
    temperature: PositiveFloat = Field(1.0, description="Higher gives more varied samples")
    top_k: NonNegativeInt = Field(50, description="Keep only this many tokens; 0 keeps all")
    top_p: float = Field(1.0, gt=0, le=1, description="Keep the likeliest up to this probability")
    seed: NonNegativeInt = Field(0, description="The same seed and text give the same samples")


class _Noise:
    """One source's Gumbel noise. With a generator of its own, it doesn't depend on the batch."""

    def __init__(self, seed: int, source: Sequence[int]) -> None:
        self._rng = np.random.default_rng([seed, *source])
        self._drawn = np.zeros(0)

    def refilled(self, used: int, rows: int, width: int) -> Array:
        rest = self._drawn[used * width :]
        self._drawn = np.append(rest, self._rng.gumbel(size=rows * width - len(rest)))
        return self._drawn.reshape(rows, width)


class SamplingSearch(Search):
    """A sample that has ended keeps its row and its key, and competes with the running ones."""

    ends_in_history = True
    settings: SamplingSettings
    noise: Values

    @property
    def rows(self) -> int:
        return self.settings.n

    def begin(self) -> None:
        xp, shape = self.xp, [len(self.names), self.rows]
        self.totals = xp.doubles(xp.full(shape, 0.0))
        self.keys = xp.where(xp.arange(self.rows) == 0, self.totals, -np.inf)
        """Each row's perturbed log-probability, which is -inf for an empty row."""
        self.is_live = self.keys == 0
        self.noise, self.used = None, xp.full(shape[:1], 0)
        self._streams = [_Noise(self.settings.seed, source) for source in self.step.sources]
        self._steps_of_noise = 0

    def plan(self) -> tuple[int, int]:
        steps = super().plan()[1]
        if steps > self._steps_of_noise:
            self._refill(self.noise.shape[2])
        self._steps_of_noise -= steps
        return 1, steps

    def _refill(self, width: int) -> None:
        self._steps_of_noise = max(super().plan()[1], min(64, _NOISE_AT_ONCE // width))
        pairs = zip(self._streams, self.xp.host(self.used).tolist(), strict=True)
        drawn = [own.refilled(n, self._steps_of_noise * self.rows, width) for own, n in pairs]
        self.noise, self.used = self.xp.asarray(np.stack(drawn)), self.used * 0

    def select(self, sources: Array) -> None:
        super().select(sources)
        self._streams = [self._streams[n] for n in sources]

    def join(self, other: "SamplingSearch") -> None:
        super().join(other)
        self._streams += other._streams
        self._steps_of_noise = min(self._steps_of_noise, other._steps_of_noise)

    def choose(self, scores: Tensor) -> None:
        xp, count = self.xp, len(self.names)
        gains, tokens = self._distribution(self.ruled(scores))
        if self.noise is None:
            self._refill(gains.shape[1])
            self._steps_of_noise -= 1
        candidates = self.totals[..., None] + gains.reshape([count, self.rows, -1])
        draws = self.used[:, None] + xp.integers(self.is_live).cumsum(1)
        keys = self._conditioned(candidates + self.pick(self.noise, (draws - 1).clip(0)))
        itself = xp.where(xp.arange(gains.shape[1]) == 0, self.keys[..., None], -np.inf)
        keys = xp.where(self.is_live[..., None], keys, itself).reshape([count, -1])
        best = xp.argsort(-keys)[:, : self.rows]
        parents, tokens = best // gains.shape[1], xp.gather(tokens.reshape([count, -1]), best)

        self.used, self.keys = draws[:, -1], xp.gather(keys, best)
        self.totals = xp.gather(candidates.reshape([count, -1]), best)
        self.branch(parents, tokens)
        goes_on = ~self.rules.is_end(tokens) & (self.lengths < self.limits)[:, None]
        self.is_live = xp.gather(self.is_live, parents) & goes_on & (self.keys > -np.inf)
        self.done = ~self.is_live.any(1)

    def _distribution(self, scores: Tensor) -> tuple[Values, Values]:
        """Log-probabilities after temperature, top-k and top-p, and their tokens."""
        xp, settings, vocabulary = self.xp, self.settings, scores.shape[1]
        top, tokens = xp.top_k(scores, min(settings.top_k or vocabulary, vocabulary))
        logs = self._normalised(xp.doubles(top) / settings.temperature)
        if settings.top_p < 1:
            mass_before = xp.exp(logs).cumsum(1) - xp.exp(logs)
            logs = self._normalised(xp.where(mass_before < settings.top_p, logs, -np.inf))
        return logs, tokens

    def _normalised(self, logs: Values) -> Values:
        logs = logs - logs[:, :1]  # the largest
        return logs - self.xp.log(self.xp.exp(logs).sum(1))[:, None]

    def _conditioned(self, gumbels: Values) -> Values:
        """-log(exp(-parent's key) - exp(-row's highest) + exp(-gumbel)), computed stably."""
        xp, keys = self.xp, self.keys[..., None]
        lifted = gumbels - xp.log(-xp.expm1(gumbels - xp.max(gumbels)[..., None]))
        return xp.minimum(keys, lifted) - xp.log(xp.exp(-abs(keys - lifted)) + 1)

    def outputs(self, finished: Array) -> list[Array]:
        return self.ranked(self.history, self.keys, finished, self.rows)


class Sampling(SearchingDecoder):
    Settings = SamplingSettings
    settings: SamplingSettings
    search = SamplingSearch

    @property
    def results(self) -> int:
        return self.settings.n
