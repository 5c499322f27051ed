"""Parse a data file into rows of cells, however it was saved."""

import csv
import io
import json
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from nlpkit.core.errors import NlpkitError

_DIALECTS = (("\t", None), ("\t", '"'), (",", '"'), (";", '"'), ("|", '"'))
_SAMPLE_CHARACTERS = 100_000
_NAMES = re.compile(r"\w*([,;]\w+)+", re.ASCII)
_OTHER_FORMATS = (b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[list[Any]]
    places: list[int]
    """Each row's line or, in a JSON array, its number."""
    header: list[str] | None = None
    """Known from the start only for JSON objects."""
    delimited: bool = False
    """Whether the first rows may be a title or a header."""
    unit: str = "line"

    def where(self, index: int) -> str:
        return f"{self.name}, {self.unit} {self.places[index]}"


def read_table(path: str | Path, lines_are_texts: bool) -> Table:
    """With `lines_are_texts`, a .txt file or standard input is one text a line, blanks kept."""
    name, suffix = str(path), Path(path).suffix.lower()
    text = _read_text(name)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_table(name, text)
    if lines_are_texts and suffix in (".txt", ""):
        return _line_table(name, text)
    if suffix in (".txt", "") and text.lstrip().startswith(('{"', '["', '[["', '[{"')):
        return _json_table(name, text)
    return _delimited_table(name, text, suffix)


def _read_text(name: str) -> str:
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    except OSError as error:
        raise NlpkitError(f"Can't read {name}: {error.strerror}.") from error
    if data.startswith(_OTHER_FORMATS):
        raise NlpkitError(f"{name} is a workbook, Parquet or an archive. Save it as CSV or JSON.")
    found = charset_normalizer.from_bytes(
        data, cp_isolation=["utf_8", "gb18030", "utf_16"], threshold=1.0
    ).best()
    if found is None:
        raise NlpkitError(f"{name} is not text in UTF-8, GB18030 or UTF-16. Save it as UTF-8.")
    return str(found).removeprefix("\ufeff")


def _lines(text: str) -> list[str]:
    # Not splitlines, which would also cut at U+2028 and other characters that texts contain.
    return [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]


def _line_table(name: str, text: str) -> Table:
    lines = _lines(text)
    return Table(name, [[line] for line in lines], list(range(1, len(lines) + 1)))


def _json_table(name: str, text: str) -> Table:
    lines = {n: line for n, line in enumerate(_lines(text), 1) if line.strip()}
    is_lines = name.lower().endswith((".jsonl", ".ndjson")) and not text.lstrip().startswith("[[")
    if is_lines or (len(lines) > 1 and _is_json(next(iter(lines.values())))):
        items = [_parse_json(name, line, n) for n, line in lines.items()]
        places, unit = list(lines), "line"
    else:
        whole = _parse_json(name, text, 1) if lines else []
        items = whole if isinstance(whole, list) else [whole]
        places, unit = list(range(1, len(items) + 1)), "item"
    if items and all(isinstance(item, dict) for item in items):
        header = list(dict.fromkeys(key for item in items for key in item))
        return Table(name, [[i.get(k) for k in header] for i in items], places, header, unit=unit)
    rows = [item if isinstance(item, list) else [item] for item in items]
    return Table(name, rows, places, unit=unit)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse_json(name: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise NlpkitError(f"{name}, line {line} is not valid JSON: {error.msg}.") from error
    except (ValueError, RecursionError) as error:
        raise NlpkitError(f"{name}, line {first_line} can't be read as JSON: {error}.") from error


def _delimited_table(name: str, text: str, suffix: str) -> Table:
    separator = _separator(text, suffix)
    if separator is None and suffix != ".csv":
        numbered = [(n, [line]) for n, line in enumerate(_lines(text), 1)]
    elif separator == "\t":
        numbered = _tab_rows(name, text)
    else:
        numbered = _quoted_rows(name, text, separator or ",")
    numbered = [(n, row) for n, row in numbered if any(cell.strip() for cell in row)]
    places = [n for n, _ in numbered]
    return Table(
        name, [row for _, row in numbered], places, delimited=suffix != ".txt" or bool(separator)
    )


def _separator(text: str, suffix: str) -> str | None:
    """The one that gives most rows the same number of cells, if that is more than one."""
    sample = [line for line in _lines(text[:_SAMPLE_CHARACTERS]) if line.strip()]
    # Prose is full of commas, so in a text file with no header only a tab separates.
    is_table = suffix in (".csv", ".tsv") or (sample and _NAMES.fullmatch(sample[0]))
    shares = {}
    for separator, quote in _DIALECTS if is_table else _DIALECTS[:2]:
        widths = Counter(map(len, csv.reader(sample, delimiter=separator, quotechar=quote)))
        wide = [count for width, count in widths.items() if width > 1]
        if wide and 2 * sum(wide) >= widths.total():
            # Tabs are rare in text, so they win over a separator that fits a little better.
            shares[separator, quote] = max(wide) / widths.total() + 0.5 * (separator == "\t")
    return max(shares, key=shares.__getitem__, default=(None,))[0]


def _quoted_rows(name: str, text: str, separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, strict=True)
    rows, line = [], 1
    try:
        for row in reader:
            rows.append((line, row))
            line = reader.line_num + 1
    except csv.Error as error:
        raise NlpkitError(
            f"{name}, line {line}: {error}. A quote inside a quoted cell must be doubled."
        ) from error
    return rows


def _tab_rows(name: str, text: str) -> list[tuple[int, list[str]]]:
    """Every line is a row, unless the quotes are exactly those that a spreadsheet writes."""
    lines = _lines(text)
    plain = [(n, line.split("\t")) for n, line in enumerate(lines, 1)]
    try:
        quoted = _quoted_rows(name, text, "\t")
    except NlpkitError:
        return plain
    if any("\t" in cell for _, row in quoted for cell in row if "\n" in cell):
        return plain
    needs_quotes = any(set(cell) & set('"\n\t,') for _, row in quoted for cell in row)
    all_quoted = all(cell.startswith('"') for _, row in plain for cell in row[-1:] if cell)
    bare_quote = any('"' in cell and not cell.startswith('"') for _, row in plain for cell in row)
    spans_lines = len(quoted) < len(plain)
    return quoted if spans_lines or all_quoted or (needs_quotes and not bare_quote) else plain
