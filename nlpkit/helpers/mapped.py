"""Weights that stay in their file, which is mapped into memory, until they are needed.

A page that has been read counts as the process's memory until it is released. It can always be
read again, even after the file has been deleted or replaced by renaming.
"""

import math
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array

BLOCK_BYTES = 4 << 20
"""How much of a weight is read before its pages are released."""


class _MappedFile(mmap.mmap):
    def __new__(cls, path: Path) -> Self:
        with path.open("rb") as file:
            self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        return self

    def __init__(self, path: Path) -> None:
        self._descriptor: int
        self._path, self._first_version = path, self._version()

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def refuse_if_overwritten(self) -> None:
        if self._version() != self._first_version:
            raise NlpkitError(
                f"{self._path} was changed while its model was in use. Load the model again. "
                "To replace a model that is in use, write a new file and rename it."
            )

    def read_rows(self, table: Array, rows: Array) -> Array:
        """Sorted rows of a table in this file. Touching one would map its neighbours too."""
        self.refuse_if_overwritten()
        if len(rows) and not 0 <= rows[0] <= rows[-1] < len(table):
            raise IndexError(f"a table has {len(table)} rows, and not {rows[0]} to {rows[-1]}")
        size, start = table.strides[0], table.ctypes.data - np.ndarray(1, "u1", self).ctypes.data
        read = [os.pread(self._descriptor, size, start + size * row) for row in rows.tolist()]
        return np.frombuffer(b"".join(read), table.dtype).reshape(-1, *table.shape[1:])


def file_bytes(path: Path) -> Array:
    """A file as read-only uint8. Windows reads it whole, as it can't replace a mapped file."""
    data = _MappedFile(path) if hasattr(mmap, "MADV_DONTNEED") else path.read_bytes()
    return np.ndarray(len(data), np.uint8, data)


@contextmanager
def reading(*arrays: Array) -> Iterator[None]:
    """Check the files that these arrays lie in, if any, and release their pages afterwards."""
    files = {id(own): own for own in map(_owner, arrays) if isinstance(own, _MappedFile)}
    for file in files.values():
        file.refuse_if_overwritten()
    yield
    for file in files.values():
        file.madvise(mmap.MADV_DONTNEED)


def _owner(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


class LazyMatrix(ABC):
    """Stands for an array in a checkpoint. It works out its rows, in float32, when asked."""

    shape: tuple[int, ...]
    dtype: Any = np.dtype(np.float32)
    """A type that holds its values exactly."""

    @abstractmethod
    def __getitem__(self, rows: slice) -> Array: ...

    @abstractmethod
    def take(self, rows: Array) -> Array: ...

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(StoredWeight([self])[:], dtype)

    def astype(self, dtype: Any) -> Array:
        return np.asarray(self, dtype)

    @property
    def T(self) -> Any:
        return np.asarray(self).T


class StoredWeight:
    """Arrays of any type, to be stacked in float32, but not yet read."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self._starts = parts, [0, *accumulate(map(len, parts))]
        self.shape = (self._starts[-1], *parts[0].shape[1:])
        self.block_rows = max(1, BLOCK_BYTES // (4 * math.prod(self.shape[1:])))
        is_alike = all(part.dtype == parts[0].dtype for part in parts)
        self.dtype = parts[0].dtype if is_alike else np.dtype(np.float32)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found, row = np.empty((stop - start, *self.shape[1:]), np.float32), start
        while row < stop:
            n = bisect_right(self._starts, row) - 1
            first = row - self._starts[n]
            block = self._parts[n][first : first + min(stop - row, self.block_rows)]
            with reading(block):
                found[row - start : row - start + len(block)] = block
            row += len(block)
        return found

    def read(self) -> Array:
        """The whole weight. It shares the memory of an array that already is just that."""
        first, *others = self._parts
        if others or isinstance(_owner(first), _MappedFile):
            return self[:]
        return np.ascontiguousarray(first, np.float32)

    def take(self, rows: Array) -> Array:
        """`self[:][rows]`, for `rows` of any shape."""
        table, *others = self._parts
        if isinstance(table, LazyMatrix) and not others:
            return table.take(rows)
        if others or not table.flags.c_contiguous:
            return np.asarray(self[:][rows])
        if isinstance(file := _owner(table), _MappedFile):
            distinct, rows = np.unique(rows, return_inverse=True)
            table = file.read_rows(table, distinct)
        return np.asarray(table[rows], np.float32)


def are_equal(a: Array, b: Array) -> bool:
    """As `np.array_equal`, a block at a time."""
    if a is b or a.shape != b.shape:
        return a is b
    left, right = StoredWeight([a]), StoredWeight([b])
    blocks = (slice(n, n + left.block_rows) for n in range(0, len(a), left.block_rows))
    return all(np.array_equal(left[rows], right[rows]) for rows in blocks)
