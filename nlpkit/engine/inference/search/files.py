"""An index's two files.

rows.sqlite holds the original rows and the model's identity. vectors.usearch is replaced whole, and
that is the moment at which a change happens: a row counts exactly if its vectors are in that file.
So new rows are written before it, and old ones are erased after it.

A vector's key is its row's number, plus `PASSAGE` for each passage that comes before it in the row.
"""

import errno
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.files import LOCK, replacing, take_lock, writing

ROWS, VECTORS = "rows.sqlite", "vectors.usearch"
PASSAGE = 1 << 40
# Readers and the writer wait for each other's statements, so each is kept short.
_ROWS_AT_ONCE = 5000
_TABLES = (
    "about (json)",
    "rows (id INTEGER PRIMARY KEY, text TEXT, json)",
    "passages (row INTEGER, number INTEGER, start INTEGER, end INTEGER, PRIMARY KEY (row, number))",
)


class RowFile:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def about(self) -> dict[str, Any]:
        return dict(json.loads(self._database.execute("SELECT json FROM about").fetchone()[0]))

    def describe(self, about: dict[str, Any]) -> None:
        with self._database as database:
            for table in _TABLES:
                database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            database.execute("DELETE FROM about")
            database.execute("INSERT INTO about VALUES (?)", [json.dumps(about)])

    def row(self, number: int) -> tuple[str, Any] | None:
        found = self._database.execute("SELECT text, json FROM rows WHERE id = ?", [number])
        return next(((text, _from_json(row)) for text, row in found.fetchall()), None)

    def span(self, key: int) -> tuple[int, int] | None:
        """Where a passage lies in its row's text. A row of one passage has no span."""
        query = "SELECT start, end FROM passages WHERE number = ? AND row = ?"
        return next(iter(self._database.execute(query, divmod(key, PASSAGE)).fetchall()), None)

    def rows(self) -> Iterator[tuple[int, str, Any]]:
        """Each row's number, text and columns, including any that a stopped change left behind."""
        query, last = "SELECT id, text, json FROM rows WHERE id > ? ORDER BY id LIMIT ?", -1
        while page := self._database.execute(query, [last, _ROWS_AT_ONCE]).fetchall():
            yield from ((number, text, _from_json(row)) for number, text, row in page)
            last = page[-1][0]

    def add_rows(self, rows: Iterable[tuple[int, str, str]]) -> None:
        self._change("INSERT INTO rows VALUES (?, ?, ?)", rows)

    def add_spans(self, spans: Iterable[tuple[int, int, int, int]]) -> None:
        self._change("INSERT OR REPLACE INTO passages VALUES (?, ?, ?, ?)", spans)

    def keep_only(self, numbers: Array) -> None:
        stored = np.fromiter((n for (n,) in self._database.execute("SELECT id FROM rows")), int)
        others = np.setdiff1d(stored, numbers)[:, None].tolist()
        self._change("DELETE FROM passages WHERE row = ?", others)
        self._change("DELETE FROM rows WHERE id = ?", others)

    def _change(self, statement: str, values: Iterable[Any]) -> None:
        values = iter(values)
        while batch := list(islice(values, _ROWS_AT_ONCE)):
            with self._database as database:
                database.executemany(statement, batch)


@contextmanager
def reading(folder: Path) -> Iterator[RowFile]:
    try:
        with closing(sqlite3.connect(folder / ROWS)) as database:
            yield RowFile(database)
    except sqlite3.Error as error:
        raise NlpkitError(f"Can't read {folder / ROWS}: {error}") from error


@contextmanager
def changing(folder: Path) -> Iterator[RowFile]:
    with writing(folder):
        lock = take_lock(folder / LOCK, f"Another process is changing {folder}. Wait for it.")
        try:
            with closing(sqlite3.connect(folder / ROWS)) as database:
                database.execute("PRAGMA secure_delete = ON")
                for leftover in folder.glob(f".{VECTORS}.*.partial"):
                    leftover.unlink()
                yield RowFile(database)
        except (sqlite3.Error, RuntimeError) as error:
            hint = " Is the disk full, or the size of a file limited?" * ("disk" in str(error))
            raise NlpkitError(f"Can't change {folder}: {error}.{hint}") from error
        finally:
            lock.release()


def keys_of(vectors: Any) -> Array:
    return np.asarray(vectors.keys, np.int64) if len(vectors) else np.zeros(0, np.int64)


def open_vectors(path: Path, to_change: bool = False) -> Any:
    try:
        # Windows can't replace a file that is mapped into memory.
        vectors = usearch().Index.restore(path, view=os.name != "nt" and not to_change)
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


def usearch() -> Any:
    """usearch makes its own OpenMP global, so it is imported after the framework has bound one."""
    import usearch.index

    return usearch.index


def _from_json(row: str) -> Any:
    """Format 1 let lone surrogates in, which can't be printed, so they become question marks."""
    if "\\ud" in row:
        return json.loads(json.dumps(json.loads(row), ensure_ascii=False).encode(errors="replace"))
    return json.loads(row)
