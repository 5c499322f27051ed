"""One version of an index's vectors, and the search for the nearest rows among them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nlpkit.core.errors import unknown_name
from nlpkit.core.tokens import Array
from nlpkit.engine.inference.search import files
from nlpkit.engine.inference.search.files import PASSAGE

Where: TypeAlias = Mapping[str, Any]
"""Columns, each with the value that a row must have, or a list of values of which it needs one."""
Matches: TypeAlias = list[tuple[int, float]]
"""The key and the score of each row's best passage, best first."""

# Up to this many numbers, comparing with every row costs less than encoding the query.
_MOST_FOR_EXACT_SEARCH = 8_000_000
_SEARCH_BREADTH, _WIDENING, _MATCHES_AT_ONCE, _COLUMNS_KEPT = 256, 4, 1_000_000, 8
# For each similarity: usearch's metric, and how its distance becomes sentence-transformers' score.
METRICS: dict[str, tuple[str, Callable[[float], float]]] = {
    "cosine": ("cos", lambda distance: 1 - distance),
    "dot": ("ip", lambda distance: 1 - distance),
    "euclidean": ("l2sq", lambda distance: -math.sqrt(max(distance, 0))),
}


def spellings(value: Any) -> list[str]:
    """A value as the text that is compared, so that 7, 7.0 and "7" agree. A list gives several."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [text for item in value for text in spellings(item)]
    if value is None or value != value:
        return [""]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return [str(value).lower() if isinstance(value, bool) else str(value).strip()]


class Snapshot:
    def __init__(self, folder: Path, vectors: Any, similarity: str) -> None:
        self._folder, self.vectors = folder, vectors
        _, self._score = METRICS[similarity]
        self._column = lru_cache(_COLUMNS_KEPT)(self._read_column)

    @cached_property
    def keys(self) -> Array:
        return files.keys_of(self.vectors)

    @cached_property
    def rows(self) -> Array:
        """The numbers of the rows that count."""
        return self.keys[self.keys < PASSAGE]

    def rows_with(self, column: str, values: Any) -> list[int]:
        found = self._column(column)
        return [number for text in spellings(values) for number in found.get(text, ())]

    def require_column(self, column: str) -> None:
        if len(self.rows) and not self._column(column):
            with files.reading(self._folder) as stored:
                names = {name: None for _, _, row in islice(stored.rows(), 100) for name in row}
            raise unknown_name("column", column, names)

    def keys_where(self, where: Where) -> Array:
        numbers = self.rows
        for column, values in where.items():
            self.require_column(column)
            numbers = np.intersect1d(numbers, self.rows_with(column, values))
        return self.keys[np.isin(self.keys % PASSAGE, numbers)]

    def _read_column(self, column: str) -> dict[str, list[int]]:
        found, counted = defaultdict(list), set(self.rows.tolist())
        with files.reading(self._folder) as stored:
            for number, _, row in stored.rows():
                if number in counted and column in row:
                    for text in spellings(row[column]):
                        found[text].append(number)
        return dict(found)

    def nearest(self, queries: Array, k: int, among: Array | None = None) -> list[Matches]:
        """Each query's best k rows, of those whose keys are `among`."""
        keys = self.keys if among is None else among
        if not (k := min(k, int(np.sum(keys < PASSAGE)))):
            return [[] for _ in queries]
        is_few = len(keys) * self.vectors.ndim <= _MOST_FOR_EXACT_SEARCH
        # A few rows are compared directly. The graph would have to pass too many others.
        own = np.vstack(self.vectors.get(keys)) if among is not None and is_few else None
        size = len(self.keys if own is None else own)
        found: dict[int, Matches] = {}
        count = -(-k * size // int(np.sum(keys < PASSAGE)))
        while left := [n for n in range(len(queries)) if n not in found]:
            count = min(count, size)
            for part in np.array_split(left, -(-len(left) * count // _MATCHES_AT_ONCE)):
                for n, (near, distances) in zip(
                    part, self._search(queries[part], count, own), strict=True
                ):
                    near = near if own is None else keys[near]
                    best = _best_passages(near, among if own is None else None)[:k]
                    if len(best) == k or count == size:
                        found[n] = [(int(near[i]), self._score(float(distances[i]))) for i in best]
            count *= _WIDENING
        return [found[n] for n in range(len(queries))]

    def _search(self, queries: Array, count: int, own: Array | None) -> list[tuple[Array, Array]]:
        vectors, library = self.vectors, files.usearch()
        if not len(queries):
            return []
        if own is None:
            vectors.expansion_search = max(_SEARCH_BREADTH, 2 * count)
            is_few = len(vectors) * vectors.ndim <= _MOST_FOR_EXACT_SEARCH
            found = vectors.search(queries, count, exact=is_few or 10 * count > len(vectors))
        else:
            found = library.search(own, queries, count, vectors.metric_kind, exact=True)
        each = [found] if len(queries) == 1 else islice(found, len(queries))
        return [(matches.keys.astype(np.int64), matches.distances) for matches in each]


def _best_passages(keys: Array, among: Array | None) -> Array:
    """The places at which each row first appears in a ranking of passages."""
    places = np.sort(np.unique(keys % PASSAGE, return_index=True)[1])
    return places if among is None else places[np.isin(keys[places], among)]
