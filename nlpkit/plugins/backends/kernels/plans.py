"""The attention strategy that runs on the CPU kernel, with its cache."""

from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nlpkit.core.backend import Heads, Tensor
from nlpkit.core.tokens import Array, Tokens, grid
from nlpkit.plugins.backends.attention import Attention, offset_buckets
from nlpkit.plugins.backends.cache import LaneCache
from nlpkit.plugins.backends.host import aligned
from nlpkit.plugins.backends.kernels.attention import Layout, attend, new_stores
from nlpkit.plugins.backends.kernels.tiles import LOG2_E, round_up
from nlpkit.plugins.backends.kernels.vectors import LANES

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

_MOST_IDLE = 0.7  # the kernel skips idle lanes, so they cost only memory
_FAR = 1 << 30
_NO_BAND = _FAR, _FAR
_NO_MEMORY = np.empty((0, 0), np.float32)
_SEES_ALL = np.empty((0, 0, 0), np.uint8)
_NOTHING = np.empty((0, 0), np.int64)
_NO_BIAS = np.empty((0, 0), np.float32), _NOTHING, _NOTHING


class KernelCache(LaneCache):
    """A cache whose stores are NumPy arrays, laid out as the kernel reads them."""

    @cached_property
    def replays(self) -> dict[Hashable, Any]:
        """Recorded passes. They hold the stores' addresses, so they go when a store is replaced."""
        return {}

    def _take_lanes(self, store: Array, lanes: Array) -> Array:
        self.replays.clear()
        kept = aligned((len(lanes), *store.shape[1:]), store.dtype)
        return np.take(store, lanes, 0, kept, mode="clip")  # the default mode copies twice

    def _put_lanes(self, store: Array, lanes: Array, new: Array) -> Array:
        store[lanes] = new
        return store

    def _padded(self, store: Array, shape: list[int]) -> Array:
        if list(store.shape) == shape:
            return store
        self.replays.clear()
        grown, (lanes, _, rows, _) = aligned(tuple(shape), store.dtype), store.shape
        grown[:lanes, :, :rows], grown[:lanes, :, rows:], grown[lanes:] = store, 0, 0
        return grown


class _Batch(NamedTuple):
    layout: Layout
    cache: KernelCache | None
    store_names: tuple[str, str]


class KernelAttention(Attention):
    """It reads the packed tokens as they are, with no padding. It only predicts."""

    groups_heads = True

    def __init__(self, backend: "FrameworkBackend", in_bf16: bool) -> None:
        self._backend, self._view, self._in_bf16 = backend, backend.host_view, in_bf16

    def cache(self, rows: int) -> KernelCache:
        return KernelCache(self._backend, rows, LANES, _MOST_IDLE)

    def plan(self, tokens: Tokens, heads: Heads, cache: KernelCache | None) -> _Batch:
        if cache is None:
            cells, slots = _in_order(tokens.lengths)
            lengths, key_positions = tokens.lengths, tokens.positions[cells]
            band = _band(tokens, heads.window)
            sees = _SEES_ALL if band else tokens.visibility()
        else:
            lanes, slots, sees = cache.admit(tokens)
            cells, key_positions, band = lanes.items, cache.positions, None
            # A slot has always been written before a later one is.
            seen = (sees & (cells >= 0)[:, :, None]).any(axis=1)
            lengths = (seen * np.arange(1, seen.shape[1] + 1)).max(axis=1)
        if heads.window is not None and not band:
            near = heads.within_window(tokens.positions[cells][..., None], key_positions[:, None])
            sees = sees & near
        bias: Any = _NO_BIAS
        if heads.bias is not None and heads.bucket is not None:
            least, buckets = offset_buckets(heads.bucket, tokens.positions, key_positions)
            by_offset = self._backend.numpy(heads.bias)[buckets]
            # The table keeps its shape from step to step, so that a step can be replayed.
            table = np.zeros((heads.count, round_up(len(buckets), 2 * LANES)), np.float32)
            table[:, : len(buckets)] = by_offset.T * np.float32(LOG2_E)
            bias = table, -least - tokens.positions[cells], key_positions
        arrays = map(
            np.ascontiguousarray, (cells, cells, slots, lengths, sees.view(np.uint8), *bias)
        )
        counts = len(tokens.ids), len(tokens.ids)
        sizes = *_sizes(heads), counts, key_positions.shape[1], band or _NO_BAND
        layout = Layout(*sizes, *arrays)
        return _Batch(layout, cache, ("keys", "values"))

    def plan_cross(
        self, lengths: Array, memory_lengths: Array | None, heads: Heads, cache: KernelCache | None
    ) -> _Batch:
        queries = cache.grid(lengths).items if cache else _in_order(lengths)[0]
        if memory_lengths is None:
            assert cache is not None
            memory_lengths, arrivals = cache.memory_lengths, np.empty((len(queries), 0), np.int64)
            slots = arrivals
        else:
            arrivals, slots = _in_order(memory_lengths)
            if cache:
                cache.memory_lengths = memory_lengths
        counts = int(lengths.sum()), int((arrivals >= 0).sum())
        sizes = *_sizes(heads), counts, int(memory_lengths.max()), _NO_BAND
        arrays = queries, arrivals, slots, memory_lengths.copy(), _SEES_ALL, *_NO_BIAS
        return _Batch(Layout(*sizes, *arrays), cache, ("memory keys", "memory values"))

    def attend(self, qkv: Tensor, layout: _Batch, layer: int, dropout: float) -> Tensor:
        rows = self._view(qkv)
        heads, key_heads = layout.layout[:2]
        if rows.shape[1] % (heads + 2 * key_heads):
            raise ValueError(f"{rows.shape} and {heads} heads don't fit")
        return self._run(
            layout, layer, rows, rows, rows.shape[1] * heads // (heads + 2 * key_heads)
        )

    def attend_cross(
        self, queries: Tensor, memory: Tensor | None, layout: _Batch, layer: int, dropout: float
    ) -> Tensor:
        seen = _NO_MEMORY if memory is None else self._view(memory)
        return self._run(layout, layer, self._view(queries), seen, queries.shape[1])

    def _run(self, batch: _Batch, layer: int, queries: Array, memory: Array, width: int) -> Tensor:
        layout, stores = batch.layout, None
        if batch.cache:
            known, keys = batch.cache.stores, [(layer, name) for name in batch.store_names]
            if keys[0] not in known:
                shape = len(layout.lengths), layout.key_heads, layout.slot_count
                made = new_stores(*shape, width // layout.heads, self._in_bf16)
                known.update(zip(keys, made, strict=True))
            stores = [known[key] for key in keys]
        out = self._backend.host_empty(len(queries), width)
        attend(self._in_bf16, self._view(out), queries, memory, layout, stores)
        return out


def _sizes(heads: Heads) -> tuple[int, int, float]:
    return heads.count, heads.keys, float(heads.scale)


def _band(tokens: Tokens, window: int | None) -> tuple[int, int] | None:
    """How far back and ahead each token sees, if that is all there is to what it sees."""
    far = _FAR if window is None else int(window)
    if window is not None and (np.diff(tokens.positions) != 1)[np.diff(tokens.owners) == 0].any():
        return None
    return (far, far) if tokens.are_bidirectional else (far, 0) if tokens.are_causal else None


def _in_order(lengths: Array) -> tuple[Array, Array]:
    """A lane for each sequence: its tokens, then -1, and their slots."""
    cells, real = grid(np.cumsum(lengths) - lengths, lengths)
    return np.where(real, cells, -1), np.tile(np.arange(real.shape[1]), (len(real), 1))
