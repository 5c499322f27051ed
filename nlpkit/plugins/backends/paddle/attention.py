"""The attention strategy on Paddle's CPU build."""

import numpy as np

from nlpkit.core.backend import Heads, Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.padded import PaddedAttention, Padding
from nlpkit.plugins.backends.paddle.importing import paddle

_embedding = paddle.nn.functional.embedding


class PaddleAttention(PaddedAttention):
    """Paddle's transpose is slow on a CPU, so one lookup both pads and moves the heads."""

    groups_heads = False

    def _padding(self, padded: Array, packed: Array, heads: int, parts: int) -> Padding:
        rows, longest = padded.shape
        stripes = np.arange(parts * heads).reshape(parts, 1, heads, 1)
        pad = [self._ops.tensor(cells) for cells in padded[:, None, :] * parts * heads + stripes]
        row, column = np.divmod(packed[:, None], longest)
        unpad = self._ops.tensor((row * heads + np.arange(heads)) * longest + column)
        return Padding(len(packed), (rows, heads, longest), pad, unpad)

    def _split_heads(self, x: Tensor, padding: Padding, parts: int) -> list[Tensor]:
        table = x.reshape([padding.tokens * parts * padding.shape[1], -1])
        return [_embedding(cells, table) for cells in padding.pad]

    def _merge_heads(self, x: Tensor, padding: Padding) -> Tensor:
        merged = _embedding(padding.unpad, x.reshape([-1, x.shape[3]]))
        return merged.reshape([padding.tokens, -1])

    def _mask(self, sees: Array, heads: Heads, queries: int) -> Tensor | None:
        mask = super()._mask(sees, heads, queries)
        if mask is None:
            return mask
        # Broadcasting in each layer costs more than the attention's matmuls.
        return mask.expand([len(sees), heads.count, queries, sees.shape[2]])
