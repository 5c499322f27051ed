"""A collection, embedded once and searched by cosine.

rows.sqlite holds the original rows and the model's identity. vectors.usearch is replaced last and
whole, so its length says how many rows count, even if an earlier addition was stopped.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import usearch.index

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.checkpoints import weight_files
from nlpkit.engine.corpus import Corpus
from nlpkit.engine.data import Data, input_dataset
from nlpkit.engine.files import LOCK, refuse_occupied, replacing, user_path
from nlpkit.engine.headers import ColumnChoice
from nlpkit.engine.loading import load
from nlpkit.engine.model import TEXT, Model
from nlpkit.engine.settings import keys

FORMAT = 1
_ROWS, _VECTORS = "rows.sqlite", "vectors.usearch"
# Up to this many numbers, comparing with every row costs less than encoding the query.
_MOST_FOR_EXACT_SEARCH = 8_000_000
_SEARCH_BREADTH = 256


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
            refuse_occupied(self.path, _ROWS)
        if not isinstance(model, Model):
            stored: dict[str, Any] = about or {"settings": {}}
            given = {key: value for key, value in settings.items() if value is not None}
            model = load(model or _still_there(stored["model"]), **stored["settings"] | given)
        self.model = model
        changed = model.embedder.settings.model_dump(by_alias=True, exclude_defaults=True)
        self._about = {
            "format": FORMAT,
            "model": model.name,
            "fingerprint": _fingerprint(model),
            "settings": {key: changed[key] for key in changed.keys() & _changeable(model)},
        }
        self._refuse_another_model(about)

    @staticmethod
    def exists(path: str | Path) -> bool:
        return (user_path(path) / _VECTORS).exists()

    def __len__(self) -> int:
        return len(self._vectors) if (self.path / _VECTORS).exists() else 0

    def add(
        self,
        data: Data,
        columns: ColumnChoice = None,
        track: Callable[[Iterable[Array], int], Iterable[Array]] = lambda chunks, _: chunks,
        **reading: Any,
    ) -> int:
        """Add a file's rows, or a list of texts or dicts, all or none. Returns how many."""
        entries = Corpus(
            (text, json.dumps(record, default=str))
            for (text,), record in input_dataset(data, [TEXT], [], columns, **reading).entries()
        )
        if not entries:
            raise NlpkitError("There are no rows to index.")
        with self._writing() as database:
            self._refuse_another_model(self._read_description())
            vectors = usearch.index.Index(ndim=self.model.dimension, metric="cos", dtype="f32")
            if (self.path / _VECTORS).exists():
                vectors.load(self.path / _VECTORS)
            rows = ((n, *entry) for n, entry in enumerate(entries, len(vectors)))
            texts = (text for text, _ in entries)
            for chunk in track(self.model.embed_chunks(texts, "document"), len(entries)):
                # Adding on several threads leaves some rows unreachable in the graph.
                vectors.add(np.arange(len(chunk)) + len(vectors), chunk, threads=1)
            with database:
                database.execute("CREATE TABLE IF NOT EXISTS about (json)")
                database.execute(
                    "CREATE TABLE IF NOT EXISTS rows (id INTEGER PRIMARY KEY, text TEXT, json)"
                )
                database.execute("DELETE FROM about")
                database.execute("INSERT INTO about VALUES (?)", [json.dumps(self._about)])
                database.executemany("REPLACE INTO rows VALUES (?, ?, ?)", rows)
            self.__dict__.pop("_vectors", None)
            with replacing(self.path / _VECTORS) as partial:
                vectors.save(partial)
        return len(entries)

    def search(self, queries: str | Iterable[str], k: int = 10) -> Any:
        """Each query's best k rows, best first. A bare string gives a bare list."""
        if isinstance(queries, str):
            return next(self.stream([queries], k))
        return list(self.stream(queries, k))

    def stream(self, queries: Iterable[Any], k: int = 10) -> Iterator[list[dict[str, Any]]]:
        if k < 1:
            raise NlpkitError(f"k is {k}, and must be at least 1.")
        vectors = self._vectors
        k = min(k, len(vectors))
        vectors.expansion_search = max(_SEARCH_BREADTH, 2 * k)
        exact = len(vectors) * vectors.ndim <= _MOST_FOR_EXACT_SEARCH or 10 * k > len(vectors)
        with closing(sqlite3.connect(self.path / _ROWS)) as database:
            for chunk in self.model.embed_chunks(queries, "query"):
                found = vectors.search(chunk, k, exact=exact)
                for matches in [found] if len(chunk) == 1 else islice(found, len(chunk)):
                    yield [_hit(database, key, far) for key, far in matches.to_list()]

    @cached_property
    def _vectors(self) -> Any:
        try:
            vectors = usearch.index.Index.restore(self.path / _VECTORS, view=True)
        except (OSError, RuntimeError, ValueError):
            vectors = None
        if vectors is None:
            raise NlpkitError(f"Can't read {self.path / _VECTORS}. Index the collection again.")
        return vectors

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK, timeout=0)
            with lock, closing(sqlite3.connect(self.path / _ROWS)) as database:
                yield database
        except filelock.Timeout as error:
            raise NlpkitError(f"Another process is adding to {self.path}. Wait for it.") from error
        except (OSError, sqlite3.Error, RuntimeError) as error:
            raise NlpkitError(f"Can't add to {self.path}: {error}") from error

    def _read_description(self) -> dict[str, Any] | None:
        if not (self.path / _VECTORS).exists():
            return None
        try:
            with closing(sqlite3.connect(self.path / _ROWS)) as database:
                about = dict(json.loads(database.execute("SELECT json FROM about").fetchone()[0]))
        except sqlite3.Error as error:
            raise NlpkitError(f"Can't read {self.path / _ROWS}: {error}") from error
        if about["format"] != FORMAT:
            raise NlpkitError(
                f"{self.path} has the newer format {about['format']}. Upgrade nlpkit."
            )
        return about

    def _refuse_another_model(self, about: dict[str, Any] | None) -> None:
        if about and any(about[key] != self._about[key] for key in ("fingerprint", "settings")):
            raise NlpkitError(
                f"{self.path} was made with {about['model']} (settings: {about['settings']}), and "
                "this model or its settings differ. Use that one, or index into a new folder."
            )


def _hit(database: sqlite3.Connection, key: int, distance: float) -> dict[str, Any]:
    text, row = database.execute("SELECT text, json FROM rows WHERE id = ?", [key]).fetchone()
    return {"score": 1 - distance, "index": key, "text": text, "row": json.loads(row)}


def _still_there(name: str) -> str:
    if Path(name).is_absolute() and not Path(name).exists():
        raise NlpkitError(f"The index's model {name} has moved. Give it with --model.")
    return name


def _changeable(model: Model) -> set[str]:
    return keys(type(model.embedder.settings), changeable_only=True)


def _fingerprint(model: Model) -> str:
    """Of what the model holds, so that it may be moved or renamed."""
    digest = hashlib.sha256(json.dumps(model.embedder.facts, sort_keys=True).encode())
    for path in weight_files(model.folder):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
