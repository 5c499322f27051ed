"""Write predictions and vectors, one per input."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.data import Record
from nlpkit.engine.files import replacing, user_path

_SHEETS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet would run a cell that starts so. A plain number is harmless.
_FORMULA = re.compile(r"(?!-[0-9.]+$)[=+\-@\t\r]")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MOST_CELL_CHARACTERS, _MOST_SHEET_ROWS = 32_767, 1_048_576


def with_output(record: Record, output: Any) -> Record:
    """A dict's label becomes "output". An input column with a result's name gets a prefix."""
    results = dict(output) if isinstance(output, dict) else {"label": output}
    results = {"output": results.pop("label"), **results}
    carried = {}
    for name, value in record.items():
        spare = name
        while spare in results or (spare != name and spare in record):
            spare = f"input_{spare}"
        carried[spare] = value
    return carried | results


def as_text(output: Any) -> str:
    """On one line: a text, a label and its score, or spans."""
    if isinstance(output, dict):
        parts = (output[name] for name in ("label", "score") if name in output)
        return "\t".join(
            f"{part:.4f}" if isinstance(part, float) else as_text(part) for part in parts
        )
    if isinstance(output, list):
        return "\t".join(map(_span_text, output))
    return str(output).replace("\r", "\\r").replace("\n", "\\n")


def _span_text(span: dict[str, Any]) -> str:
    is_span = span.keys() >= {"text", "label", "start", "end"}
    return as_text("{text} [{label} {start}:{end}]".format(**span) if is_span else span.get("text"))


def as_lines(output: Any) -> str:
    """Several texts for one input take a line each, and a blank line after."""
    if is_several(output):
        return "".join(map(as_lines, output)) + "\n"
    return as_text(output) + "\n"


def is_several(output: Any) -> bool:
    return isinstance(output, list) and bool(output) and isinstance(output[0], str)


def refuse_overwriting(source: str | None, target: str | None) -> None:
    if (
        source
        and target
        and user_path(target).resolve().is_relative_to(user_path(source).resolve())
    ):
        raise NlpkitError("--output would overwrite --input, or be within it. Choose another name.")


def write_records(path: str | Path, records: Iterable[Record]) -> None:
    path = user_path(path)
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        with replacing(path) as partial:
            return _write_workbook(partial, records)
    if suffix not in (".jsonl", ".json", ".txt", *_SHEETS):
        raise NlpkitError(f"Can't write {path}: use .jsonl, .json, .csv, .tsv, .xlsx or .txt.")
    # Excel needs the byte-order mark to read UTF-8.
    encoding = "utf-8-sig" if suffix in _SHEETS else "utf-8"
    lines = (json.dumps(record, ensure_ascii=False, default=str) for record in records)
    with (
        replacing(path) as partial,
        partial.open("w", encoding=encoding, newline="", errors="backslashreplace") as file,
    ):
        if suffix == ".jsonl":
            file.writelines(line + "\n" for line in lines)
        elif suffix == ".json":
            file.write("[")
            file.writelines(f"{',' if n else ''}\n{line}" for n, line in enumerate(lines))
            file.write("\n]\n")
        elif suffix == ".txt":
            file.writelines(_text_line(record.get("output")) for record in records)
        else:
            rows = (map(_guarded, row) for row in _sheet_rows(records))
            csv.writer(file, delimiter=_SHEETS[suffix]).writerows(rows)


def write_vectors(path: str | Path, chunks: Iterable[Array], shape: tuple[int, int]) -> None:
    path = user_path(path)
    if path.suffix.lower() != ".npy":
        raise NlpkitError(f"Can't write {path}: use .npy.")
    with replacing(path) as partial, partial.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(chunk.astype("<f4", copy=False).tobytes() for chunk in chunks)


def unguarded(path: str, value: Any) -> Any:
    """A cell of our own spreadsheet output, less the quote that kept it from being a formula."""
    is_guarded = (
        Path(path).suffix.lower() in _SHEETS and value[:1] == "'" and _FORMULA.match(value, 1)
    )
    return value[1:] if is_guarded else value


def _text_line(output: Any) -> str:
    if output is None or is_several(output):
        raise NlpkitError("A .txt file holds one result per input. For several, write .jsonl.")
    return as_lines(output)


def _sheet_rows(records: Iterable[Record]) -> Iterator[list[Any]]:
    names = None
    for record in records:
        if names is None:
            names = record.keys()
            yield list(names)
        if extra := record.keys() - names:
            raise NlpkitError(f"Only some rows have {', '.join(extra)}. Write .jsonl to keep it.")
        yield [
            json.dumps(value, ensure_ascii=False, default=str)
            if isinstance(value, list | dict)
            else value
            for value in map(record.get, names)
        ]


def _guarded(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _write_workbook(path: Path, records: Iterable[Record]) -> None:
    import openpyxl  # slow to import

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if (
            value is None
            or isinstance(value, float)
            or (isinstance(value, int) and abs(value) < 1e15)
        ):
            return value
        text = _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
        if len(text) > _MOST_CELL_CHARACTERS:
            raise NlpkitError("A text is too long for an Excel cell. Write .jsonl or .csv.")
        made = openpyxl.cell.WriteOnlyCell(sheet, text)
        made.data_type = "s"  # even if it starts with =
        return made

    try:
        for n, row in enumerate(_sheet_rows(records)):
            if n == _MOST_SHEET_ROWS:
                raise NlpkitError("There are too many rows for Excel. Write .jsonl or .csv.")
            sheet.append(list(map(cell, row)))
    finally:
        book.save(path)  # which also closes the sheet's own scratch file
