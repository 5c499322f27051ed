"""Rotary positions and grouped key-value heads, on a framework's own operations."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from nlpkit.core.arrays import Values
from nlpkit.core.backend import HeadNorms, Heads, Rotary, Tensor

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend


class Rotation:
    """The angles of a pass's tokens, which all of its layers share."""

    def __init__(self, ops: "FrameworkBackend", positions: Values, rotary: Rotary) -> None:
        xp, self._ops, self.rotary = ops.arrays, ops, rotary
        # A pair (a, b) becomes (a cos - b sin, b cos + a sin), so a's angle counts as negative.
        signed = np.stack([-rotary.frequencies, rotary.frequencies], int(rotary.interleaved))
        angles = xp.floats(xp.asarray(positions))[:, None] * xp.constant(signed.ravel())
        self.cos, self.sin = xp.cos(angles), xp.sin(angles)
        """[tokens, head width]"""
        if rotary.gain != 1:
            self.cos, self.sin = self.cos * rotary.gain, self.sin * rotary.gain

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        ops = self._ops
        cos, sin = (ops.lower(ops.arrays.tensor(x[:, None])) for x in (self.cos, self.sin))
        return cos, sin

    def apply(self, qkv: Tensor, heads: Heads, norms: HeadNorms | None) -> Tensor:
        ops, (count, width) = self._ops, self.cos.shape
        x = qkv.reshape([count, -1, width])
        if norms:
            parts = _split(qkv, heads)
            for n, weight in enumerate((norms.queries, norms.keys)):
                normal = ops.layer_norm(parts[n].reshape([-1, width]), weight, None, norms.eps)
                parts[n] = ops.lower(normal).reshape(parts[n].shape)
            x = ops.concat(parts, 1)
        turned = ops.turn(x, heads.count + heads.keys, *self._factors, self.rotary.interleaved)
        return turned.reshape([count, -1])


def _split(qkv: Tensor, heads: Heads) -> list[Tensor]:
    """The queries, keys and values, as [tokens, their heads, head width]."""
    counts = [heads.count, heads.keys, heads.keys]
    return list(qkv.reshape([qkv.shape[0], sum(counts), -1]).split(counts, 1))


def ungrouped(ops: "FrameworkBackend", qkv: Tensor, heads: Heads) -> Tensor:
    """Give each query head its own copy of its group's keys and values."""
    (queries, *shared), group = _split(qkv, heads), heads.count // heads.keys
    copies = [ops.concat([x] * group, 2).reshape(queries.shape) for x in shared]
    return ops.concat([queries, *copies], 1).reshape([qkv.shape[0], -1])
