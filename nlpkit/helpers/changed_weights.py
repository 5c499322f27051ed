"""A stored matrix with an adapter's changes, which are worked out a block of rows at a time."""

from abc import abstractmethod
from typing import Any

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.helpers.mapped import LazyMatrix, StoredWeight

NEW = -1
"""The source of a row that the stored table doesn't have."""
# An adapter's checkpoint has these after a layer's name, as peft's has.
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
# nlpkit's also has the factor on `up @ down`. For a new vocabulary it has each id's old id or NEW,
# and after a table's name its new rows.
SCALE, SOURCES, NEW_ROWS = "lora.scale", "vocabulary.sources", ".new_rows"


class _Changed(LazyMatrix):
    def __init__(self, base: Any) -> None:
        self._stored = base if isinstance(base, StoredWeight) else StoredWeight([base])
        self.shape = self._stored.shape

    def __getitem__(self, rows: slice) -> Array:
        return self._rows(rows)

    def take(self, rows: Array) -> Array:
        return self._rows(rows.ravel()).reshape(*rows.shape, -1)

    @abstractmethod
    def _rows(self, rows: slice | Array) -> Array: ...


class LowRankSum(_Changed):
    """base + up @ down"""

    def __init__(self, base: Any, up: Array, down: Array) -> None:
        super().__init__(base)
        self._base, self._up, self._down = base, up, down

    def _rows(self, rows: slice | Array) -> Array:
        found = self._stored[rows] if isinstance(rows, slice) else self._stored.take(rows)
        found += self._up[rows] @ self._down
        return found

    @property
    def T(self) -> Any:
        return LowRankSum(self._base.T, self._down.T, self._up.T)


class NewVocabulary(_Changed):
    """Row i is the base's row `sources[i]`. The NEW ones are `new_rows` in order, or else zeros."""

    def __init__(self, base: Any, sources: Array, new_rows: Array | None = None) -> None:
        super().__init__(base)
        self.shape = (len(sources), *self.shape[1:])
        self._sources, self._new_rows = sources, new_rows
        self._slots = np.cumsum(sources == NEW) - 1
        if new_rows is None:
            self.dtype = self._stored.dtype

    def _rows(self, rows: slice | Array) -> Array:
        sources = self._sources[rows]
        found, is_new = self._stored.take(sources.clip(0)), sources == NEW
        found[is_new] = 0 if self._new_rows is None else self._new_rows[self._slots[rows][is_new]]
        return found
