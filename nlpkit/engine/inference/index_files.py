"""How an index stores its vectors and its rows."""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import usearch.index

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.files import replacing


def open_vectors(path: Path) -> Any:
    try:
        # Windows can't replace a file that is mapped into memory.
        vectors = usearch.index.Index.restore(path, view=os.name != "nt")
    except (OSError, RuntimeError, ValueError):
        vectors = None
    if vectors is None:
        raise NlpkitError(f"Can't read {path}. Index the collection again.")
    return vectors


def save_vectors(vectors: Any, path: Path) -> None:
    with replacing(path) as partial:
        # usearch gives no cause for a failed write, and doesn't notice one in its last bytes.
        with suppress(RuntimeError):
            vectors.save(partial)
        written, size = partial.stat().st_size, vectors.serialized_length
        if written < size:
            raise OSError(errno.ENOSPC, f"only {written:,} of its {size:,} bytes fit")


def row_to_json(row: dict[str, Any], number: int) -> str:
    text = json.dumps(row, ensure_ascii=False, default=_plain)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise NlpkitError(
            f"Row {number} has {text[error.start]!a}, which is half of a character. Remove it."
        ) from error
    return text


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays stay numbers and lists. The rest, such as a date, becomes text."""
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value[()]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    return str(value)


def row_from_json(row: str) -> Any:
    """Format 1 let lone surrogates in, which can't be printed, so they become question marks."""
    if "\\ud" in row:
        return json.loads(json.dumps(json.loads(row), ensure_ascii=False).encode(errors="replace"))
    return json.loads(row)
