"""Attention on a GPU's fused kernels, for a batch that `packing` has described."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from nlpkit.core.backend import Heads, Tensor
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backends.attention import HIDDEN, Attending, Plan
from nlpkit.plugins.backends.gpu.packing import FILLER, Shape

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend


class Spans(NamedTuple):
    """Sequences that lie end to end, as flash attention takes them."""

    bounds: Tensor
    """In int32: 0, and then where each sequence ends."""
    longest: int


class PackedStack:
    """A stack's arrays, on the device. They have one value for each cell."""

    def __init__(self, ops: "FrameworkBackend", shape: Shape, arrays: dict[str, Tensor]) -> None:
        self._ops, self.shape, self._arrays = ops, shape, arrays

    @property
    def tokens(self) -> Tokens:
        """For `embed`, which reads neither the visibility nor the lengths."""
        names = ("ids", "positions", "segments", "tasks", "levels", "reaches", "lengths")
        return Tokens(*map(self._arrays.get, names))  # type: ignore[arg-type]

    @cached_property
    def spans(self) -> Spans:
        bounds = self._ops.cast(self._arrays["bounds"], self._ops.framework.int32)
        return Spans(bounds, self.shape.longest)

    def as_queries(self, name: str) -> Tensor:
        return self._arrays[name].reshape([self.shape.rows, -1, 1])

    def as_keys(self, name: str) -> Tensor:
        return self._arrays[name].reshape([self.shape.rows, 1, -1])

    def plan(self, heads: Heads) -> Plan:
        ops, mask = self._ops, None
        if self.shape.rows:
            columns = ops.arrays.arange(self.shape.longest)
            queries, keys = columns[None, :, None], columns[None, None, :]
            sees = (self.as_keys("levels") <= self.as_queries("reaches")) | (keys == queries)
            if heads.window is not None:
                sees = sees & heads.within_window(
                    self.as_queries("positions"), self.as_keys("positions")
                )
            mask = self._mask(sees & (self.as_keys("owners") == self.as_queries("owners")))
            if "buckets" in self._arrays:
                if not self.shape.counts_up:
                    queries, keys = self.as_queries("positions"), self.as_keys("positions")
                by_offset = ops.take(heads.bias, self._arrays["buckets"])
                bias = ops.lower(ops.take(by_offset, keys - queries + by_offset.shape[0] // 2))
                mask = mask + bias.permute(0, 3, 1, 2).contiguous()
        return Plan(
            FusedAttention(ops), _Layout(heads, self, self, mask, self.shape.is_causal), heads
        )

    def plan_cross(self, memory: "PackedStack", heads: Heads) -> Plan:
        mask = None
        if self.shape.rows:  # A row may have filler here and none in its memory.
            owners = self.as_queries("owners")
            mask = self._mask((memory.as_keys("owners") == owners) | (owners == FILLER))
        return Plan(FusedAttention(self._ops), _Layout(heads, self, memory, mask, False), heads)

    def _mask(self, sees: Tensor) -> Tensor:
        return self._ops.arrays.where(sees[:, None], self._ops.mixed.zero, HIDDEN)


def unpack(
    ops: "FrameworkBackend", shapes: tuple[Shape, ...], numbers: Tensor
) -> Iterator[PackedStack]:
    start = 0
    for shape in shapes:
        arrays = {name: numbers[start : (start := start + size)] for name, size in shape.sizes}
        yield PackedStack(ops, shape, arrays)


@dataclass(frozen=True)
class _Layout:
    heads: Heads
    queries: PackedStack
    keys: PackedStack
    mask: Tensor | None
    is_causal: bool


class FusedAttention(Attending):
    def __init__(self, ops: "FrameworkBackend") -> None:
        self._ops = ops

    def attend(self, qkv: Tensor, layout: _Layout, layer: int, dropout: float) -> Tensor:
        return self._attend(_split_heads(qkv, layout.heads, 3), layout, dropout)

    def attend_cross(
        self, queries: Tensor, memory: Tensor | None, layout: _Layout, layer: int, dropout: float
    ) -> Tensor:
        queries = queries.reshape([queries.shape[0], layout.heads.count, -1])
        return self._attend([queries, *_split_heads(memory, layout.heads, 2)], layout, dropout)

    def _attend(self, parts: list[Tensor], layout: _Layout, dropout: float) -> Tensor:
        """`parts` are the queries, keys and values, as [cells, heads, head width]."""
        ops, rows, scale = self._ops, layout.queries.shape.rows, layout.heads.scale
        if rows:
            q, k, v = (x.reshape([rows, -1, *x.shape[1:]]).permute(0, 2, 1, 3) for x in parts)
            attended = ops.dot_product(q, k, v, layout.mask, scale, dropout).permute(0, 2, 1, 3)
        else:
            spans = layout.queries.spans, layout.keys.spans
            attended = ops.flash_attention(parts, *spans, scale, dropout, layout.is_causal)
        return attended.reshape([parts[0].shape[0], -1])


def _split_heads(x: Tensor, heads: Heads, parts: int) -> list[Tensor]:
    return list(x.reshape([x.shape[0], parts, heads.count, -1]).unbind(1))
