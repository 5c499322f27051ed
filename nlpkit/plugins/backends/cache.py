"""A key-value cache whose bookkeeping is in the backend's arrays, so that it runs on a device."""

from typing import Self

import numpy as np

from nlpkit.core.arrays import Arrays, State, Values
from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.tokens import UNSEEN, Array, Tokens, count_up
from nlpkit.helpers.padding import Grid, padded_tensor


class Arrival(State):
    """Where a pass's tokens go in the lanes. It is the same for each step of the same shape."""

    def __init__(self, xp: Arrays, tokens: Tokens, lanes: Array, lane_count: int) -> None:
        owners = tokens.owners
        self.grid = Grid.of(lanes[owners], lane_count)
        items = self.grid.items
        by_cell = (np.where(items < 0, -1, owners[items]), tokens.levels[items])
        self.owners, self.orders, rows, levels, reaches = self.grid.upload(
            xp, owners, count_up(tokens.lengths), *by_cell, tokens.reaches[items]
        )
        self.rows, self.is_real = rows.clip(0), (rows >= 0)[:, :, None]
        columns = xp.arange(items.shape[1])
        self.among_new = (
            (rows[:, :, None] == rows[:, None, :]) & (levels[:, None, :] <= reaches[:, :, None])
        ) | (columns[:, None] == columns)
        """[lanes, cells, cells]: which cell sees which."""


