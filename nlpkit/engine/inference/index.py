"""A collection, embedded once and searched by its model's measure of similarity.

rows.sqlite holds the original rows and the model's identity. vectors.usearch is replaced last and
whole, so its length says how many rows count, even if an earlier addition was stopped.
"""

import errno
import json
import math
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.data.cells import has_surrogate
from nlpkit.engine.data.columns import ColumnChoice
from nlpkit.engine.data.outputs import as_json, with_count
from nlpkit.engine.data.readers import Data
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.files import LOCK, refuse_occupied, replacing, take_lock, user_path, writing
from nlpkit.engine.inference.model import Model, load, read_texts
from nlpkit.engine.models.checkpoints import weight_files
from nlpkit.engine.models.fingerprints import differing_files, digest, fingerprint
from nlpkit.engine.settings import keys

FORMAT = 2
_ROWS, _VECTORS = "rows.sqlite", "vectors.usearch"
# Up to this many numbers, comparing with every row costs less than encoding the query.
_MOST_FOR_EXACT_SEARCH = 8_000_000
_SEARCH_BREADTH = 256
_ROWS_PER_COMMIT = 5000
# For each similarity: usearch's metric, and how its distance becomes sentence-transformers' score.
_METRICS: dict[str, tuple[str, Callable[[float], float]]] = {
    "cosine": ("cos", lambda distance: 1 - distance),
    "dot": ("ip", lambda distance: 1 - distance),
    "euclidean": ("l2sq", lambda distance: -math.sqrt(max(distance, 0))),
}
# Format 1 hashed the model's facts, and didn't have these.
_LATER_FACTS = ("similarity", "query_length", "document_length", "long_texts")


