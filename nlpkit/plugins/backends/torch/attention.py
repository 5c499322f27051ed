"""The attention strategies on torch: padded on a CPU, and fused or flex on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from nlpkit.core.backend import Backend, Heads, Tensor
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.backends.cache import LaneCache
from nlpkit.plugins.backends.padded import Group, PaddedAttention, Padding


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


class FusedAttention(TorchAttention):
    def _dot_product(
        self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, dropout: float
    ) -> Tensor:
        return functional.scaled_dot_product_attention(
            queries, keys, values, group.mask, dropout, scale=group.scale
        )


class FlexAttention(FusedAttention):
    """Attends with no padding. With a cache, a position bias or dropout, it pads as usual."""

    def plan(self, tokens: Tokens, heads: Heads, cache: LaneCache | None) -> Any:
        padded = partial(super().plan, tokens, heads, cache)
        if cache is None and heads.bias is None:
            return _FlexLayout(self._ops, tokens, heads, padded)
        return padded()

    def attend(self, qkv: Tensor, layout: Any, layer: int, dropout: float) -> Tensor:
        if isinstance(layout, _FlexLayout):
            if not dropout:
                return layout.attend(qkv)
            layout = layout.padded
        return super().attend(qkv, layout, layer, dropout)


@dataclass
class _FlexLayout:
    """Attention straight over the packed tokens, skipping the blocks that no query sees."""

    ops: Backend
    tokens: Tokens
    heads: Heads
    plan_padded: Callable[[], Any]

    @cached_property
    def padded(self) -> Any:
        """The padded layout, for dropout, which flex attention lacks."""
        return self.plan_padded()

    @cached_property
    def _blocks(self) -> Any:
        tokens, count = self.tokens, len(self.tokens.ids)
        arrays = tokens.owners, tokens.levels, tokens.reaches
        owners, levels, reaches = map(self.ops.tensor, arrays)

        def sees(_batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (owners[i] == owners[j]) & ((levels[j] <= reaches[i]) | (i == j))

        make_blocks, _ = _flex(owners.is_cuda)
        return make_blocks(sees, None, None, count, count, device=owners.device)

    def attend(self, qkv: Tensor) -> Tensor:
        parts = qkv.view(1, len(qkv), 3, self.heads.count, -1).permute(2, 0, 3, 1, 4)
        attended = _flex(qkv.is_cuda)[1](*parts, block_mask=self._blocks, scale=self.heads.scale)
        return attended[0].transpose(0, 1).reshape(len(qkv), -1)


@cache
def _flex(compiled: bool) -> tuple[Any, Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # slow

    wrap: Any = partial(torch.compile, dynamic=True) if compiled else lambda function: function
    return wrap(create_block_mask), wrap(flex_attention)
