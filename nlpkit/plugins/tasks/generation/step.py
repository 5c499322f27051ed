"""Cached generation for a batch of sources."""

from dataclasses import replace

import numpy as np

from nlpkit.core.backbone import Backbone
from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Step
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array, grid
from nlpkit.plugins.tasks.generation.alignment import Alignment
from nlpkit.plugins.tasks.generation.copying import Pointer
from nlpkit.plugins.tasks.generation.head import mixed_scores
from nlpkit.plugins.tasks.generation.layouts import Ids, Layout, last_tokens


class CachedStep(Step):
    def __init__(
        self,
        backbone: Backbone,
        tokenizer: Tokenizer,
        layout: Layout,
        pointer: Pointer | None,
        sources: Ids,
        limits: Array,
    ) -> None:
        self.backend = backbone.backend
        self.sources = sources
        self.limits = limits
        self.end_id = tokenizer.special["end"]
        self.banned_ids = [
            *(token for role, token in tokenizer.special.items() if role != "end"),
            *range(len(tokenizer), backbone.vocabulary_size),
        ]
        self._backbone = backbone
        self._layout = layout
        self._pointer = pointer
        self._cache = self.backend.cache(len(sources))
        self._trail = [Alignment.begin(sources)] if pointer else []
        self._memory: Tensor = None

    def start(self) -> Tensor:
        tokens, predicting = self._layout.whole(self.sources, [[] for _ in self.sources])
        states = self._backbone.forward(tokens, self._cache)
        source_lengths = np.array([len(source) for source in self.sources])
        self._cache.lengths = source_lengths + len(self._layout.opening)
        if self._pointer:
            self._memory = self.backend.take(states, grid(tokens.starts, source_lengths)[0])
        return self._scores(self.backend.take(states, predicting), self._trail)

    def advance(self, tokens: Array) -> Tensor:
        rows, n = tokens.shape
        fed = self._layout.continuation(tokens.tolist(), self._cache.lengths)
        # A finished row that is still in the batch may run past the last position.
        fed = replace(fed, positions=fed.positions.clip(max=self._backbone.max_positions - 1))
        states = self._backbone.forward(fed, self._cache)
        # Queries were written after the tokens, so the next pass overwrites them.
        self._cache.lengths = self._cache.lengths + n
        if self._pointer:
            self._trail = self._trail[-1].trail(tokens)
        predicting = self.backend.take(states, last_tokens(fed, np.full(rows, n)))
        return self._scores(predicting, self._trail[1:])

    def select(self, rows: Array) -> None:
        self._cache.select(rows)
        if self._pointer:
            self._trail = [self._trail[-1].select(rows)]
            count, *shape = self._memory.shape
            kept = self.backend.take(self._memory.reshape([count, -1]), rows)
            self._memory = kept.reshape([len(rows), *shape])

    def rewind(self, counts: Array) -> None:
        self._cache.lengths = self._cache.lengths - counts
        if self._pointer:
            then = (-1 - counts, np.arange(len(counts)))
            runs = np.stack([alignment.runs for alignment in self._trail])[then]
            costs = np.stack([alignment.costs for alignment in self._trail])[then]
            self._trail = [replace(self._trail[-1], runs=runs, costs=costs)]

    def _scores(self, states: Tensor, trail: list[Alignment]) -> Tensor:
        if not self._pointer:
            return self.backend.float32(self._backbone.logits(states))
        pointing = self._pointer(states, self._memory, trail)
        return mixed_scores(self._backbone, pointing, trail[0].sources.repeat(len(trail), axis=0))