class Index:
    def __init__(
        self, path: str | Path, model: str | Path | Model | None = None, **settings: Any
    ) -> None:
        """Open an index or, given a model, begin one. `settings` are passed to `load`."""
        self.path = user_path(path)
        about = self._read_description()
        if about is None and model is None:
            raise NlpkitError(f"{path} is not an index. Make one with `nlpkit index`.")
        if about is None:
            refuse_occupied(self.path, _ROWS, f"{_ROWS}-journal")
        if not isinstance(model, Model):
            stored: dict[str, Any] = about or {"settings": {}}
            given = {key: value for key, value in settings.items() if value is not None}
            model = load(model or _still_there(stored["model"]), **stored["settings"] | given)
        self.model = model
        changed = model.embedder.settings.model_dump(by_alias=True, exclude_defaults=True)
        self._about: dict[str, Any] = {
            "format": FORMAT,
            "model": model.name,
            "files": fingerprint(model.folder),
            "settings": {key: changed[key] for key in changed.keys() & _changeable(model)},
            "similarity": model.embedder.similarity,
        }
        self._opened: tuple[Any, Any] = (None, None)
        self._accepted: dict[str, Any] | None = None
        self._match_stored(about)
        if (similarity := self._about["similarity"]) not in _METRICS:
            raise NlpkitError(
                f"{model.name} compares vectors by {similarity}, and an index can rank only by "
                f"{', '.join(_METRICS)}. Choose one, such as with --set similarity=euclidean."
            )

    @staticmethod
    def exists(path: str | Path) -> bool:
        return (user_path(path) / _VECTORS).exists()

    def __len__(self) -> int:
        return len(self._vectors()) if (self.path / _VECTORS).exists() else 0

    def add(
        self,
        data: Data,
        columns: ColumnChoice = None,
        track: Callable[[Iterable[Array], int], Iterable[Array]] = lambda chunks, _: chunks,
        **reading: Any,
    ) -> int:
        """Add a file's rows, or a list of texts or dicts, all or none. Returns how many."""
        read = read_texts(data, columns, **reading).entries()
        entries = RowStore((text, as_json(row)) for (text,), row in read)
        if not entries:
            raise NlpkitError("There are no rows to index.")
        if bad := next((n for n, entry in enumerate(entries, 1) if has_surrogate(entry)), None):
            raise NlpkitError(f"Row {bad} holds half of a character. Remove it.")
        with self._writing() as database:
            self._match_stored(self._read_description())
            metric, _ = _METRICS[self._about["similarity"]]
            vectors = _vector_index()(ndim=self.model.dimension, metric=metric, dtype="f32")
            if (self.path / _VECTORS).exists():
                vectors.load(self.path / _VECTORS)
            self._write_rows(database, entries, len(vectors))
            texts = (text for text, _ in entries)
            for chunk in track(self.model.embed_chunks(texts, "document"), len(entries)):
                # Adding on several threads leaves some rows unreachable in the graph.
                vectors.add(np.arange(len(chunk)) + len(vectors), chunk, threads=1)
            _save_vectors(vectors, self.path / _VECTORS)
        return len(entries)

    def _write_rows(self, database: sqlite3.Connection, entries: Iterable[Any], first: int) -> None:
        """Write in short transactions, because searches wait for each one to end."""
        with database:
            database.execute("CREATE TABLE IF NOT EXISTS about (json)")
            database.execute(
                "CREATE TABLE IF NOT EXISTS rows (id INTEGER PRIMARY KEY, text TEXT, json)"
            )
            database.execute("DELETE FROM rows WHERE id >= ?", [first])
            database.execute("DELETE FROM about")
            database.execute("INSERT INTO about VALUES (?)", [json.dumps(self._about)])
        rows = ((n, *entry) for n, entry in enumerate(entries, first))
        while batch := list(islice(rows, _ROWS_PER_COMMIT)):
            with database:
                database.executemany("INSERT INTO rows VALUES (?, ?, ?)", batch)

    def search(self, queries: str | Iterable[str], k: int = 10) -> Any:
        """Each query's best k rows, best first. A bare string gives a bare list."""
        if isinstance(queries, str):
            return next(self.stream([queries], k))
        return list(self.stream(queries, k))

    def stream(self, queries: Iterable[Any], k: int = 10) -> Iterator[list[dict[str, Any]]]:
        if k < 1:
            raise NlpkitError(f"k is {k}, and must be at least 1.")
        vectors = self._vectors()
        k = min(k, len(vectors))
        vectors.expansion_search = max(_SEARCH_BREADTH, 2 * k)
        exact = len(vectors) * vectors.ndim <= _MOST_FOR_EXACT_SEARCH or 10 * k > len(vectors)
        with self._reading() as database:
            for chunk in self.model.embed_chunks(queries, "query"):
                found = vectors.search(chunk, k, exact=exact)
                for matches in [found] if len(chunk) == 1 else islice(found, len(chunk)):
                    yield self._hits(database, matches.to_list())

    def _hits(self, database: sqlite3.Connection, matches: list[Any]) -> list[dict[str, Any]]:
        _, score = _METRICS[self._about["similarity"]]
        hits = []
        for key, distance in matches:
            [(text, stored)] = database.execute("SELECT text, json FROM rows WHERE id = ?", [key])
            row = _row_from_json(stored)
            hits.append({"score": score(distance), "index": key, "text": text, "row": row})
        counts = self.model.characters_embedded([hit["text"] for hit in hits], "document")
        return list(map(with_count, hits, counts))

    def _vectors(self) -> Any:
        """Return the vectors, reopening their file if any process has added to the index."""
        path = self.path / _VECTORS
        try:
            status = path.stat()
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if version != self._opened[0]:
                self._match_stored(self._read_description())
                self._opened = version, _open_vectors(path)
        except OSError as error:
            raise NlpkitError(f"Can't read {path}: {error.strerror}.") from error
        return self._opened[1]

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path / _ROWS)) as database:
                yield database
        except sqlite3.Error as error:
            raise NlpkitError(f"Can't read {self.path / _ROWS}: {error}") from error

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with writing(self.path):
            busy = f"Another process is adding to {self.path}. Wait for it."
            lock = take_lock(self.path / LOCK, busy)
            try:
                with closing(sqlite3.connect(self.path / _ROWS)) as database:
                    for leftover in self.path.glob(f".{_VECTORS}.*.partial"):
                        leftover.unlink()
                    yield database
            except (sqlite3.Error, RuntimeError) as error:
                hint = " Is the disk full, or the size of a file limited?" * ("disk" in str(error))
                raise NlpkitError(f"Can't add to {self.path}: {error}.{hint}") from error
            finally:
                lock.release()

    def _read_description(self) -> dict[str, Any] | None:
        if not (self.path / _VECTORS).exists():
            return None
        with self._reading() as database:
            about = dict(json.loads(database.execute("SELECT json FROM about").fetchone()[0]))
        if about["format"] > FORMAT:
            raise NlpkitError(
                f"{self.path} has the newer format {about['format']}. Upgrade nlpkit."
            )
        return about

    def _match_stored(self, about: dict[str, Any] | None) -> None:
        """Rank as the stored index does, or refuse it if another model made it."""
        if about is None or about == self._accepted:
            return
        if about["settings"] != self._about["settings"]:
            reason = "these settings differ"
        elif about["format"] == 1:
            reason = "" if self._made_format_1(about["fingerprint"]) else "this model differs"
        else:
            files = differing_files(about["files"], self._about["files"])
            reason = files and f"this model differs in {files}"
        if reason:
            raise NlpkitError(
                f"{self.path} was made with {about['model']} (settings: {about['settings']}), and "
                f"{reason}. Use that one, or index into a new folder."
            )
        self._about["similarity"], self._accepted = about.get("similarity", "cosine"), about

    def _made_format_1(self, stored: str) -> bool:
        """Format 1's fingerprint omits the tokenizer, so also embed a few rows and compare."""
        facts = {k: v for k, v in self.model.embedder.facts.items() if k not in _LATER_FACTS}
        start = json.dumps(facts, sort_keys=True).encode()
        if digest(weight_files(self.model.folder), start) != stored:
            return False
        vectors = _open_vectors(self.path / _VECTORS)
        with self._reading() as database:
            sample = "SELECT id, text FROM rows WHERE id < ? ORDER BY length(text) LIMIT 8"
            ids, texts = zip(*database.execute(sample, [min(len(vectors), 100)]), strict=True)
        then, now = np.vstack(vectors.get(np.array(ids))), self.model.embed(texts, "document")
        distances = np.linalg.norm(now[:, None] - then, axis=-1)
        return bool(np.mean(distances.diagonal() <= 1.01 * distances.min(axis=1) + 1e-4) > 0.5)


