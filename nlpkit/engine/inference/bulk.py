"""Predict or embed a whole file. A job that is stopped resumes, and its output appears complete."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row
from nlpkit.engine.data import outputs
from nlpkit.engine.data.datasets import Record, Rows
from nlpkit.engine.data.outputs import READ
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.files import user_path
from nlpkit.engine.inference.journal import journal_for
from nlpkit.engine.inference.model import Model
from nlpkit.engine.models.checkpoints import weight_files
from nlpkit.engine.models.fingerprints import fingerprint
from nlpkit.engine.settings import flatten

Track: TypeAlias = Callable[[Iterable[Any], int], Iterable[Any]]
"""Shows progress, given chunks of results and the total of their lengths."""


class Inputs:
    """A command's rows, read once and checked before any work. Their file may change afterwards."""

    def __init__(self, data: Rows) -> None:
        self._entries = RowStore(data.entries())
        self.cut: dict[int, int] = {}
        """For each row that wasn't read whole, by its number from 1, the characters read."""

    def __len__(self) -> int:
        return len(self._entries)

    def rows(self) -> Iterator[Row]:
        return (row for row, _ in self._entries)

    def records(self) -> Iterator[Record]:
        return (record for _, record in self._entries)

    def note(self, row: int, characters_read: int | None) -> None:
        if characters_read is not None:
            self.cut[row] = characters_read

    def with_results(self, results: Iterable[Record]) -> Iterator[Record]:
        """Each row's record with its results, noting those that say it was cut."""
        for n, (record, own) in enumerate(zip(self.records(), results, strict=True), 1):
            self.note(n, own.get(READ))
            yield outputs.with_results(record, own)


def predict_to_file(model: Model, inputs: Inputs, output: str | Path, track: Track) -> None:
    outputs.refuse_unfit(output, inputs.records(), len(inputs))
    is_text = outputs.checked_suffix(output) == ".txt"
    if is_text and model.results_per_input > 1:
        raise NlpkitError("A .txt file holds one result per input. For several, write .jsonl.")

    def compute(rows: Iterable[Row]) -> Iterator[list[Record]]:
        for chunk in model.result_chunks(rows):
            if is_text:  # A line has no room for the rest, which may be thousands of probabilities.
                chunk = [{key: own[key] for key in own.keys() & {"output", READ}} for own in chunk]
            yield chunk

    def write(chunks: Iterable[list[Record]]) -> None:
        results = chain.from_iterable(track(chunks, len(inputs)))
        outputs.write_records(output, inputs.with_results(results), model.output_kind)

    def to_bytes(results: list[Record]) -> bytes:
        return outputs.as_json(results).encode(errors="backslashreplace")

    kind = "lines" if is_text else "records"
    _run(kind, model, inputs, output, compute, to_bytes, json.loads, write)


def embed_to_file(
    model: Model, inputs: Inputs, output: str | Path, track: Track, role: str | None = None
) -> None:
    def write(chunks: Iterable[Any]) -> None:
        outputs.write_vectors(output, track(chunks, len(inputs)), (len(inputs), model.dimension))

    def from_bytes(data: bytes) -> Any:
        return np.frombuffer(data, np.float32).reshape(-1, model.dimension)

    for n, count in enumerate(model.characters_embedded(inputs.rows(), role), 1):
        inputs.note(n, count)
    to_bytes, compute = np.ndarray.tobytes, partial(model.embed_chunks, role=role)
    kind = f"{role} vectors" if role else "vectors"
    _run(kind, model, inputs, output, compute, to_bytes, from_bytes, write)


def _run(
    kind: str,
    model: Model,
    inputs: Inputs,
    output: str | Path,
    compute: Callable[[Iterable[Row]], Iterator[Any]],
    to_bytes: Callable[[Any], bytes],
    from_bytes: Callable[[bytes], Any],
    write: Callable[[Iterable[Any]], None],
) -> None:
    ops, digest = model.task.backend, hashlib.sha256()
    for row in inputs.rows():
        digest.update(repr(row).encode())
    if len(set(ops.exchange(digest.hexdigest()))) > 1:
        raise NlpkitError("The input changed while the processes read it. Run the command again.")
    if ops.rank:
        deque(compute(islice(inputs.rows(), ops.exchange(None)[0], None)), maxlen=0)
        return

    stats = [(path.stat().st_size, path.stat().st_mtime_ns) for path in weight_files(model.folder)]
    files = (model.name, stats, fingerprint(model.folder, weights=False), model.task.facts)
    settings = flatten(model.choices.all_settings())
    job = (kind, files, settings, ops.precision, digest.hexdigest())
    with journal_for(user_path(output), repr(job)) as journal:
        done = ops.exchange(journal.rows)[0]

        def chunks() -> Iterator[Any]:
            yield from map(from_bytes, journal.earlier())
            for chunk in compute(islice(inputs.rows(), done, None)):
                journal.add(len(chunk), to_bytes(chunk))
                yield chunk

        write(chunks())
