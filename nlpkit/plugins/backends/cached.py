"""Attention with a cache, on a framework's own operations. A step needs nothing from the host."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nlpkit.core.arrays import Values
from nlpkit.core.backend import Heads, Tensor
from nlpkit.core.tokens import Array, Tokens
from nlpkit.helpers.padding import Grid, padded_tensor
from nlpkit.plugins.backends.attention import HIDDEN, Attention
from nlpkit.plugins.backends.cache import LaneCache

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

# Attention reads the whole capacity, and growing copies it. Fused kernels want multiples of 16.
_BLOCK = {"cpu": 16, "gpu": 32}
# Dropping lanes copies the stores. A GPU's searches already drop their rows in large groups.
_MOST_IDLE = {"cpu": 0.2, "gpu": 0.0}
_LEAST_OFFSETS = 4096


@dataclass(frozen=True)
class _Pass:
    cache: LaneCache
    heads: Heads
    grid: Grid
    mask: Tensor
    """Added to the scores: [lanes, 1 or heads, 1 or cells, slots]."""
    writes: Tensor = None
    """For each lane, head and cell, its row in a store that is seen as a table."""
    memory: Grid | None = None


class CachedAttention(Attention):
    groups_heads = True

    def __init__(self, ops: "FrameworkBackend") -> None:
        self._ops = ops

    def cache(self, rows: int) -> LaneCache:
        return LaneCache(self._ops, rows, _BLOCK[self._ops.device], _MOST_IDLE[self._ops.device])

    def plan(self, tokens: Tokens, heads: Heads, cache: LaneCache) -> _Pass:
        xp = self._ops.arrays
        grid, slots, sees = cache.admit(tokens)
        lanes, capacity = cache.positions.shape
        stripes = xp.arange(lanes * heads.keys).reshape([lanes, heads.keys, 1]) * capacity
        writes = xp.tensor((stripes + slots[:, None, :]).reshape([-1]))
        if heads.window is not None or heads.bias is not None:
            queries, keys = xp.gather(cache.positions, slots)[..., None], cache.positions[:, None]
        if heads.window is not None:
            sees = sees & heads.within_window(queries, keys)
        mask, group = self._mask(sees), heads.count // heads.keys
        if heads.bias is not None:
            mask = mask + self._bias(heads, keys - queries)
            mask = mask.reshape([lanes, heads.keys, -1, capacity])
        elif group > 1:
            mask = self._ops.concat([mask] * group, 2)
        return _Pass(cache, heads, grid, mask, writes)

    def _mask(self, sees: Values) -> Tensor:
        xp = self._ops.arrays
        return self._ops.lower(xp.tensor(xp.where(sees[:, None], 0.0, HIDDEN)))

    def _bias(self, heads: Heads, offsets: Values) -> Tensor:
        """No two positions in a lane are further apart than twice its capacity."""
        ops, most = self._ops, max(_LEAST_OFFSETS, 2 << offsets.shape[2].bit_length())

        def by_offset(bias: Tensor) -> Tensor:
            assert heads.bucket is not None
            return ops.lower(ops.take(bias, heads.bucket(np.arange(-most, most + 1))))

        table = ops.prepared(f"bias within {most}", by_offset, heads.bias)
        return ops.take(table, offsets.clip(-most, most) + most).permute(0, 3, 1, 2).contiguous()

    def attend(self, qkv: Tensor, layout: _Pass, layer: int, dropout: float) -> Tensor:
        heads = layout.heads
        queries, keys, values = self._split_heads(
            qkv, layout.grid, [heads.count, heads.keys, heads.keys]
        )
        keys = self._remember(layout, (layer, "keys"), keys)
        return self._attend(
            layout, queries, keys, self._remember(layout, (layer, "values"), values)
        )

    def _remember(self, layout: _Pass, key: tuple[int, str], new: Tensor) -> Tensor:
        """Write new keys or values to the cache, and return all that it holds."""
        cache, (lanes, heads, _, width) = layout.cache, new.shape
        shape = [lanes, heads, cache.positions.shape[1], width]
        table = cache.stores[key] if key in cache.stores else new.new_zeros(shape)
        table = self._ops.put(table.reshape([-1, width]), layout.writes, new.reshape([-1, width]))
        cache.stores[key] = table.reshape(shape)
        return cache.stores[key]

    def plan_cross(
        self, lengths: Array, memory_lengths: Array | None, heads: Heads, cache: LaneCache
    ) -> _Pass:
        ops, xp, memory = self._ops, self._ops.arrays, None
        if memory_lengths is None:
            width = next(x for key, x in cache.stores.items() if key[1] == "memory keys").shape[2]
        else:
            lanes = np.arange(len(memory_lengths))
            memory = Grid.of(lanes.repeat(memory_lengths), len(lanes))
            [cache.memory_lengths] = memory.upload(xp, memory_lengths)
            width = xp.bucket(memory.shape[1], _BLOCK[ops.device])
        mask = self._mask(xp.arange(width) < cache.memory_lengths[:, None, None])
        return _Pass(cache, heads, cache.grid(lengths), mask, memory=memory)

    def attend_cross(
        self, queries: Tensor, memory: Tensor | None, layout: _Pass, layer: int, dropout: float
    ) -> Tensor:
        stores, names = layout.cache.stores, [(layer, "memory keys"), (layer, "memory values")]
        if memory is not None:
            assert layout.memory is not None
            parts = self._split_heads(memory, layout.memory, [layout.heads.count] * 2)
            for name, part in zip(names, parts, strict=True):
                shape = [*part.shape[:2], layout.mask.shape[3], part.shape[3]]
                stores[name] = padded_tensor(self._ops, part, shape).contiguous()
        [queries] = self._split_heads(queries, layout.grid, [layout.heads.count])
        return self._attend(layout, queries, *(stores[name] for name in names))

    def _split_heads(self, x: Tensor, grid: Grid, counts: list[int]) -> list[Tensor]:
        """[tokens, all heads' features] → parts of [lanes, heads, cells, head width]."""
        x = grid.spread(x, self._ops.take).reshape([*grid.shape, sum(counts), -1])
        return list(x.permute(0, 2, 1, 3).split(counts, 1))

    def _attend(self, layout: _Pass, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """A group's heads count as further queries of one head, so its keys are read once."""
        ops, grid = self._ops, layout.grid
        grouped = queries.reshape([*keys.shape[:2], -1, keys.shape[3]])
        attended = ops.dot_product(grouped, keys, values, layout.mask, layout.heads.scale)
        attended = attended.reshape(queries.shape).permute(0, 2, 1, 3)
        return grid.collect(attended.reshape([*grid.shape, -1]), ops.take)
