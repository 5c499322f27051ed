"""Sampling without replacement: stochastic beam search (Kool, van Hoof and Welling, 2019).

Each candidate's log-probability gets Gumbel noise, conditioned on its parent's. The n highest are
then n different samples, and the first is distributed exactly as an ordinary sample is.
"""

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Decoder, Step
from nlpkit.core.tokens import Array
from nlpkit.plugins.decoders.rules import RuleSettings, apply_rules, best_cells, without_end


class SamplingSettings(RuleSettings):
    n: PositiveInt = Field(1, description="How many different samples to draw")
    temperature: PositiveFloat = Field(1.0, description="Higher gives more varied samples")
    top_k: NonNegativeInt = Field(50, description="Keep only this many tokens; 0 keeps all")
    top_p: float = Field(1.0, gt=0, le=1, description="Keep the likeliest up to this probability")
    seed: NonNegativeInt = Field(0, description="The same seed and text give the same samples")


class Sampling(Decoder):
    Settings = SamplingSettings
    settings: SamplingSettings

    @property
    def results(self) -> int:
        return self.settings.n

    def decode(self, step: Step) -> list[list[list[int]]]:
        # A generator per source makes its samples independent of the batch.
        rngs = [np.random.default_rng([self.settings.seed, *source]) for source in step.sources]
        finished: list[list[tuple[float, list[int]]]] = [[] for _ in rngs]
        owners = np.arange(len(rngs))
        outputs = np.zeros((len(owners), 0), dtype=np.int64)
        totals, keys = np.zeros(len(owners)), np.zeros(len(owners))
        scores = step.start()
        while True:
            scores = apply_rules(scores, outputs, owners, step, self.settings)
            gains, tokens = self._distribution(scores, step)
            candidates = totals[:, None] + gains
            noise = np.stack([rngs[source].gumbel(size=gains.shape[1]) for source in owners])
            child_keys = _condition_on_maximum(candidates + noise, keys)
            chosen = []
            for source in np.unique(owners):
                done = finished[source]
                cells = best_cells(child_keys, owners == source, self.results)
                # Finished samples keep their keys, and compete with the running ones.
                rivals = sorted([key for key, _ in done] + [child_keys[cell] for cell in cells])
                for cell in cells:
                    if child_keys[cell] < rivals[-self.results :][0]:
                        break
                    if tokens[cell] in step.end_ids or outputs.shape[1] + 1 >= step.limits[source]:
                        ids = without_end(np.append(outputs[cell[0]], tokens[cell]), step)
                        done.append((child_keys[cell], ids))
                    else:
                        chosen.append(cell)
            if not chosen:
                return [
                    [ids for _, ids in sorted(done, reverse=True)[: self.results]]
                    for done in finished
                ]
            parents, columns = np.array(chosen).T
            if not np.array_equal(parents, np.arange(len(owners))):
                step.select(parents)
            owners = owners[parents]
            totals, keys = candidates[parents, columns], child_keys[parents, columns]
            outputs = np.column_stack([outputs[parents], tokens[parents, columns]])
            scores = step.advance(outputs[:, -1:])

    def _distribution(self, scores: Tensor, step: Step) -> tuple[Array, Array]:
        """Log-probabilities after temperature, top-k and top-p, and their tokens."""
        vocabulary = scores.shape[1]
        top, tokens = step.backend.top_k(scores, min(self.settings.top_k or vocabulary, vocabulary))
        logs = _normalise(top.astype(np.float64) / self.settings.temperature)
        if self.settings.top_p < 1:
            mass_before = np.cumsum(np.exp(logs), axis=1) - np.exp(logs)
            logs = _normalise(np.where(mass_before < self.settings.top_p, logs, -np.inf))
        return logs, tokens


def _normalise(logs: Array) -> Array:
    return np.asarray(logs - np.logaddexp.reduce(logs, axis=1, keepdims=True))


def _condition_on_maximum(gumbels: Array, maxima: Array) -> Array:
    """-log(exp(-maximum) - exp(-row's highest) + exp(-gumbel)), computed stably."""
    with np.errstate(divide="ignore"):
        gap = np.log(-np.expm1(gumbels - gumbels.max(axis=1, keepdims=True)))
    return np.asarray(-np.logaddexp(-maxima[:, None], gap - gumbels))
