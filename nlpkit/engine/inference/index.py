"""A collection, embedded once and searched by its model's measure of similarity.

rows.sqlite holds the original rows and the model's identity. vectors.usearch is replaced last and
whole, so its length says how many rows count, even if an earlier addition was stopped.
"""

import json
import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import usearch.index

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.data.columns import ColumnChoice
from nlpkit.engine.data.readers import Data, input_dataset
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.files import LOCK, refuse_occupied, user_path, writing
from nlpkit.engine.inference.index_files import (
    open_vectors,
    row_from_json,
    row_to_json,
    save_vectors,
)
from nlpkit.engine.inference.model import TEXT, Model, load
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
        self._adopt(about)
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
        read = input_dataset(data, [TEXT], [], columns, **reading).entries()
        entries = RowStore((text, row_to_json(row, n)) for n, ((text,), row) in enumerate(read, 1))
        if not entries:
            raise NlpkitError("There are no rows to index.")
        with self._writing() as database:
            self._adopt(self._read_description())
            metric, _ = _METRICS[self._about["similarity"]]
            vectors = usearch.index.Index(ndim=self.model.dimension, metric=metric, dtype="f32")
            if (self.path / _VECTORS).exists():
                vectors.load(self.path / _VECTORS)
            self._write_rows(database, entries, len(vectors))
            texts = (text for text, _ in entries)
            for chunk in track(self.model.embed_chunks(texts, "document"), len(entries)):
                # Adding on several threads leaves some rows unreachable in the graph.
                vectors.add(np.arange(len(chunk)) + len(vectors), chunk, threads=1)
            save_vectors(vectors, self.path / _VECTORS)
        return len(entries)

    def _write_rows(self, database: sqlite3.Connection, entries: Iterable[Any], first: int) -> None:
        """In short transactions, as each one keeps searches waiting."""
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
            text, row = database.execute(
                "SELECT text, json FROM rows WHERE id = ?", [key]
            ).fetchone()
            hits.append(
                {"score": score(distance), "index": key, "text": text, "row": row_from_json(row)}
            )
        counts = self.model.characters_embedded([hit["text"] for hit in hits], "document")
        return [
            hit if count is None else hit | {"characters_read": count}
            for hit, count in zip(hits, counts, strict=True)
        ]

    def _vectors(self) -> Any:
        """They are opened again whenever an addition, by any process, has replaced their file."""
        path = self.path / _VECTORS
        try:
            status = path.stat()
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if version != self._opened[0]:
                self._adopt(self._read_description())
                self._opened = version, open_vectors(path)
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
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK, timeout=0)
            try:
                with lock, closing(sqlite3.connect(self.path / _ROWS)) as database:
                    for leftover in self.path.glob(f".{_VECTORS}.*.partial"):
                        leftover.unlink()
                    yield database
            except filelock.Timeout as error:
                raise NlpkitError(
                    f"Another process is adding to {self.path}. Wait for it."
                ) from error
            except (sqlite3.Error, RuntimeError) as error:
                mend = " Is the disk full, or the size of a file limited?" * ("disk" in str(error))
                raise NlpkitError(f"Can't add to {self.path}: {error}.{mend}") from error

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

    def _adopt(self, about: dict[str, Any] | None) -> None:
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
        """Its fingerprint leaves the tokenizer out, so a few rows must find their own vectors."""
        facts = {k: v for k, v in self.model.embedder.facts.items() if k not in _LATER_FACTS}
        start = json.dumps(facts, sort_keys=True).encode()
        if digest(weight_files(self.model.folder), start) != stored:
            return False
        vectors = open_vectors(self.path / _VECTORS)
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
