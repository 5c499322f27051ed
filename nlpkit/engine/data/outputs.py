"""Turn outputs into records and lines, and write them or vectors, one per input."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.data.formats import sheets
from nlpkit.engine.data.readers import Record
from nlpkit.engine.data.spool import Spool
from nlpkit.engine.files import replacing, user_path

READ = "characters_read"
"""The field that a result has if its input was not read whole."""


RECORD_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".txt")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def results_of(output: Any, characters_read: int | None = None) -> Record:
    """A dict's label becomes "output", beside its other fields. Any other output is "output"."""
    is_labelled = isinstance(output, dict) and "label" in output
    results = dict(output) if is_labelled else {"label": output}
    read = {} if characters_read is None else {READ: characters_read}
    return {"output": results.pop("label"), **results, **read}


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


def as_text(output: Any) -> str:
    """On one line: a text, a label and its score, or a list's items with tabs between."""
    if isinstance(output, list | tuple):
        return "\t".join(map(as_text, output))
    if not isinstance(output, dict):
        return str(output).replace("\r", "\\r").replace("\n", "\\n")
    if output.keys() >= {"text", "label", "start", "end"}:
        return as_text("{text} [{label} {start}:{end}]".format(**output))
    if output.keys() >= {"text", "row"}:  # a hit of a search
        return as_text(output["text"])
    if "label" not in output and output.keys() != {"score"}:
        return as_json(output)
    parts = (output[name] for name in ("label", "score") if name in output)
    return "\t".join(f"{part:.4f}" if isinstance(part, float) else as_text(part) for part in parts)


def as_lines(results: Record, are_several: bool) -> str:
    """For stdout. Several texts for one input take a line each, and a blank line after."""
    if are_several:
        return "".join(f"{as_text(text)}\n" for text in results["output"]) + "\n"
    return as_text(results | {"label": results["output"]}) + "\n"


def checked_suffix(path: str | Path, allowed: tuple[str, ...] = RECORD_SUFFIXES) -> str:
    if (suffix := Path(path).suffix.lower()) not in allowed:
        choice = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
        raise NlpkitError(f"Can't write {path}: use {choice}.")
    return suffix


def is_text_file(path: str | Path) -> bool:
    return checked_suffix(path) == ".txt"


def refuse_unfit(path: str | Path, records: Iterable[Record], count: int) -> None:
    """Find out before any work whether the file can hold the input's own rows."""
    if checked_suffix(path) == ".xlsx":
        sheets.refuse_too_many(count)
        deque(sheets.fitting_excel(map(_cells, records)), maxlen=0)


def write_records(path: str | Path, records: Iterable[Record]) -> None:
    suffix = checked_suffix(path)
    with replacing(user_path(path)) as partial:
        if suffix == ".xlsx":
            sheets.write_workbook(partial, _table(sheets.fitting_excel(map(_cells, records))))
        elif suffix in _SEPARATORS:
            sheets.write_delimited(partial, _table(map(_cells, records)), _SEPARATORS[suffix])
        else:
            with partial.open("w", encoding="utf-8", newline="", errors="backslashreplace") as file:
                file.writelines(_text(records, suffix))


def write_vectors(path: str | Path, chunks: Iterable[Array], shape: tuple[int, int]) -> None:
    with replacing(user_path(path)) as partial, partial.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(chunk.astype("<f4", copy=False).tobytes() for chunk in chunks)


def _text(records: Iterable[Record], suffix: str) -> Iterator[str]:
    if suffix == ".txt":
        yield from (as_text(record["output"]) + "\n" for record in records)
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
    kept = Spool(records)
    if names := dict.fromkeys(name for record in kept for name in record):
        yield names
    yield from (map(record.get, names) for record in kept)
