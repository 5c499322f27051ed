"""Sequences of uneven length as tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nlpkit.core.arrays import Arrays, State, Values
from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.tokens import Array, count_up


@dataclass
class Grid(State):
    """Items that are laid end to end, as a table with a line for each of their owners."""

    shape: tuple[int, int]
    padded: Values | None = None
    """[lines, columns]: each cell's item, or 0. Both are None if the items fill it in order."""
    packed: Values | None = None
    """Each item's cell."""

    @classmethod
    def of(cls, lines: Array, count: int) -> Self:
        """`lines` has each item's line, of which there are `count`. The result is on the host."""
        counts = np.bincount(lines, minlength=count)
        shape = count, int(counts.max())
        if len(lines) == count * shape[1] and (lines[1:] >= lines[:-1]).all():
            return cls(shape)
        columns = np.empty_like(lines)
        columns[np.argsort(lines, kind="stable")] = count_up(counts)
        padded = np.zeros(shape, dtype=np.int64)
        padded[lines, columns] = np.arange(len(lines))
        return cls(shape, padded, lines * shape[1] + columns)

    def upload(self, xp: Arrays, *others: Array) -> list[Values]:
        """Move the grid to the device in one copy with other arrays, and return those."""
        if self.padded is None or self.packed is None:
            return xp.upload(*others) if others else []
        self.padded, self.packed, *sent = xp.upload(self.padded, self.packed, *others)
        return sent

    def spread(self, x: Any, take: Any) -> Any:
        """[items, ...] → [lines, columns, ...]. `take` is that of arrays, or that of tensors."""
        if self.padded is None:
            return x.reshape([*self.shape, *x.shape[1:]])
        return take(x, self.padded)

    def collect(self, x: Any, take: Any) -> Any:
        """[lines, columns, ...] → [items, ...]"""
        flat = x.reshape([self.shape[0] * self.shape[1], *x.shape[2:]])
        return flat if self.packed is None else take(flat, self.packed)

    @property
    def items(self) -> Array:
        """Each cell's item, or -1, for a grid on the host."""
        if self.packed is None:
            return np.arange(self.shape[0] * self.shape[1]).reshape(self.shape)
        items = np.full(self.shape, -1)
        items.flat[self.packed] = np.arange(len(self.packed))
        return items


def padded(sequences: Sequence[Sequence[int]], width: int | None = None) -> Array:
    """A table with a row for each sequence, filled up with -1."""
    table = np.full((len(sequences), width or max(map(len, sequences))), -1, dtype=np.int64)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence)] = sequence
    return table


def padded_tensor(ops: Backend, x: Tensor, shape: Sequence[int], value: float = 0) -> Tensor:
    """Lengthen each axis at its end."""
    for axis, size in enumerate(shape):
        if missing := size - x.shape[axis]:
            room = x.new_full([*x.shape[:axis], missing, *x.shape[axis + 1 :]], value)
            x = ops.concat([x, room], axis)
    return x


def bucket_size(size: int, bits: int) -> int:
    """Round up to a number that has at most that many significant bits."""
    unit = 1 << max(0, size.bit_length() - bits)
    return -(-size // unit) * unit
