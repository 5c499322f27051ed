"""Cached generation for a batch of sources."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nlpkit.core.backbone import Backbone
from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Step
from nlpkit.core.tokens import Array, grid
from nlpkit.plugins.tasks.generation.alignment import Alignment
from nlpkit.plugins.tasks.generation.copying import Pointer, Sources, mixed_scores
from nlpkit.plugins.tasks.generation.layouts import Ids, Layout, last_tokens

_SHARE_IDLE_BEFORE_DROP = 0.3


class CachedStep(Step):
    def __init__(
        self,
        backbone: Backbone,
        layout: Layout,
        pointer: Pointer | None,
        sources: Ids,
        limits: Array,
        end_ids: Sequence[int],
        banned_ids: Sequence[int],
    ) -> None:
        self.backend = backbone.backend
        self.sources = sources
        self.limits = limits
        self.end_id, *self.other_end_ids = end_ids
        self.banned_ids = banned_ids
        # The pointer's alignment, and a bridge, read the tokens on the host.
        self.takes_tensors = pointer is None and backbone.backend_name is None
        self._backbone = backbone
        self._layout = layout
        self._pointer = pointer
        self._cache = backbone.cache(len(sources))
        self._trail = [Alignment.begin(sources)] if pointer else []
        self._memory: Tensor = None
        self._owners = np.arange(len(sources))

    def start(self) -> Tensor:
        ops, layout = self.backend, self._layout
        tokens, predicting = layout.whole(self.sources, [[] for _ in self.sources])
        states = self._backbone.forward(tokens, self._cache, None if self._pointer else predicting)
        source_lengths = np.array([len(source) for source in self.sources])
        self._cache.lengths = source_lengths * layout.shares_positions + len(layout.opening)
        if self._pointer:
            self._memory = ops.take(ops.lower(states), grid(tokens.starts, source_lengths)[0])
            states = ops.take(states, predicting)
        return self._scores(states, self._trail)

    def advance(self, tokens: Array | Tensor) -> Tensor:
        (rows, n), ops = tokens.shape, self.backend
        on_host = isinstance(tokens, np.ndarray)
        ids = tokens.tolist() if on_host else [[0] * n] * rows
        fed = self._layout.continuation(ids, self._cache.lengths)
        if not on_host:
            queries = ops.tensor(fed.ids.reshape(rows, -1)[:, n:])
            fed = replace(fed, ids=ops.concat([tokens, queries], axis=1).reshape([-1]))
        # A draft may run past the last position.
        fed = replace(fed, positions=np.minimum(fed.positions, self._backbone.max_positions - 1))
        predicting = last_tokens(fed, np.full(rows, n)) if self._layout.flows > 1 else None
        states = self._backbone.extend(fed, self._cache, predicting)
        # Queries were written after the tokens, so they aren't kept.
        self._cache.lengths = self._cache.lengths + n
        if self._pointer:
            self._trail = self._trail[-1].trail(tokens)
        return self._scores(states, self._trail[1:])

    def select(self, rows: Array) -> None:
        self._cache.select(rows)
        if self._pointer:
            self._trail = [self._trail[-1].select(rows)]
            self._owners = self._owners[rows]
            busy, owners = np.unique(self._owners, return_inverse=True)
            count, *shape = self._memory.shape
            if 1 - len(busy) / count >= _SHARE_IDLE_BEFORE_DROP:
                kept = self.backend.take(self._memory.reshape([count, -1]), busy)
                self._memory, self._owners = kept.reshape([len(busy), *shape]), owners

    def rewind(self, counts: Array) -> None:
        self._cache.lengths = self._cache.lengths - counts
        if self._pointer:
            steps = len(self._trail)
            then = np.arange(1, len(counts) + 1) * steps - 1 - counts
            self._trail = [Alignment.interleave(self._trail).select(then)]

    def _scores(self, states: Tensor, trail: list[Alignment]) -> Tensor:
        if not self._pointer:
            return self.backend.float32(self._backbone.logits(states))
        sources = Sources(self.backend, self._memory, self._owners.repeat(len(trail)))
        return mixed_scores(self._backbone, self._pointer(states, sources, trail, slice(None)))