def _still_there(name: str) -> str:
    if Path(name).is_absolute() and not Path(name).exists():
        raise NlpkitError(f"The index's model {name} has moved. Give it with --model.")
    return name


def _changeable(model: Model) -> set[str]:
    return keys(type(model.embedder.settings), changeable_only=True)


def _open_vectors(path: Path) -> Any:
    try:
        # Windows can't replace a file that is mapped into memory.
        vectors = _vector_index().restore(path, view=os.name != "nt")
    except (OSError, RuntimeError, ValueError):
        vectors = None
    if vectors is None:
        raise NlpkitError(f"Can't read {path}. Index the collection again.")
    return vectors


def _save_vectors(vectors: Any, path: Path) -> None:
    with replacing(path) as partial:
        # usearch gives no cause for a failed write, and doesn't notice one in its last bytes.
        with suppress(RuntimeError):
            vectors.save(partial)
        written, size = partial.stat().st_size, vectors.serialized_length
        if written < size:
            raise OSError(errno.ENOSPC, f"only {written:,} of its {size:,} bytes fit")


def _row_from_json(row: str) -> Any:
    """Format 1 let lone surrogates in, which can't be printed, so they become question marks."""
    if "\\ud" in row:
        return json.loads(json.dumps(json.loads(row), ensure_ascii=False).encode(errors="replace"))
    return json.loads(row)


def _vector_index() -> Any:
    """usearch makes its own OpenMP global, so it is imported after the framework has bound one."""
    import usearch.index

    return usearch.index.Index
