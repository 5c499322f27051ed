"""A key-value cache over a backend's operations."""

import numpy as np

from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.tokens import Array

_BLOCK = 16


class BlockCache(Cache):
    """One [rows, heads, capacity, head width] tensor per key and value, grown a block at a time.

    Attention reads the whole capacity under a mask, so a step copies nothing.
    """

    def __init__(self, backend: Backend, rows: int) -> None:
        self.lengths = np.zeros(rows, dtype=np.int64)
        self.capacity = 0
        self._backend = backend
        self._stores: dict[tuple[int, str], Tensor] = {}

    def reserve(self, new_tokens: int) -> Array:
        """Make room, and return the [rows, new_tokens] slots that the next pass writes."""
        needed = int(self.lengths.max()) + new_tokens
        self.capacity = max(self.capacity, -(-needed // _BLOCK) * _BLOCK)
        return np.asarray(self.lengths[:, None] + np.arange(new_tokens))

    def write(self, key: tuple[int, str], new: Tensor, cells: Array) -> Tensor:
        """Put `new` at `cells`, which count over rows, heads and slots, and return the store."""
        rows, heads, _, width = new.shape
        store = self._stores.get(key)
        missing = self.capacity - (0 if store is None else store.shape[2])
        if missing:
            room = new.new_zeros([rows, heads, missing, width])
            store = room if store is None else self._backend.concat([store, room], axis=2)
        assert store is not None
        table = self._backend.put(store.reshape([-1, width]), cells, new.reshape([-1, width]))
        self._stores[key] = table.reshape([rows, heads, self.capacity, width])
        return self._stores[key]

    def select(self, rows: Array) -> None:
        self.lengths = self.lengths[rows]
        for key, store in self._stores.items():
            kept = self._backend.take(store.reshape([store.shape[0], -1]), rows)
            self._stores[key] = kept.reshape([len(rows), *store.shape[1:]])
