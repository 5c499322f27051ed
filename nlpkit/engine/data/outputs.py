"""Turn outputs into records and lines, and write them or vectors, one per input."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.data.datasets import Record
from nlpkit.engine.data.formats import sheets
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.files import replacing, user_path

READ = "characters_read"
"""The field that a result has if its input was not read whole."""
N_BEST = "n_best"
"""The field that counts the alternatives, where the output is a list of those and not one value."""

RECORD_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".txt")
_ITEM_FORMS = {"spans": "{text} [{label} {start}:{end}]", "hits": "{text}"}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def results_of(output: Any, characters_read: int | None = None) -> Record:
    """A dict's label becomes "output", beside its other fields. Any other output is "output"."""
    is_labelled = isinstance(output, dict) and "label" in output
    results = dict(output) if is_labelled else {"label": output}
    return with_count({"output": results.pop("label"), **results}, characters_read)


def with_count(result: Record, characters_read: int | None) -> Record:
    return result if characters_read is None else result | {READ: characters_read}


def with_results(record: Record, results: Record) -> Record:
    """An input column with a result's name gets a prefix."""
    carried = {}
    for name, value in record.items():
        spare = name
        while spare in results or spare == READ or (spare != name and spare in record):
            spare = f"input_{spare}"
        carried[spare] = value
    return carried | results


def as_json(value: Any) -> str:
    def plain(other: Any) -> Any:
        return other.tolist() if isinstance(other, np.ndarray | np.generic) else str(other)

    return json.dumps(value, ensure_ascii=False, default=plain)


def as_text(value: Any, kind: str) -> str:
    """A value of this kind on one line. The kinds that `score` can't split again are JSON."""
    if kind in ("labels", "texts", "messages") or isinstance(value, dict):
        return as_json(value)
    items = value if isinstance(value, list | tuple) else [value]
    if (form := _ITEM_FORMS.get(kind)) and all(isinstance(item, dict) for item in items):
        items = [form.format_map({"text": ""} | item) for item in items]
    texts = (as_json(item) if isinstance(item, dict | list) else str(item) for item in items)
    return "\t".join(text.replace("\r", "\\r").replace("\n", "\\n") for text in texts)


def scored_text(output: Any, kind: str) -> str:
    """As `as_text`, for an output that may be a dict. Its score follows after a tab."""
    parts = [output]
    if isinstance(output, dict) and ("label" in output or output.keys() == {"score"}):
        parts = [output[name] for name in ("label", "score") if name in output]
    value, *scores = parts
    is_rounded = isinstance(value, float) and kind != "number"
    texts = [f"{own:.4f}" if isinstance(own, float) else str(own) for own in scores]
    return "\t".join([f"{value:.4f}" if is_rounded else as_text(value, kind), *texts])


def as_lines(results: Record, kind: str) -> str:
    """For stdout. An input's n-best outputs take a line each, and a blank line follows them."""
    if N_BEST in results:
        return "".join(f"{scored_text(output, kind)}\n" for output in results["output"]) + "\n"
    return scored_text(results | {"label": results["output"]}, kind) + "\n"


def checked_suffix(path: str | Path, allowed: tuple[str, ...] = RECORD_SUFFIXES) -> str:
    if (suffix := Path(path).suffix.lower()) not in allowed:
        choice = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
        raise NlpkitError(f"Can't write {path}: use {choice}.")
    return suffix


def refuse_unfit(path: str | Path, records: Iterable[Record], count: int) -> None:
    """Find out before any work whether the file can hold the input's own rows."""
    if checked_suffix(path) == ".xlsx":
        sheets.refuse_too_many(count)
        deque(sheets.fitting_excel(map(_cells, records)), maxlen=0)


def write_records(path: str | Path, records: Iterable[Record], kind: str = "text") -> None:
    """`kind` is that of the outputs, or "hits" for a search's. Only a .txt file needs it."""
    suffix = checked_suffix(path)
    with replacing(user_path(path)) as partial:
        if suffix == ".xlsx":
            sheets.write_workbook(partial, _table(sheets.fitting_excel(map(_cells, records))))
        elif suffix in _SEPARATORS:
            sheets.write_delimited(partial, _table(map(_cells, records)), _SEPARATORS[suffix])
        else:
            with partial.open("w", encoding="utf-8", newline="", errors="backslashreplace") as file:
                file.writelines(_text(records, suffix, kind))


def write_vectors(path: str | Path, chunks: Iterable[Array], shape: tuple[int, int]) -> None:
    with replacing(user_path(path)) as partial, partial.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(chunk.astype("<f4", copy=False).tobytes() for chunk in chunks)


def _text(records: Iterable[Record], suffix: str, kind: str) -> Iterator[str]:
    if suffix == ".txt":
        yield from (as_text(record["output"], kind) + "\n" for record in records)
    elif suffix == ".jsonl":
        yield from (as_json(record) + "\n" for record in records)
    else:
        yield "["
        yield from (f"{',' if n else ''}\n{as_json(record)}" for n, record in enumerate(records))
        yield "\n]\n"


def _cells(record: Record) -> Record:
    return {k: as_json(v) if isinstance(v, list | tuple | dict) else v for k, v in record.items()}


def _table(records: Iterable[Record]) -> Iterator[Iterable[Any]]:
    """A header of every name that any record has, and then each record's cells."""
    kept = RowStore(records)
    if names := dict.fromkeys(name for record in kept for name in record):
        yield names
    yield from (map(record.get, names) for record in kept)
