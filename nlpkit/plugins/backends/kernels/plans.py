"""From a batch and its cache to what the attention kernel reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Heads
from nlpkit.core.tokens import Array, Tokens, grid
from nlpkit.plugins.backends.attention import offset_buckets
from nlpkit.plugins.backends.cache import LaneCache
from nlpkit.plugins.backends.kernels.attention import Layout, attend, new_stores
from nlpkit.plugins.backends.kernels.tiles import LOG2_E, aligned
from nlpkit.plugins.backends.kernels.vectors import LANES

_SEES_ALL = np.empty((0, 0, 0), np.uint8)
_NOTHING = np.empty((0, 0), np.int64)
_NO_BIAS = np.empty((0, 0), np.float32), _NOTHING, _NOTHING


class KernelCache(LaneCache):
    """Its stores are arrays, laid out as the kernel reads them."""

    share_idle_before_drop = 0.7  # the kernel skips idle lanes, so they cost only memory

    def __init__(self, backend: Backend, rows: int) -> None:
        super().__init__(backend, rows, LANES)

    def _take_lanes(self, store: Array, lanes: Array) -> Array:
        kept = aligned((len(lanes), *store.shape[1:]), store.dtype)
        return np.take(store, lanes, 0, kept, mode="clip")  # the default mode copies twice

    def _with_room(self, store: Array, slots: int) -> Array:
        (lanes, heads, rows, width), capacity = store.shape, self.positions.shape[1]
        grown = aligned((lanes, heads, rows + rows * slots // capacity, width), store.dtype)
        grown[:, :, :rows], grown[:, :, rows:] = store, 0
        return grown


@dataclass(frozen=True)
class Plan:
    layout: Layout
    cache: KernelCache | None
    names: tuple[str, str]

    def attend(self, in_bf16: bool, layer: int, out: Array, queries: Array, memory: Array) -> None:
        layout, stores = self.layout, None
        if self.cache:
            known, keys = self.cache.stores, [(layer, name) for name in self.names]
            if keys[0] not in known:
                shape = len(layout.lengths), layout.heads, layout.slot_count
                made = new_stores(*shape, out.shape[1] // layout.heads, in_bf16)
                known.update(zip(keys, made, strict=True))
            stores = [known[key] for key in keys]
        attend(in_bf16, out, queries, memory, layout, stores)


def plan_attention(ops: Backend, tokens: Tokens, heads: Heads, cache: KernelCache | None) -> Plan:
    if cache is None:
        cells, slots = _in_order(tokens.lengths)
        lengths, key_positions = tokens.lengths, tokens.positions[cells]
        sees = _SEES_ALL if tokens.are_bidirectional else tokens.visibility()
    else:
        padded, packed = cache.arrange(tokens.lengths)
        slots, sees = cache.admit(tokens, padded, packed)
        cells, key_positions = _marked(padded, packed), cache.positions
        # A slot has always been written before a later one is.
        seen = (sees & (cells >= 0)[:, :, None]).any(axis=1)
        lengths = (seen * np.arange(1, seen.shape[1] + 1)).max(axis=1)
    bias: Any = _NO_BIAS
    if heads.bias is not None and heads.bucket is not None:
        least, buckets = offset_buckets(heads.bucket, tokens.positions, key_positions)
        table = np.ascontiguousarray(ops.numpy(heads.bias)[buckets].T) * np.float32(LOG2_E)
        bias = table, -least - tokens.positions[cells], key_positions
    arrays = map(np.ascontiguousarray, (cells, cells, slots, lengths, sees.view(np.uint8), *bias))
    counts = len(tokens.ids), len(tokens.ids)
    layout = Layout(heads.count, float(heads.scale), counts, key_positions.shape[1], *arrays)
    return Plan(layout, cache, ("keys", "values"))


def plan_cross_attention(
    lengths: Array, memory_lengths: Array | None, heads: Heads, cache: KernelCache | None
) -> Plan:
    queries = _marked(*cache.arrange(lengths)) if cache else _in_order(lengths)[0]
    if memory_lengths is None:
        assert cache is not None
        memory_lengths, arrivals = cache.memory_extent, np.empty((len(queries), 0), np.int64)
        slots = arrivals
    else:
        arrivals, slots = _in_order(memory_lengths)
        if cache:
            cache.memory_extent = memory_lengths
    counts = int(lengths.sum()), int((arrivals >= 0).sum())
    sizes = heads.count, float(heads.scale), counts, int(memory_lengths.max())
    layout = Layout(*sizes, queries, arrivals, slots, memory_lengths.copy(), _SEES_ALL, *_NO_BIAS)
    return Plan(layout, cache, ("memory keys", "memory values"))


def _in_order(lengths: Array) -> tuple[Array, Array]:
    """A lane for each sequence: its tokens, then -1, and their slots."""
    cells, real = grid(np.cumsum(lengths) - lengths, lengths)
    return np.where(real, cells, -1), np.tile(np.arange(real.shape[1]), (len(real), 1))


def _marked(padded: Array, packed: Array) -> Array:
    cells = np.full_like(padded, -1)
    cells.flat[packed] = np.arange(len(packed))
    return cells
