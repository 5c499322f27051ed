"""A collection, embedded once and searched by its model's measure of similarity."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nlpkit.core.data import Column
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.tokens import Array
from nlpkit.engine.data.cells import has_surrogate
from nlpkit.engine.data.columns import ColumnChoice, key
from nlpkit.engine.data.outputs import as_json, with_count
from nlpkit.engine.data.readers import Data, checked_rows, input_dataset
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.files import refuse_occupied, user_path
from nlpkit.engine.inference.model import TEXT, Model, load, read_texts
from nlpkit.engine.inference.search import files, reranking
from nlpkit.engine.inference.search.files import PASSAGE, ROWS, VECTORS, RowFile
from nlpkit.engine.inference.search.snapshot import METRICS, Matches, Snapshot, Where, spellings
from nlpkit.engine.models.checkpoints import weight_files
from nlpkit.engine.models.fingerprints import differing_files, digest, fingerprint
from nlpkit.engine.settings import keys

FORMAT = 3
_ROWS_AT_ONCE = 4096
# Format 1 hashed the model's facts, and didn't have these.
_LATER_FACTS = (
    *("similarity", "query_length", "document_length", "long_texts"),
    *("query_prompt", "document_prompt"),
)

T = TypeVar("T")
Hit = dict[str, Any]
Track = Callable[[Iterable[Any], int], Iterable[Any]]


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
            refuse_occupied(self.path, ROWS, f"{ROWS}-journal")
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
            "prompts": dict(model.embedder.role_prompts),
        }
        self._opened: tuple[Any, Snapshot] | None = None
        self._accepted: dict[str, Any] = {}
        self._match_stored(about)
        if (similarity := self._about["similarity"]) not in METRICS:
            raise NlpkitError(
                f"{model.name} compares vectors by {similarity}, and an index can rank only by "
                f"{', '.join(METRICS)}. Choose one, such as with --set similarity=euclidean."
            )

    @staticmethod
    def exists(path: str | Path) -> bool:
        return (user_path(path) / VECTORS).exists()

    def __len__(self) -> int:
        return len(self._snapshot().rows) if self.exists(self.path) else 0

    @property
    def id(self) -> str | None:
        """The column that identifies a row, if the index has been given one."""
        return (self._read_description() or {}).get("id")

    def add(
        self,
        data: Data,
        columns: ColumnChoice = None,
        track: Track = lambda chunks, _: chunks,
        *,
        id: str | None = None,
        **reading: Any,
    ) -> int:
        """Add a file's rows, or a list of texts or dicts, all or none. Returns how many.

        A row replaces any that has its value in the column `id`. The index remembers that column.
        """
        read = read_texts(data, columns, **reading).entries()
        entries = RowStore((text, as_json(row)) for (text,), row in read)
        if not entries:
            raise NlpkitError("There are no rows to index.")
        if bad := next((n for n, entry in enumerate(entries, 1) if has_surrogate(entry)), None):
            raise NlpkitError(f"Row {bad} holds half of a character. Remove it.")
        if id:
            _ids(entries, id)
        with self._changing() as (stored, before):
            new, replaced = entries, list[int]()
            if id := id or self.id:
                new, replaced = _differences(entries, id, stored, before)
            self._change(stored, before, new, replaced, id, track)
        return len(entries)

    def delete(self, ids: Any, id: str | None = None) -> int:
        """Delete the rows that have this id, or one of these, all or none. Returns how many.

        `id` names their column, if the index doesn't know it yet.
        """
        self._snapshot()
        with self._changing() as (stored, before):
            if not (column := id or self.id):
                raise NlpkitError(f"{self.path} has no ids yet. Name their column with --id.")
            before.require_column(column)
            if deleted := set(before.rows_with(column, list(filter(None, spellings(ids))))):
                self._change(stored, before, [], [*deleted], self.id or column)
        return len(deleted)

    @contextmanager
    def _changing(self) -> Iterator[tuple[RowFile, Snapshot]]:
        with files.changing(self.path) as stored:
            self._match_stored(self._read_description())
            similarity = self._about["similarity"]
            if self.exists(self.path):
                vectors = files.open_vectors(self.path / VECTORS, to_change=True)
            else:
                self._accepted, (metric, _) = {}, METRICS[similarity]
                vectors = files.usearch().Index(
                    ndim=self.model.dimension, metric=metric, dtype="f32"
                )
            yield stored, Snapshot(self.path, vectors, similarity)

    def _change(
        self,
        stored: RowFile,
        before: Snapshot,
        new: Sequence[tuple[str, str]],
        deleted: Sequence[int],
        id: str | None,
        track: Track = lambda chunks, _: chunks,
    ) -> None:
        """Saving the vectors makes the change. Every other step can be stopped and repeated."""
        vectors, has_passages = before.vectors, self._accepted.get("passages", False)
        # A number is never given twice, as a search may still hold the earlier vectors.
        first = max(self._accepted.get("numbered", 0), int(before.rows.max(initial=-1)) + 1)
        about = self._about | {"numbered": first, "passages": has_passages, "id": id}
        stored.describe(about)
        stored.keep_only(before.rows)
        uncut = RowStore(() if has_passages else self._long_rows(stored, set(deleted)))
        stored.add_rows((number, *entry) for number, entry in enumerate(new, first))
        dropped = [*deleted, *(number for number, _ in uncut)]
        if dropped:
            vectors.remove(before.keys[np.isin(before.keys % PASSAGE, dropped)])
        added = ((number, text) for number, (text, _) in enumerate(new, first))
        for chunk in track(_chunks(chain(uncut, added)), len(uncut) + len(new)):
            self._embed(stored, vectors, *zip(*chunk, strict=True))
        files.save_vectors(vectors, self.path / VECTORS)
        # The change is made. If there is no room to tidy up, the next change does it.
        with suppress(sqlite3.OperationalError):
            stored.describe(about | {"passages": True})
            stored.keep_only(files.keys_of(vectors))

    def _long_rows(self, stored: RowFile, skipped: set[int]) -> Iterator[tuple[int, str]]:
        """Formats 1 and 2 gave every row one vector. These rows need one for each passage."""
        for chunk in _chunks((n, text) for n, text, _ in stored.rows() if n not in skipped):
            spans = self.model.embedder.passages([text for _, text in chunk])
            yield from (row for row, own in zip(chunk, spans, strict=True) if len(own) > 1)

    def _embed(
        self, stored: RowFile, vectors: Any, numbers: Sequence[int], texts: Sequence[str]
    ) -> None:
        spans, found = self.model.embed_passages(texts)
        rows = list(zip(numbers, spans, strict=True))
        stored.add_spans(
            (row, n, *span) for row, own in rows if len(own) > 1 for n, span in enumerate(own)
        )
        new = np.array([row + n * PASSAGE for row, own in rows for n in range(len(own))])
        # Adding on several threads leaves some rows unreachable in the graph.
        vectors.add(new, found, threads=1)

    def search(self, queries: str | Iterable[str], k: int = 10, **options: Any) -> Any:
        """Each query's best k rows, best first. A bare string gives a bare list.

        The `options` are those of `stream`.
        """
        if isinstance(queries, str):
            return next(self.stream([queries], k, **options))
        return list(self.stream(queries, k, **options))

    def stream(
        self,
        queries: Iterable[Any],
        k: int = 10,
        *,
        where: Where | None = None,
        rerank: str | Path | Model | None = None,
        candidates: int = reranking.CANDIDATES,
    ) -> Iterator[list[Hit]]:
        """Only rows with the values in `where` are searched.

        The cross-encoder `rerank` chooses the k rows from the best `candidates`.
        """
        if k < 1:
            raise NlpkitError(f"k is {k}, and must be at least 1.")
        reranker = rerank if rerank is None or isinstance(rerank, Model) else load(rerank)
        if reranker:
            reranking.require_reranker(reranker)
        for chunk in _chunks(text for (text,) in checked_rows(queries, [TEXT])):
            vectors = self.model.embed(chunk, "query")
            found = self._nearest(vectors, max(k, candidates) if reranker else k, where)
            for query, hits in zip(chunk, found, strict=True):
                yield reranking.reranked(reranker, query, hits)[:k] if reranker else hits

    def _nearest(self, queries: Array, k: int, where: Where | None) -> Iterator[list[Hit]]:
        """If another process has erased rows meanwhile, the queries that are left start again."""
        while len(queries):
            snapshot, done = self._snapshot(), 0
            among = snapshot.keys_where(where) if where else None
            if where and snapshot is not self._snapshot():
                continue
            for matches in snapshot.nearest(queries, k, among):
                if (hits := self._hits(matches)) is None:
                    if snapshot is self._snapshot():
                        raise NlpkitError(f"{self.path} has lost rows. Index the collection again.")
                    break
                done += 1
                yield hits
            queries = queries[done:]

    def _hits(self, matches: Matches) -> list[Hit] | None:
        hits: list[Hit] = []
        with files.reading(self.path) as stored:
            for found_key, score in matches:
                span = stored.span(found_key) if self._accepted["format"] > 2 else None
                if not (found := stored.row(number := found_key % PASSAGE)):
                    return None
                text, row = found
                hit = {"score": score, "index": number, "text": text, "row": row}
                hits.append(hit | ({"passage": text[slice(*span)]} if span else {}))
        whole = ["" if "passage" in hit else hit["text"] for hit in hits]
        return list(map(with_count, hits, self.model.characters_embedded(whole, "document")))

    def _snapshot(self) -> Snapshot:
        """The vectors, whose file is opened again if any process has changed the index."""
        path = self.path / VECTORS
        try:
            status = path.stat()
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if not self._opened or version != self._opened[0]:
                vectors = files.open_vectors(path)
                self._match_stored(self._read_description())
                self._opened = version, Snapshot(self.path, vectors, self._about["similarity"])
        except OSError as error:
            raise NlpkitError(f"Can't read {path}: {error.strerror}.") from error
        return self._opened[1]

    def _read_description(self) -> dict[str, Any] | None:
        if not self.exists(self.path):
            return None
        with files.reading(self.path) as stored:
            about = stored.about()
        if about["format"] > FORMAT:
            raise NlpkitError(
                f"{self.path} has the newer format {about['format']}. Upgrade nlpkit."
            )
        return about

    def _match_stored(self, about: dict[str, Any] | None) -> None:
        """Rank as the stored index does, or refuse it if another model made it."""
        if about is None or about == self._accepted:
            return
        # The stored vectors have the prompts of their day, whatever is known of the model now.
        self._about["prompts"] = about.get("prompts", {})
        self.model = self.model.prompted(self._about["prompts"])
        if about["settings"] != self._about["settings"]:
            reason = "these settings differ"
        elif about["format"] == 1:
            reason = "" if self._made_format_1(about["fingerprint"]) else "this model differs"
        else:
            names = differing_files(about["files"], self._about["files"])
            reason = names and f"this model differs in {names}"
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
        vectors = files.open_vectors(self.path / VECTORS)
        with files.reading(self.path) as rows:
            first = [(n, text) for n, text, _ in islice(rows.rows(), min(len(vectors), 100))]
        ids, texts = zip(*sorted(first, key=lambda row: len(row[1]))[:8], strict=True)
        then, now = np.vstack(vectors.get(np.array(ids))), self.model.embed(texts, "document")
        distances = np.linalg.norm(now[:, None] - then, axis=-1)
        return bool(np.mean(distances.diagonal() <= 1.01 * distances.min(axis=1) + 1e-4) > 0.5)


def read_ids(
    path: str, column: str | None, columns: ColumnChoice = None, **reading: Any
) -> list[str]:
    """The ids in a file that has one a line, or in its column of that name."""
    ids = Column(key(column or "id"))
    return [own for (own,) in input_dataset(path, [ids], [], columns, **reading).rows()]


def _chunks(items: Iterable[T]) -> Iterator[list[T]]:
    items = iter(items)
    return iter(lambda: list(islice(items, _ROWS_AT_ONCE)), [])


def _ids(entries: Iterable[tuple[str, str]], column: str) -> list[str]:
    places: dict[str, int] = {}
    for n, (_, stored) in enumerate(entries, 1):
        if column not in (row := json.loads(stored)) and n == 1:
            raise unknown_name("id column", column, row)
        if len(own := spellings(row.get(column))) != 1 or not own[0]:
            raise NlpkitError(f"Row {n} needs one id in its column {column}.")
        if (earlier := places.setdefault(own[0], n)) != n:
            raise NlpkitError(f"Rows {earlier} and {n} have the same {column}, {own[0]!r:.60}.")
    return list(places)


def _differences(
    entries: Sequence[tuple[str, str]], column: str, stored: RowFile, before: Snapshot
) -> tuple[RowStore[tuple[str, str]], list[int]]:
    """The entries that the index doesn't hold already, and the rows that those replace."""
    changed, replaced = [], []
    for n, (own, (text, row)) in enumerate(zip(_ids(entries, column), entries, strict=True)):
        earlier = before.rows_with(column, own) if len(before.rows) else []
        if [stored.row(number) for number in earlier] != [(text, json.loads(row))]:
            changed.append(n)
            replaced += earlier
    return RowStore(entries[n] for n in changed), replaced


def _still_there(name: str) -> str:
    if Path(name).is_absolute() and not Path(name).exists():
        raise NlpkitError(f"The index's model {name} has moved. Give it with --model.")
    return name


def _changeable(model: Model) -> set[str]:
    return keys(type(model.embedder.settings), changeable_only=True)
