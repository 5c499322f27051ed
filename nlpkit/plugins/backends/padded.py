"""Attention on a framework's own operations, which need rows of equal length."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from nlpkit.core.backend import Heads, Tensor
from nlpkit.core.tokens import Array, Tokens, grid
from nlpkit.plugins.backends.attention import Attention, offset_buckets

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

# A group ends when padding it further would waste this many attention scores.
_CELLS_WORTH_A_GROUP = {"cpu": 8_000, "gpu": 1_000_000}


@dataclass(frozen=True)
class Padding:
    """How packed tokens become [rows, heads, longest, head width], and back."""

    tokens: int
    shape: tuple[int, int, int]
    pad: Any
    unpad: Any


@dataclass(frozen=True)
class Group:
    """Rows that are padded together, for attention alone."""

    padding: Padding
    scale: float
    mask: Tensor | None
    """Added to the scores: [rows, 1 or heads, 1 or longest, keys]."""
    memory: Padding | None = None
    key_heads: int | None = None
    """If there are fewer than heads of queries. The mask then repeats for each head of a group."""


class PaddedAttention(Attention):
    """Pads rows of similar length together. On a GPU, only a plugin's own backbone needs this."""

    groups_heads = True

    def __init__(self, ops: "FrameworkBackend") -> None:
        self._ops = ops

    def _padding(self, padded: Array, packed: Array, heads: int, parts: int) -> Padding:
        """`padded` is the token in each [row, column] cell, and `packed` each token's cell."""
        shape, xp = (padded.shape[0], heads, padded.shape[1]), self._ops.arrays
        if np.array_equal(packed, np.arange(padded.size)):
            return Padding(len(packed), shape, None, None)
        return Padding(len(packed), shape, *map(xp.tensor, xp.upload(padded.ravel(), packed)))

    def _split_heads(self, x: Tensor, padding: Padding, parts: int) -> list[Tensor]:
        """[tokens, parts * width] → `parts` of [rows, heads, longest, head width]."""
        rows, heads, longest = padding.shape
        x = x if padding.pad is None else self._ops.take(x, padding.pad)
        x = x.reshape([rows, longest, parts, heads, -1])
        return [part.permute(0, 2, 1, 3) for part in x.unbind(2)]

    def _split_groups(self, x: Tensor, padding: Padding, key_heads: int) -> list[Tensor]:
        """A group's heads of queries are laid end to end, as one head, so no key is copied."""
        rows, heads, longest = padding.shape
        x = x if padding.pad is None else self._ops.take(x, padding.pad)
        parts = x.reshape([rows, longest, heads + 2 * key_heads, -1]).split(
            [heads, key_heads, key_heads], 2
        )
        return [
            part.permute(0, 2, 1, 3).reshape([rows, key_heads, -1, part.shape[3]]) for part in parts
        ]

    def _merge_heads(self, x: Tensor, padding: Padding) -> Tensor:
        x = x.permute(0, 2, 1, 3).reshape([x.shape[0] * x.shape[2], -1])
        return x if padding.unpad is None else self._ops.take(x, padding.unpad)

    def plan(self, tokens: Tokens, heads: Heads, cache: None) -> Any:
        bounds = _group_bounds(tokens.lengths.tolist(), _CELLS_WORTH_A_GROUP[self._ops.device])
        return [self._group(tokens.rows(*pair), heads) for pair in pairwise(bounds)]

    def _group(self, tokens: Tokens, heads: Heads) -> Group:
        padded, real = grid(tokens.starts, tokens.lengths)
        sees = real[:, None, :] if tokens.are_bidirectional else tokens.visibility()
        positions = tokens.positions[padded]
        if heads.window is not None:
            near = heads.within_window(positions[:, :, None], positions[:, None, :])
            sees = sees & (near | ~real[:, :, None])
        longest = positions[[tokens.lengths.argmax()]]
        if (positions == longest)[real].all():
            positions = longest
        mask = self._biased(self._mask(sees, heads, padded.shape[1]), heads, positions, positions)
        padding = self._padding(padded, np.flatnonzero(real), heads.count, 3)
        if heads.keys == heads.count or not self.groups_heads:
            return Group(padding, heads.scale, mask)
        longest = padded.shape[1]
        if mask is not None and heads.bias is not None:
            mask = mask.expand([-1, -1, longest, -1]).reshape(
                [mask.shape[0], heads.keys, -1, longest]
            )
        elif mask is not None and mask.shape[2] > 1:
            mask = self._ops.concat([mask] * (heads.count // heads.keys), 2)
        return Group(padding, heads.scale, mask, key_heads=heads.keys)

    def _mask(self, sees: Array, heads: Heads, queries: int) -> Tensor | None:
        """`sees` is [rows, 1 or queries, keys]."""
        if sees.all():
            return None
        mask = np.where(sees[:, None], np.float32(0), np.float32(-np.inf))
        return self._ops.lower(self._ops.tensor(mask))

    def _biased(self, mask: Tensor | None, heads: Heads, queries: Array, keys: Array) -> Tensor:
        """`queries` and `keys` are their positions, as [rows or 1, count]."""
        if heads.bias is None or heads.bucket is None:
            return mask
        least, buckets = offset_buckets(heads.bucket, queries, keys)
        cells = buckets[keys[:, None, :] - queries[:, :, None] - least] * heads.count
        cells = cells[:, None] + np.arange(heads.count).reshape(-1, 1, 1)
        bias = self._ops.take(heads.bias.reshape([-1, 1]), cells).reshape(cells.shape)
        return self._ops.lower(bias) if mask is None else mask + self._ops.lower(bias)

    def attend(self, qkv: Tensor, layout: Any, layer: int, dropout: float) -> Tensor:
        parts = qkv.split([group.padding.tokens for group in layout]) if layout[1:] else [qkv]
        outputs = []
        for part, group in zip(parts, layout, strict=True):
            if group.key_heads:
                queries, keys, values = self._split_groups(part, group.padding, group.key_heads)
            else:
                queries, keys, values = self._split_heads(part, group.padding, 3)
            attended = self._ops.dot_product(
                queries, keys, values, group.mask, group.scale, dropout
            )
            attended = attended.reshape([*group.padding.shape, -1])
            outputs.append(self._merge_heads(attended, group.padding))
        return self._ops.concat(outputs, axis=0) if outputs[1:] else outputs[0]

    def plan_cross(
        self, lengths: Array, memory_lengths: Array | None, heads: Heads, cache: None
    ) -> Group:
        assert memory_lengths is not None
        padded, real = grid(np.cumsum(memory_lengths) - memory_lengths, memory_lengths)
        memory = self._padding(padded, np.flatnonzero(real), heads.count, 2)
        mask = self._mask(real[:, None, :], heads, 1)
        padded, real = grid(np.cumsum(lengths) - lengths, lengths)
        padding = self._padding(padded, np.flatnonzero(real), heads.count, 1)
        return Group(padding, heads.scale, mask, memory)

    def attend_cross(
        self, queries: Tensor, memory: Tensor | None, layout: Group, layer: int, dropout: float
    ) -> Tensor:
        assert layout.memory is not None
        [queries] = self._split_heads(queries, layout.padding, 1)
        keys, values = self._split_heads(memory, layout.memory, 2)
        attended = self._ops.dot_product(queries, keys, values, layout.mask, layout.scale, dropout)
        return self._merge_heads(attended, layout.padding)


def _group_bounds(lengths: list[int], tolerance: int) -> list[int]:
    """Split the rows into groups that each waste at most `tolerance` scores on padding."""
    bounds, longest, needed = [0], 0, 0
    for row, length in enumerate(lengths):
        longest, needed = max(longest, length), needed + length**2
        if (row + 1 - bounds[-1]) * longest**2 - needed > tolerance:
            bounds.append(row)
            longest, needed = length, length**2
    return [*bounds, len(lengths)]
