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
_LEAST_HALF = 64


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
    """If there are fewer than heads of queries. The mask then repeats for a group's heads."""
    half: int = 0
    """If the tokens before this one see none of the rest, their scores for those are skipped."""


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
        rows, longest, each = *padded.shape, heads.count // heads.keys
        if mask is not None and mask.shape[1] > 1:
            mask = mask.reshape([-1, heads.keys, each, longest, longest]).permute(0, 1, 3, 2, 4)
        elif mask is not None:
            mask = mask[:, :, :, None].expand([rows, 1, longest, each, longest])
        if mask is not None:
            mask = mask.reshape([*mask.shape[:2], longest * each, longest])
        half = longest // 2
        skips = half >= _LEAST_HALF and sees.shape[1] > 1 and not sees[:, :half, half:].any()
        return Group(padding, heads.scale, mask, key_heads=heads.keys, half=half * skips)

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
                outputs.append(self._attend_in_groups(part, group, group.key_heads, dropout))
                continue
            queries, keys, values = self._split_heads(part, group.padding, 3)
            attended = self._ops.dot_product(
                queries, keys, values, group.mask, group.scale, dropout
            )
            outputs.append(self._merge_heads(attended, group.padding))
        return self._ops.concat(outputs, axis=0) if outputs[1:] else outputs[0]

    def _attend_in_groups(self, x: Tensor, group: Group, key_heads: int, dropout: float) -> Tensor:
        """The heads of queries that share their keys count as one head, so no key is copied."""
        ops, padding, (rows, heads, longest) = self._ops, group.padding, group.padding.shape
        x = x if padding.pad is None else ops.take(x, padding.pad)
        x = x.reshape([rows, longest, heads + 2 * key_heads, -1])
        width, each = x.shape[3], heads // key_heads

        def by_key_head(x: Tensor) -> Tensor:
            x = x.reshape([rows, x.shape[1], key_heads, -1]).permute(0, 2, 1, 3)
            return x.reshape([rows, key_heads, -1, width])

        queries, keys, values = x.split([heads, key_heads, key_heads], 2)
        keys, values = by_key_head(keys), by_key_head(values)
        blocks, start = [], 0
        for own in (
            queries.split([group.half, longest - group.half], 1) if group.half else [queries]
        ):
            stop = start + own.shape[1]
            mask = (
                None if group.mask is None else group.mask[:, :, start * each : stop * each, :stop]
            )
            seen = (keys, values) if stop == longest else (keys[:, :, :stop], values[:, :, :stop])
            attended = ops.dot_product(by_key_head(own), *seen, mask, group.scale, dropout)
            blocks.append(attended.reshape([rows, key_heads, stop - start, -1]).permute(0, 2, 1, 3))
            start = stop
        merged = ops.concat(blocks, 1).reshape([rows * longest, -1])
        return merged if padding.unpad is None else ops.take(merged, padding.unpad)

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
