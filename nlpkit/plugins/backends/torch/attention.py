"""The attention strategy on torch."""

import numpy as np

from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.padded import PaddedAttention, Padding


class TorchAttention(PaddedAttention):
    def _padding(self, padded: Array, packed: Array, heads: int, parts: int) -> Padding:
        shape = (padded.shape[0], heads, padded.shape[1])
        if np.array_equal(packed, np.arange(padded.size)):
            return Padding(len(packed), shape, None, None)
        return Padding(len(packed), shape, *map(self._ops.tensor, (padded.ravel(), packed)))

    def _split_heads(self, x: Tensor, padding: Padding, parts: int) -> list[Tensor]:
        rows, heads, longest = padding.shape
        x = x if padding.pad is None else x.index_select(0, padding.pad)
        return [part.transpose(1, 2) for part in x.view(rows, longest, parts, heads, -1).unbind(2)]

    def _merge_heads(self, x: Tensor, padding: Padding) -> Tensor:
        x = x.transpose(1, 2).reshape(x.shape[0] * x.shape[2], -1)
        return x if padding.unpad is None else x.index_select(0, padding.unpad)
