"""A key-value cache over a backend's operations."""

from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.tokens import Array, Tokens, count_up


class LaneCache(Cache):
    """Keys and values are [lanes, heads, capacity, head width]. A lane serves one source text.

    A row, such as a beam, is a list of slots in its source's lane. So beams share the source and
    their common prefix, reordering them copies nothing, and a dropped beam's slots are reused.
    """

    # Dropping lanes copies the stores, so idle ones stay until there are enough of them.
    share_idle_before_drop = 0.2

    def __init__(self, backend: Backend, rows: int, block: int) -> None:
        self.lengths = np.zeros(rows, dtype=np.int64)
        self.lanes = np.arange(rows)
        self.positions = np.zeros((rows, 0), dtype=np.int64)
        """[lanes, capacity]: the position of the token in each slot."""
        self.memory_extent: Tensor = None
        """For each lane, how much of an encoder's memory is real, as a mask or a length."""
        self.recording: Any = None
        """A backend's recordings of decoding steps, which are valid only for these stores."""
        self.stores: dict[tuple[int, str], Tensor] = {}
        self._slots = np.zeros((rows, 0), dtype=np.int64)
        self._backend = backend
        self._block = block

    def arrange(self, lengths: Array) -> tuple[Array, Array]:
        """Pad new tokens to [lanes, columns]. Returns each cell's token, and each token's cell."""
        lanes = self.lanes.repeat(lengths)
        counts = np.bincount(lanes, minlength=len(self.positions))
        columns = np.empty_like(lanes)
        columns[np.argsort(lanes, kind="stable")] = count_up(counts)
        padded = np.zeros((len(counts), counts.max()), dtype=np.int64)
        padded[lanes, columns] = np.arange(len(lanes))
        return padded, lanes * padded.shape[1] + columns

    def admit(self, tokens: Tokens, padded: Array, packed: Array) -> tuple[Array, Array]:
        """Give each cell a free slot. Returns those, and the slots that each cell sees."""
        longest, owners = padded.shape[1], tokens.owners
        rows, kept = np.nonzero(np.arange(self._slots.shape[1]) < self.lengths[:, None])
        held = self._slots[rows, kept]
        used = np.zeros(self.positions.shape, dtype=bool)
        used[self.lanes[rows], held] = True
        if (missing := int(used.sum(axis=1).max()) + longest - used.shape[1]) > 0:
            self._grow(-(-missing // self._block) * self._block)
            used = _widened(used, self.positions.shape[1])
        slots = np.argsort(used, axis=1, kind="stable")[:, :longest]
        places = self.lengths[owners] + count_up(tokens.lengths)
        self._slots[owners, places] = slots.ravel()[packed]
        np.put_along_axis(self.positions, slots, tokens.positions[padded], axis=1)

        seen = np.zeros((len(self.lanes), used.shape[1]), dtype=bool)
        seen[rows, held] = True
        cell_rows = np.full(padded.shape, -1)
        cell_rows.flat[packed] = owners
        among_new = (cell_rows[:, :, None] == cell_rows[:, None, :]) & (
            tokens.levels[padded][:, None, :] <= tokens.reaches[padded][:, :, None]
        )
        sees = seen[cell_rows]
        np.put_along_axis(sees, slots[:, None, :], among_new | np.eye(longest, dtype=bool), axis=2)
        return slots, sees

    def select(self, rows: Array) -> None:
        self.lengths, self.lanes = self.lengths[rows], self.lanes[rows]
        self._slots = self._slots[rows]
        busy, lanes = np.unique(self.lanes, return_inverse=True)
        if 1 - len(busy) / len(self.positions) >= self.share_idle_before_drop:
            self.lanes, self.positions = lanes, self.positions[busy]
            for key, store in self.stores.items():
                self.stores[key] = self._take_lanes(store, busy)
            if self.memory_extent is not None:
                self.memory_extent = self._take_lanes(self.memory_extent, busy)

    def _take_lanes(self, store: Tensor, lanes: Array) -> Tensor:
        kept = self._backend.take(store.reshape([store.shape[0], -1]), lanes)
        return kept.reshape([len(lanes), *store.shape[1:]])

    def _grow(self, slots: int) -> None:
        for key, store in self.stores.items():
            if not key[1].startswith("memory"):
                self.stores[key] = self._with_room(store, slots)
        capacity = self.positions.shape[1] + slots
        self.positions = _widened(self.positions, capacity)
        self._slots = _widened(self._slots, capacity)

    def _with_room(self, store: Tensor, slots: int) -> Tensor:
        room = store.new_zeros([*store.shape[:2], slots, store.shape[3]])
        return self._backend.concat([store, room], axis=2)


def _widened(table: Array, width: int) -> Array:
    return np.hstack([table, np.zeros((len(table), width - table.shape[1]), table.dtype)])
