"""Cached generation for a batch of sources."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from nlpkit.core.arrays import State, Values
from nlpkit.core.backbone import Backbone
from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Step
from nlpkit.core.tokens import Array, Tokens, count_up, grid
from nlpkit.helpers.padding import Grid, padded_tensor
from nlpkit.plugins.backends.cache import LaneCache
from nlpkit.plugins.decoders.search import LEAST_WIDTH
from nlpkit.plugins.tasks.generation.alignment import Alignment
from nlpkit.plugins.tasks.generation.copying import Pointer, Sources, mixed_scores
from nlpkit.plugins.tasks.generation.layouts import Ids, Layout, last_tokens

_MOST_IDLE = 0.3
# A pass's mask grows with the square of its tokens, and half of it hides later ones.
_CHUNK = {"cpu": 384, "gpu": 2048}


class _Feed(State):
    """The tokens of a step that appends n ids to each row, less those ids and their positions."""

    def __init__(self, step: "CachedStep", rows: int, n: int) -> None:
        self.shape = rows, n
        self.tokens = blank = step.layout.continuation([[0] * n] * rows, np.zeros(rows, np.int64))
        ids, positions = (x.reshape(rows, -1) for x in (blank.ids, blank.positions))
        self.queries, self.offsets, self.segments, self.tasks, predicting = (
            step.backend.arrays.upload(
                ids[:, n:],
                positions,
                blank.segments,
                blank.tasks,
                last_tokens(blank, np.full(rows, n)),
            )
        )
        self.predicting = predicting if step.layout.flows > 1 else None


class _Copier(State):
    """The sources' states and the rows' alignments, for the pointer."""

    def __init__(self, pointer: Pointer, backbone: Backbone, memory: Tensor, sources: Ids) -> None:
        self._pointer, self._backbone, self._ops = pointer, backbone, backbone.backend
        self.memory, self.owners = memory, np.arange(len(sources))
        self.alignment = Alignment.begin(self._ops.arrays, sources, memory.shape[1])
        self._grid, self._n = Grid((len(sources), 1)), 1

    def prepare(self, n: int) -> None:
        if n != self._n:
            self._grid, self._n = Grid.of(self.owners.repeat(n), self.memory.shape[0]), n
            self._grid.upload(self._ops.arrays)
        if self._ops.arrays.on_device and self.alignment.costs.shape[1] != n + 1:
            self.alignment = self.alignment.resized(n + 1)

    def scores(self, states: Tensor, tokens: Values | None) -> Tensor:
        xp = self._ops.arrays
        if tokens is not None:
            self.alignment = self.alignment.after(tokens)
        ids = self.alignment.sources
        ids = xp.broadcast(ids[:, None], [ids.shape[0], self._n, ids.shape[1]])
        places = self.alignment.places(int(tokens is not None))
        sources = Sources(self.memory, self._grid, ids.reshape([-1, ids.shape[2]]), *places)
        return mixed_scores(self._backbone, self._pointer(states, sources))

    def select(self, rows: Array, most_idle: float) -> None:
        self.alignment = self.alignment.select(self._ops.arrays.asarray(rows))
        self.owners, self._n = self.owners[rows], 0
        self._drop_idle(most_idle)

    def _drop_idle(self, most_idle: float) -> None:
        (count, *shape), (busy, owners) = (
            self.memory.shape,
            np.unique(self.owners, return_inverse=True),
        )
        if 1 - len(busy) / count > most_idle:
            kept = self._ops.take(self.memory.reshape([count, -1]), busy)
            self.memory, self.owners = kept.reshape([len(busy), *shape]), owners

    def join(self, other: Self) -> None:
        self._drop_idle(0)
        parts = self.memory, other.memory
        longest = max(part.shape[1] for part in parts)
        self.owners, self._n = np.concatenate([self.owners, other.owners + parts[0].shape[0]]), 0
        self.memory = self._ops.concat(
            [padded_tensor(self._ops, x, [x.shape[0], longest, x.shape[2]]) for x in parts], 0
        )
        self.alignment = self.alignment.join(other.alignment)


class CachedStep(Step, State):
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
        self.backend, self.layout = backbone.backend, layout
        self.sources = self._read = sources
        """A task may narrow `sources` to the part that an output draws on."""
        self.limits = limits
        self.end_id, *self.other_end_ids = end_ids
        self.banned_ids = banned_ids
        self._backbone, self._pointer, self._xp = backbone, pointer, backbone.backend.arrays
        self._cache: Any = backbone.cache(len(sources))
        has_lanes = isinstance(self._cache, LaneCache)
        self.on_device = has_lanes and backbone.extends_on_device and layout.is_built_in
        self._copier: _Copier | None = None
        self._feed: _Feed | None = None

    @property
    def key(self) -> Hashable:
        return self._backbone, self.layout, self._pointer, self.end_id

    def start(self) -> Tensor:
        ops, xp, layout = self.backend, self._xp, self.layout
        tokens, predicting = layout.whole(self._read, [[] for _ in self._read])
        if self._backbone.family == "decoder" and self.on_device and not self._pointer:
            tokens = self._last_chunk(tokens)
            predicting = last_tokens(tokens, np.ones_like(tokens.lengths))
        states = self._backbone.forward(tokens, self._cache, None if self._pointer else predicting)
        source_lengths = np.array([len(source) for source in self._read])
        lengths = source_lengths * layout.shares_positions + len(layout.opening)
        self._cache.lengths = xp.asarray(lengths) if self.on_device else lengths
        if self._pointer:
            cells = grid(tokens.starts, source_lengths)[0]
            spare = xp.bucket(cells.shape[1], LEAST_WIDTH) - cells.shape[1]
            memory = ops.take(ops.lower(states), np.pad(cells, ((0, 0), (0, spare))))
            self._copier = _Copier(self._pointer, self._backbone, memory, self._read)
            states = ops.take(states, predicting)
        return self._scores(states, None)

    def _last_chunk(self, tokens: Tokens) -> Tokens:
        """Read the start of long prompts a chunk at a time, and return the rest.

        Chunks are counted from the prompts' ends, so a row that has begun is in every later one.
        """
        size = _CHUNK[self.backend.device]
        chunks = (tokens.lengths[tokens.owners] - 1 - count_up(tokens.lengths)) // size
        for chunk in range(chunks.max(), 0, -1):
            part = tokens.where(chunks == chunk)
            self._backbone.forward(part, self._cache, np.zeros(1, np.int64))
            self._cache.lengths = self._cache.lengths + part.lengths
        return tokens.where(chunks == 0)

    def prepare(self, n: int, steps: int) -> None:
        if self._copier:
            self._copier.prepare(n)
        if self.on_device:
            shape = len(self._cache.lanes), n
            if self._feed is None or self._feed.shape != shape:
                self._feed = _Feed(self, *shape)
            if self._xp.on_device:  # On a CPU, the cache makes its own room.
                self._cache.reserve(self._feed.tokens, steps)

    def advance(self, tokens: Array | Values) -> Tensor:
        xp, cache, n = self._xp, self._cache, tokens.shape[1]
        if isinstance(tokens, np.ndarray):
            self.prepare(n, 1)
        fed, predicting = self._continuation(tokens)
        # A draft may run past the last position.
        fed = replace(fed, positions=fed.positions.clip(0, self._backbone.max_positions - 1))
        states = self._backbone.extend(fed, cache, predicting)
        # Queries were written after the tokens, so they aren't kept.
        cache.lengths = cache.lengths + n
        return self._scores(states, xp.asarray(tokens))

    def _continuation(self, tokens: Array | Values) -> tuple[Tokens, Values | None]:
        xp, feed, lengths = self._xp, self._feed, self._cache.lengths
        if feed is None:
            fed = self.layout.continuation(tokens.tolist(), lengths)
            counts = np.full(len(lengths), tokens.shape[1])
            return fed, last_tokens(fed, counts) if self.layout.flows > 1 else None
        ids = xp.asarray(tokens)
        ids = ids if feed.predicting is None else xp.concat([ids, feed.queries], 1)
        ids, positions = (x.reshape([-1]) for x in (ids, feed.offsets + lengths[:, None]))
        fed = replace(
            feed.tokens, ids=ids, positions=positions, segments=feed.segments, tasks=feed.tasks
        )
        return fed, feed.predicting

    def _scores(self, states: Tensor, tokens: Values | None) -> Tensor:
        if self._copier:
            return self._copier.scores(states, tokens)
        return self.backend.float32(self._backbone.logits(states))

    def select(self, rows: Array) -> None:
        self._cache.select(rows)
        if self._copier:
            self._copier.select(rows, 0 if self._xp.on_device else _MOST_IDLE)

    def reorder(self, parents: Values) -> None:
        if not self.on_device:
            return self.select(parents)
        self._cache.reorder(parents)
        if self._copier:
            self._copier.alignment = self._copier.alignment.select(parents)

    def rewind(self, counts: Array | Values) -> None:
        given = self._xp.asarray(counts)
        self._cache.lengths = self._cache.lengths - (given if self.on_device else counts)
        if self._copier:
            self._copier.alignment = self._copier.alignment.rewound(given)

    def join(self, other: Self) -> None:
        self._cache.join(other._cache)
        if not self.on_device:
            self._cache.lengths = self._xp.host(self._cache.lengths)
        if self._copier and other._copier:
            self._copier.join(other._copier)
