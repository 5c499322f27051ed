"""Nucleus sampling (Holtzman et al., 2020), with a temperature, top-p and seed for each source.

The server's completions use it, so that requests with different parameters share a batch.
"""

from collections.abc import Hashable

import numpy as np

from nlpkit.core.arrays import Values
from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.decoders.greedy import GreedySearch
from nlpkit.plugins.decoders.search import LEAST_WIDTH, SearchingDecoder

# A draw picks a block of this many tokens and then one of them, so its running sums are short.
_BLOCK = 128
_LEAST_TEMPERATURE = 1e-5


class NucleusSearch(GreedySearch):
    def begin(self) -> None:
        self._params, limits = list(self.step.sampling), self.step.limits
        width = self.xp.bucket(int(limits.max()) + 1, LEAST_WIDTH)
        uniforms = [
            np.random.default_rng(own.seed).random(2 * width, np.float32) for own in self._params
        ]
        chosen = np.array([[own.temperature, own.top_p] for own in self._params], np.float32)
        self.uniforms, self.temperatures, self.top_ps = self.xp.upload(
            1 - np.stack(uniforms), chosen[:, :1].copy(), chosen[:, 1:].copy()
        )
        """Two `uniforms` in (0, 1] for each token of output, whatever else is in the batch."""

    @property
    def _sampled(self) -> list[int]:
        return [n for n, own in enumerate(self._params) if own.temperature > _LEAST_TEMPERATURE]

    @property
    def _truncates(self) -> bool:
        return any(own.top_p < 1 for own in self._params)

    @property
    def key(self) -> Hashable:
        return super().key, bool(self._sampled), self._truncates

    def select(self, sources: Array) -> None:
        super().select(sources)
        self._params = [self._params[n] for n in sources]

    def join(self, other: "NucleusSearch") -> None:
        super().join(other)
        self._params += other._params

    def choose(self, scores: Tensor) -> None:
        xp, scores = self.xp, self.ruled(scores)
        best, tokens = xp.top_k(scores, 1)
        if self._sampled:
            weigh = self._weights_on_device if xp.on_device else self._weights_on_host
            drawn = self._drawn(weigh(xp.values(scores), best))
            tokens = xp.where(self.temperatures > _LEAST_TEMPERATURE, drawn, tokens)
        self.append(tokens)

    def _weights_on_device(self, scores: Values, best: Values) -> Values:
        """Probabilities up to a factor, and 0 outside the nucleus."""
        xp = self.xp
        weights = xp.exp((scores - best) / self.temperatures.clip(_LEAST_TEMPERATURE))
        if not self._truncates:
            return weights
        ranked = xp.top_k(weights, weights.shape[1])[0]
        least = xp.gather(ranked, _reaching(ranked, self.top_ps * weights.sum(1)[:, None]))
        return xp.where((weights >= least) | (self.top_ps >= 1), weights, 0.0)

    def _weights_on_host(self, scores: Array, best: Array) -> Array:
        """The same, a row at a time so that it stays in the CPU's cache, and with no full sort."""
        count, vocabulary = scores.shape
        weights = np.zeros((count, -(-vocabulary // _BLOCK) * _BLOCK), np.float32)
        for n in self._sampled:
            row, own = weights[n, :vocabulary], self._params[n]
            np.subtract(scores[n], best[n], out=row)
            row /= own.temperature
            np.exp(row, out=row)
            if own.top_p < 1:
                total = float(row.sum())
                # Together, the tokens below this have less than the mass that is to be left out.
                ranked = np.sort(row[row >= min(1, (1 - own.top_p) * total / vocabulary)])[::-1]
                row *= row >= ranked[_reaching(ranked[None], own.top_p * total)[0, 0]]
        return weights

    def _drawn(self, weights: Values) -> Values:
        """A token for each row, with a probability in proportion to its weight: [rows, 1]."""
        xp, (count, vocabulary) = self.xp, weights.shape
        blocks = xp.pad(weights, [count, -(-vocabulary // _BLOCK) * _BLOCK], 0.0)
        blocks = blocks.reshape([count, _BLOCK, -1])  # as columns, which are faster to sum
        uniforms = xp.gather(self.uniforms, 2 * self.lengths[:, None] + xp.arange(2))
        block = _inverse_cdf(blocks.sum(1), uniforms[:, :1])
        place = _inverse_cdf(xp.gather(blocks, block[:, None])[..., 0], uniforms[:, 1:])
        return place * blocks.shape[2] + block


def _reaching(weights: Values, mass: Values | float) -> Values:
    """The column at which each row's running sum reaches the mass, or else the last: [rows, 1]."""
    return (weights.cumsum(1) < mass).sum(1).clip(0, weights.shape[1] - 1)[:, None]


def _inverse_cdf(weights: Values, uniforms: Values) -> Values:
    sums = weights.cumsum(1)
    return (sums < uniforms * sums[:, -1:]).sum(1)[:, None]


class Nucleus(SearchingDecoder):
    search = NucleusSearch
