"""Batches for prediction, limited in rows and in tokens."""

from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(
    longest_first: list[T], length: Callable[[T], int], rows: int, tokens: int
) -> Iterator[list[T]]:
    start = 0
    while start < len(longest_first):
        size = max(1, min(rows, tokens // length(longest_first[start])))
        yield longest_first[start : start + size]
        start += size
