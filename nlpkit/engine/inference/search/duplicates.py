"""Group the rows that say nearly the same."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.data.columns import ColumnChoice
from nlpkit.engine.data.readers import Data
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.inference.model import Model, load, read_texts

THRESHOLD = 0.95
# Rows are compared a tile at a time, so memory holds the vectors and never all the pairs.
_ROWS_AT_ONCE = 1024
_ROUNDING = 1e-5


def duplicates(
    model: str | Path | Model,
    data: Data,
    columns: ColumnChoice = None,
    threshold: float = THRESHOLD,
    track: Callable[[Iterable[Any], int], Iterable[Any]] = lambda chunks, _: chunks,
    **reading: Any,
) -> list[list[dict[str, Any]]]:
    """Groups of two or more rows. Each row's cosine with its group's first is at least `threshold`.

    A row is given as a search's hit is, with that cosine as its `score`.
    """
    if not 0 < threshold <= 1:
        raise NlpkitError(f"The threshold is {threshold}. It is a cosine, above 0 and at most 1.")
    entries = RowStore(
        (text, row) for (text,), row in read_texts(data, columns, **reading).entries()
    )
    loaded = model if isinstance(model, Model) else load(model)

    def member(number: int, score: float) -> dict[str, Any]:
        text, row = entries[number]
        return {"score": score, "index": number, "text": text, "row": row}

    groups: dict[int, list[dict[str, Any]]] = {}
    blocks = track(_unit_vectors(loaded, entries), len(entries))
    for number, first, score in repeats(blocks, threshold - _ROUNDING):
        groups.setdefault(first, [member(first, 1.0)]).append(member(number, min(score, 1.0)))
    return [groups[first] for first in sorted(groups)]


def repeats(blocks: Iterable[Array], threshold: float) -> Iterator[tuple[int, int, float]]:
    """Each row that repeats an earlier one, with that row and their cosine.

    Only rows that repeat none are compared with, so a chain of small changes isn't one group.
    """
    firsts: list[tuple[Array, Array]] = []
    start = 0
    for block in blocks:
        best, nearest = np.full(len(block), -np.inf), np.zeros(len(block), int)
        for numbers, vectors in firsts:
            cosines = block @ vectors.T
            nearest = np.where(cosines.max(axis=1) > best, numbers[cosines.argmax(axis=1)], nearest)
            best = np.maximum(best, cosines.max(axis=1))
        kept = []
        for n, within in enumerate(block @ block.T):
            if best[n] >= threshold:
                yield start + n, int(nearest[n]), float(best[n])
                continue
            kept.append(n)
            nearest, best = np.where(within > best, start + n, nearest), np.maximum(best, within)
        if kept:
            firsts.append((start + np.array(kept), block[kept]))
        start += len(block)


def _unit_vectors(model: Model, entries: Sequence[tuple[str, Any]]) -> Iterator[Array]:
    """A long text is the mean of its passages, so that two with the same start stay apart."""
    for start in range(0, len(entries), _ROWS_AT_ONCE):
        texts = [text for text, _ in entries[start : start + _ROWS_AT_ONCE]]
        spans, vectors = model.embed_passages(texts)
        sums = np.add.reduceat(vectors, np.cumsum([0, *map(len, spans[:-1])]))
        yield sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12)
