"""Predict or embed a whole file. A job that is stopped resumes, and its output appears complete."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nlpkit.core.task import Row
from nlpkit.engine import outputs
from nlpkit.engine.checkpoints import weight_files
from nlpkit.engine.data import Rows
from nlpkit.engine.files import user_path
from nlpkit.engine.journal import journal_for
from nlpkit.engine.model import Model
from nlpkit.engine.settings import flatten

Track: TypeAlias = Callable[[Iterable[Any], int], Iterable[Any]]
"""Shows progress, given chunks of results and the total of their lengths."""


def predict_to_file(model: Model, inputs: Rows, output: str | Path, track: Track) -> int:
    def write(chunks: Iterable[list[Any]], count: int) -> None:
        results = chain.from_iterable(track(chunks, count))
        outputs.write_records(output, map(outputs.with_output, inputs.records(), results))

    def to_bytes(results: list[Any]) -> bytes:
        return json.dumps(results).encode()

    return _run(model, inputs, output, model.predict_chunks, to_bytes, json.loads, write)


def embed_to_file(model: Model, inputs: Rows, output: str | Path, track: Track) -> int:
    def write(chunks: Iterable[Any], count: int) -> None:
        outputs.write_vectors(output, track(chunks, count), (count, model.dimension))

    def from_bytes(data: bytes) -> Any:
        return np.frombuffer(data, np.float32).reshape(-1, model.dimension)

    return _run(model, inputs, output, model.embed_chunks, np.ndarray.tobytes, from_bytes, write)


def _run(
    model: Model,
    inputs: Rows,
    output: str | Path,
    compute: Callable[[Iterable[Row]], Iterator[Any]],
    to_bytes: Callable[[Any], bytes],
    from_bytes: Callable[[bytes], Any],
    write: Callable[[Iterable[Any], int], None],
) -> int:
    ops = model.task.backend
    # This pass also finds a bad row before any work is done.
    digest, count = hashlib.sha256(), 0
    for count, row in enumerate(inputs.rows(), 1):  # noqa: B007
        digest.update(repr(row).encode())
    if ops.rank:
        deque(compute(islice(inputs.rows(), ops.exchange(None)[0], None)), maxlen=0)
        return count

    stats = [(path.stat().st_size, path.stat().st_mtime_ns) for path in weight_files(model.folder)]
    settings = flatten(model.choices.all_settings())
    job = (model.name, stats, model.task.facts, settings, ops.precision, digest.hexdigest())
    with journal_for(user_path(output), repr(job)) as journal:
        done = ops.exchange(journal.rows)[0]

        def chunks() -> Iterator[Any]:
            yield from map(from_bytes, journal.earlier())
            for chunk in compute(islice(inputs.rows(), done, None)):
                journal.add(len(chunk), to_bytes(chunk))
                yield chunk

        write(chunks(), count)
    return count
