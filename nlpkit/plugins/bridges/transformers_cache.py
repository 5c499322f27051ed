"""Generate with transformers' own key-value cache, whose rows must all end in the same column."""

from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.bridges.bridge import ReplayCache


class KeyValueCache(ReplayCache):
    """Prompts are padded on the left. The cache is cropped to the row that has kept the least.

    A row that has kept more of its draft feeds those tokens again.
    """

    def __init__(self, backend: Backend, rows: int, counts_source: bool) -> None:
        super().__init__(rows, counts_source)
        self._backend = backend
        self._pads = np.zeros(rows, np.int64)
        self.past: Any = None
        self.memory: dict[str, Tensor] = {}
        """An encoder's states, and their mask."""

    def table(self, tokens: Tokens) -> tuple[Array, Array, int]:
        """Each cell's token, which cells are real, and the first column that isn't cached."""
        if self.past is None and self._counts_source:
            self._pads = tokens.lengths.max() - tokens.lengths
        start = 0 if self.past is None else int((self._pads + self.lengths).min())
        if start and (spare := self.past.get_seq_length() - start):
            self.past.crop(-spare)
        columns = np.arange((self._pads + tokens.lengths).max()) - self._pads[:, None]
        real = (columns >= 0) & (columns < tokens.lengths[:, None])
        return np.where(real, tokens.starts[:, None] + columns, 0), real, start

    def select(self, rows: Array) -> None:
        super().select(rows)
        self._pads, index = self._pads[rows], self._backend.tensor(rows)
        self.memory = {name: x[index] for name, x in self.memory.items()}
        if self.past is not None:
            self.past.reorder_cache(index)
