"""Rows of plain values from lists, arrays, DataFrames and datasets, without importing pandas."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError


def iterate_rows(data: Any) -> Iterator[Any]:
    """Yield each row as a single value, a list or a dict. Rows are converted as they are needed."""
    if isinstance(data, bytes | bytearray | memoryview):
        raise NlpkitError("Give text, not bytes. Decode them first.")
    if isinstance(data, Mapping):
        raise NlpkitError(
            "Give a list of rows, because a dict would be read as its keys. Put a single row in a "
            "list, make a DataFrame of columns, or choose one split of a dataset."
        )
    if hasattr(data, "itertuples"):  # pandas
        return _frame_rows(data)
    if hasattr(data, "iter_rows"):  # Polars
        data = data.iter_rows(named=True)
    elif hasattr(data, "to_pylist"):  # Arrow
        data = data.to_pylist()
    elif isinstance(getattr(data, "features", None), Mapping):  # Hugging Face
        return _dataset_rows(data)
    try:
        return map(plain, iter(data))
    except TypeError as error:
        raise NlpkitError(f"Give a list of rows, not {data!r:.60}.") from error


def plain(value: Any) -> Any:
    """Convert a value from the types of NumPy, pandas or a framework to Python's own."""
    if type(value) in (str, int, float) or value is None:
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {plain(name): plain(item) for name, item in value.items()}
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, np.void) and value.dtype.names:
        return {name: plain(value[name]) for name in value.dtype.names}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        value = value.astype(str)  # tolist would give a count of nanoseconds
    if isinstance(value, np.longdouble):  # its tolist gives itself
        return float(value)
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def _frame_rows(frame: Any) -> Iterator[Any]:
    names = plain(list(frame.columns))
    if repeated := [name for name in names if names.count(name) > 1]:
        raise NlpkitError(f"The DataFrame has several columns named {repeated[0]!r}. Rename them.")
    is_named = not all(isinstance(name, int) for name in names)
    for row in frame.itertuples(index=False, name=None):
        # pandas marks an empty cell with NaN.
        cells = [None if isinstance(c, float) and math.isnan(c) else c for c in plain(row)]
        yield dict(zip(map(str, names), cells, strict=True)) if is_named else cells


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    """A dataset stores a sequence of tags as ids, and their names in its features."""
    inner: dict[str, Any] = {
        name: getattr(feature, "feature", None) for name, feature in dataset.features.items()
    }
    tags = {name: feature.names for name, feature in inner.items() if hasattr(feature, "names")}
    rows: Iterable[dict[str, Any]] = map(plain, dataset)
    for row in rows:
        for name in tags.keys() & row.keys():
            row[name] = [tags[name][n] if n >= 0 else n for n in row[name] or ()]
        yield row
