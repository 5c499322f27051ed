"""Attention on a framework's own operations, which need rows of equal length."""

from abc import abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Cache, Heads, Tensor
from nlpkit.core.tokens import Array, Tokens, grid
from nlpkit.plugins.backends.attention import Attention, offset_buckets
from nlpkit.plugins.backends.cache import LaneCache

# A group ends when padding it further would waste this many attention scores.
_CELLS_WORTH_A_GROUP = {"cpu": 8_000, "gpu": 1_000_000}
# A cache grows by this many slots. Attention reads its whole capacity, but growing copies it.
_CACHE_BLOCK = {"cpu": 16, "gpu": 128}


@dataclass(frozen=True)
class Padding:
    """How packed tokens become [rows, heads, longest, head width], and back."""

    tokens: int
    shape: tuple[int, int, int]
    pad: Any
    unpad: Any


@dataclass(frozen=True)
class Group:
    """Rows that are padded together, for attention alone."""

    padding: Padding
    scale: float
    mask: Tensor | None
    """Added to the scores: [rows, 1 or heads, 1 or longest, keys]."""
    cache: LaneCache | None = None
    cache_cells: Tensor = None
    memory: Padding | None = None


class PaddedAttention(Attention):
    """Pads rows of similar length together. A subclass moves the tokens, in its framework's way."""

    def __init__(self, ops: Backend) -> None:
        self._ops = ops

    @abstractmethod
    def _padding(self, padded: Array, packed: Array, heads: int, parts: int) -> Padding:
        """`padded` is the token in each [row, column] cell, and `packed` each token's cell."""

    @abstractmethod
    def _split_heads(self, x: Tensor, padding: Padding, parts: int) -> list[Tensor]:
        """[tokens, parts * width] → `parts` of [rows, heads, longest, head width]."""

    @abstractmethod
    def _merge_heads(self, x: Tensor, padding: Padding) -> Tensor: ...

    def cache(self, rows: int) -> Cache:
        return LaneCache(self._ops, rows, _CACHE_BLOCK[self._ops.device])

    def plan(self, tokens: Tokens, heads: Heads, cache: LaneCache | None) -> Any:
        if cache is not None:
            return [self._cached_group(tokens, heads, cache)]
        bounds = _group_bounds(tokens.lengths.tolist(), _CELLS_WORTH_A_GROUP[self._ops.device])
        return [self._group(tokens.rows(*pair), heads) for pair in pairwise(bounds)]

    def _group(self, tokens: Tokens, heads: Heads) -> Group:
        padded, real = grid(tokens.starts, tokens.lengths)
        sees = real[:, None, :] if tokens.are_bidirectional else tokens.visibility()
        positions = tokens.positions[padded]
        longest = positions[[tokens.lengths.argmax()]]
        if (positions == longest)[real].all():
            positions = longest
        mask = self._biased(self._mask(sees, heads, padded.shape[1]), heads, positions, positions)
        padding = self._padding(padded, np.flatnonzero(real), heads.count, 3)
        return Group(padding, heads.scale, mask)

    def _cached_group(self, tokens: Tokens, heads: Heads, cache: LaneCache) -> Group:
        padded, packed = cache.arrange(tokens.lengths)
        slots, sees = cache.admit(tokens, padded, packed)
        stripes = np.arange(len(slots) * heads.count).reshape(len(slots), heads.count, 1)
        cells = self._ops.tensor((stripes * sees.shape[2] + slots[:, None, :]).ravel())
        mask = self._mask(sees, heads, padded.shape[1])
        mask = self._biased(mask, heads, tokens.positions[padded], cache.positions)
        return Group(self._padding(padded, packed, heads.count, 3), heads.scale, mask, cache, cells)

    def _mask(self, sees: Array, heads: Heads, queries: int) -> Tensor | None:
        """`sees` is [rows, 1 or queries, keys]."""
        if sees.all():
            return None
        mask = np.where(sees[:, None], np.float32(0), np.float32(-np.inf))
        return self._ops.lower(self._ops.tensor(mask))

    def _biased(self, mask: Tensor | None, heads: Heads, queries: Array, keys: Array) -> Tensor:
        """`queries` and `keys` are their positions, as [rows or 1, count]."""
        if heads.bias is None or heads.bucket is None:
            return mask
        least, buckets = offset_buckets(heads.bucket, queries, keys)
        cells = buckets[keys[:, None, :] - queries[:, :, None] - least] * heads.count
        cells = cells[:, None] + np.arange(heads.count).reshape(-1, 1, 1)
        bias = self._ops.take(heads.bias.reshape([-1, 1]), cells).reshape(cells.shape)
        return self._ops.lower(bias) if mask is None else mask + self._ops.lower(bias)

    def attend(self, qkv: Tensor, layout: Any, layer: int, dropout: float) -> Tensor:
        parts = qkv.split([group.padding.tokens for group in layout]) if layout[1:] else [qkv]
        outputs = []
        for part, group in zip(parts, layout, strict=True):
            queries, keys, values = self._split_heads(part, group.padding, 3)
            if group.cache is not None:
                keys = self._remember(group, (layer, "keys"), keys)
                values = self._remember(group, (layer, "values"), values)
            attended = self._dot_product(queries, keys, values, group, dropout)
            outputs.append(self._merge_heads(attended, group.padding))
        return self._ops.concat(outputs, axis=0) if outputs[1:] else outputs[0]

    def _remember(self, group: Group, key: tuple[int, str], new: Tensor) -> Tensor:
        """Write new keys or values to the cache, and return all that it holds."""
        assert group.cache is not None
        lanes, heads, _, width = new.shape
        shape = [lanes, heads, group.cache.positions.shape[1], width]
        store = group.cache.stores.get(key)
        table = (new.new_zeros(shape) if store is None else store).reshape([-1, width])
        table = self._ops.put(table, group.cache_cells, new.reshape([-1, width]))
        group.cache.stores[key] = table.reshape(shape)
        return group.cache.stores[key]

    def plan_cross(
        self, lengths: Array, memory_lengths: Array | None, heads: Heads, cache: LaneCache | None
    ) -> Group:
        memory = mask = None
        if memory_lengths is not None:
            padded, real = grid(np.cumsum(memory_lengths) - memory_lengths, memory_lengths)
            memory = self._padding(padded, np.flatnonzero(real), heads.count, 2)
            mask = self._mask(real[:, None, :], heads, 1)
        if cache is None:
            padded, real = grid(np.cumsum(lengths) - lengths, lengths)
            packed = np.flatnonzero(real)
        else:
            padded, packed = cache.arrange(lengths)
            mask = cache.memory_extent = mask if memory else cache.memory_extent
        padding = self._padding(padded, packed, heads.count, 1)
        return Group(padding, heads.scale, mask, cache, memory=memory)

    def attend_cross(
        self, queries: Tensor, memory: Tensor | None, layout: Group, layer: int, dropout: float
    ) -> Tensor:
        stores = layout.cache.stores if layout.cache else {}
        if memory is not None:
            assert layout.memory is not None
            keys, values = self._split_heads(memory, layout.memory, 2)
            stores[layer, "memory keys"] = keys.contiguous()
            stores[layer, "memory values"] = values.contiguous()
        [queries] = self._split_heads(queries, layout.padding, 1)
        keys, values = stores[layer, "memory keys"], stores[layer, "memory values"]
        attended = self._dot_product(queries, keys, values, layout, dropout)
        return self._merge_heads(attended, layout.padding)

    def _dot_product(
        self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, dropout: float
    ) -> Tensor:
        queries = queries if group.scale == 1 else queries * group.scale
        scores = self._ops.matmul(queries, keys, transpose_b=True)
        if group.mask is not None:
            scores += group.mask
        return self._ops.matmul(self._ops.dropout(self._ops.softmax(scores), dropout), values)


def _group_bounds(lengths: list[int], tolerance: int) -> list[int]:
    """Split the rows into groups that each waste at most `tolerance` scores on padding."""
    bounds, longest, needed = [0], 0, 0
    for row, length in enumerate(lengths):
        longest, needed = max(longest, length), needed + length**2
        if (row + 1 - bounds[-1]) * longest**2 - needed > tolerance:
            bounds.append(row)
            longest, needed = length, length**2
    return [*bounds, len(lengths)]
