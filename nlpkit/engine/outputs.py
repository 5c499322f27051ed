"""Write predictions, one record per input."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.files import replacing

Record = dict[str, Any]


def with_output(record: Record, output: Any) -> Record:
    """A column of the input that is itself called "output" keeps its values under another name."""
    spare = "input_output"
    while spare in record:
        spare = f"input_{spare}"
    carried = {spare if name == "output" else name: value for name, value in record.items()}
    return carried | {"output": output}


def as_lines(output: Any) -> str:
    """One line per result."""
    results = output if isinstance(output, list) else [output]
    return "".join(str(r).replace("\r", "\\r").replace("\n", "\\n") + "\n" for r in results)


def write_records(path: str | Path, records: Iterable[Record]) -> None:
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".json", ".csv", ".tsv", ".txt"):
        raise NlpkitError(f"Can't write {path}: use .jsonl, .json, .csv, .tsv or .txt.")
    # Excel needs the byte-order mark to read UTF-8.
    encoding = "utf-8-sig" if suffix in (".csv", ".tsv") else "utf-8"
    with replacing(path) as partial, partial.open("w", encoding=encoding, newline="") as file:
        if suffix == ".jsonl":
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        elif suffix == ".json":
            json.dump(list(records), file, ensure_ascii=False, indent=2)
        elif suffix == ".txt":
            file.writelines(_text_line(record["output"]) for record in records)
        else:
            _write_sheet(file, records, "," if suffix == ".csv" else "\t")


def _text_line(output: Any) -> str:
    if isinstance(output, list):
        raise NlpkitError("A .txt file holds one result per input. For several, write .jsonl.")
    return as_lines(output)


def _write_sheet(file: TextIO, records: Iterable[Record], separator: str) -> None:
    writer = csv.writer(file, delimiter=separator)
    for n, record in enumerate(records):
        if n == 0:
            writer.writerow(map(_cell, record))
        writer.writerow(map(_cell, record.values()))


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run these as formulas.
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