class LaneCache(Cache, State):
    """Keys and values are [lanes, heads, capacity, head width]. A lane serves one source text.

    A row, such as a beam, sees some of the slots in its source's lane. So beams share the source
    and their common prefix, reordering them copies no keys, and a dropped beam's slots are reused.
    """

    def __init__(self, backend: Backend, rows: int, block: int, most_idle: float) -> None:
        """It grows by `block` slots, and drops idle lanes once they are over that share."""
        self._backend, self._xp = backend, backend.arrays
        self._block, self._most_idle = block, most_idle
        self.lengths = np.zeros(rows, dtype=np.int64)
        self.lanes = np.arange(rows)
        self.positions = self._xp.full((rows, 0), 0)
        """[lanes, capacity]: the position of the token in each slot."""
        self._places = self._xp.full((rows, 0), UNSEEN)
        """[rows, capacity]: which of the row's tokens is in each slot, counting from 0."""
        self.memory_lengths: Values = None
        """For each lane, the length of an encoder's output."""
        self.stores: dict[tuple[int, str], Tensor] = {}
        self._arrival: Arrival | None = None
        self._arrival_key: tuple[bytes, ...] = ()

    def arrange(self, tokens: Tokens) -> Arrival:
        key = tokens.lengths.tobytes(), tokens.levels.tobytes(), tokens.reaches.tobytes()
        if self._arrival is None or key != self._arrival_key:
            self._arrival = Arrival(self._xp, tokens, self.lanes, self.positions.shape[0])
            self._arrival_key = key
        return self._arrival

    def grid(self, lengths: Array) -> Grid:
        """How that many new tokens of each row lie in the lanes."""
        if self._arrival is not None and lengths.tobytes() == self._arrival_key[0]:
            return self._arrival.grid
        grid = Grid.of(self.lanes.repeat(lengths), self.positions.shape[0])
        grid.upload(self._xp)
        return grid

    def reserve(self, tokens: Tokens, passes: int = 1) -> None:
        """Make room for that many passes of tokens of this shape. This reads the device."""
        arrival, capacity = self.arrange(tokens), self.positions.shape[1]
        used = int(self._xp.host(self._in_use(arrival)[2].sum(1)).max()) if capacity else 0
        if (needed := used + passes * arrival.grid.shape[1]) > capacity:
            self._grow(self._xp.bucket(-(-needed // self._block) * self._block))

    def _in_use(self, arrival: Arrival) -> tuple[Values, Values, Values]:
        """The slots that each row sees, that each cell sees, and that each lane uses."""
        kept = self._places < self._xp.asarray(self.lengths)[:, None]
        seen = self._xp.take(kept, arrival.rows) & arrival.is_real
        return kept, seen, seen.any(1)

    def admit(self, tokens: Tokens) -> tuple[Grid, Values, Values]:
        """Give each cell a free slot. Returns those, and the slots that each cell sees.

        Tokens that are already on a device must have had their room reserved.
        """
        xp, arrival = self._xp, self.arrange(tokens)
        grid, cells = arrival.grid, arrival.grid.shape[1]
        if isinstance(tokens.positions, np.ndarray):
            self.reserve(tokens)
        kept, seen, used = self._in_use(arrival)
        slots = xp.argsort(used)[:, :cells]
        places = xp.where(kept, self._places, UNSEEN)
        self._places = xp.scatter(
            places.reshape([-1]),
            arrival.owners * places.shape[1] + grid.collect(slots, xp.take),
            xp.take(xp.asarray(self.lengths), arrival.owners) + arrival.orders,
        ).reshape(places.shape)
        positions = grid.spread(xp.asarray(tokens.positions), xp.take)
        self.positions = xp.scatter(self.positions, slots, positions)
        return grid, slots, xp.scatter(seen, slots[:, None, :], arrival.among_new)

    def reorder(self, parents: Values) -> None:
        """Each row takes the tokens of another row of its lane, which has as many."""
        self._places = self._xp.take(self._places, parents)

    def select(self, rows: Array) -> None:
        xp, on_host = self._xp, isinstance(self.lengths, np.ndarray)
        self.lengths = self.lengths[rows] if on_host else xp.take(self.lengths, rows)
        self.lanes, self._places = self.lanes[rows], xp.take(self._places, rows)
        self._arrival = None
        busy, lanes = np.unique(self.lanes, return_inverse=True)
        if 1 - len(busy) / self.positions.shape[0] > self._most_idle:
            busy = xp.asarray(busy)
            self.lanes, self.positions = lanes, xp.take(self.positions, busy)
            for key, store in self.stores.items():
                self.stores[key] = self._take_lanes(store, busy)
            if self.memory_lengths is not None:
                self.memory_lengths = xp.take(self.memory_lengths, busy)

    def join(self, other: Self) -> None:
        """Append another cache's rows. Its lanes take the place of idle ones, where there are."""
        xp, count, new = self._xp, self.positions.shape[0], other.positions.shape[0]
        for cache in (self, other):
            cache._grow(max(self.positions.shape[1], other.positions.shape[1]))
        free = np.setdiff1d(np.arange(count + new), self.lanes)[:new]
        total = max(count, int(free[-1]) + 1)
        sources = np.arange(total)
        sources[free] = count + np.arange(new)
        for key, store in self.stores.items():
            shape = [total, *map(max, store.shape[1:], other.stores[key].shape[1:])]
            added = self._padded(other.stores[key], [new, *shape[1:]])
            self.stores[key] = self._put_lanes(self._padded(store, shape), free, added)
        self.positions = xp.take(xp.stack(self.positions, other.positions), sources)
        if self.memory_lengths is not None:
            both = xp.stack(self.memory_lengths, other.memory_lengths)
            self.memory_lengths = xp.take(both, sources)
        self.lengths = xp.stack(xp.asarray(self.lengths), xp.asarray(other.lengths))
        self.lanes = np.concatenate([self.lanes, free[other.lanes]])
        self._places, self._arrival = xp.stack(self._places, other._places), None

    def _grow(self, capacity: int) -> None:
        xp, (lanes, old) = self._xp, self.positions.shape
        for key, store in self.stores.items():
            if not key[1].startswith("memory"):
                shape = [*store.shape[:2], store.shape[2] * capacity // old, store.shape[3]]
                self.stores[key] = self._padded(store, shape)
        self.positions = xp.pad(self.positions, [lanes, capacity], 0)
        self._places = xp.pad(self._places, [self._places.shape[0], capacity], UNSEEN)

    def _padded(self, store: Tensor, shape: list[int]) -> Tensor:
        return padded_tensor(self._backend, store, shape)

    def _take_lanes(self, store: Tensor, lanes: Values) -> Tensor:
        kept = self._backend.take(store.reshape([store.shape[0], -1]), lanes)
        return kept.reshape([lanes.shape[0], *store.shape[1:]])

    def _put_lanes(self, store: Tensor, lanes: Array, new: Tensor) -> Tensor:
        table, rows = (own.reshape([own.shape[0], -1]) for own in (store, new))
        return self._backend.put(table, lanes, rows).reshape(store.shape)
