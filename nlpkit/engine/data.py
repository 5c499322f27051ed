"""Find a task's columns in a table, and check every row."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Row, Task
from nlpkit.engine.tables import Table, read_table

logger = logging.getLogger(__name__)

Data: TypeAlias = str | Path | Iterable[Sequence[str] | str]
ColumnChoice: TypeAlias = str | Sequence[str | int] | None

_ID_NAMES = ("", "id", "index", "idx", "no", "qid", "unnamed:_0", "序号", "编号")
_NAME = re.compile(r"[A-Za-z_][A-Za-z_ ]{0,29}[0-9]?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_TITLE_ROWS = 10


@dataclass(frozen=True)
class Inputs:
    rows: list[Row]
    records: list[dict[str, Any]]
    """Every column of each row, to carry along to the output."""


def labelled_rows(data: Data, task: type[Task], choice: ColumnChoice = None) -> list[Row]:
    """Rows with every column or, if the task reads documents, perhaps with one."""
    if isinstance(data, str | Path):
        table = read_table(data, lines_are_texts=False)
    else:
        items = [list(row) if isinstance(row, list | tuple) else [row] for row in data]
        table = Table("The data", items, list(range(1, len(items) + 1)), unit="row")
    table = _below_header(table, task.columns, choice)
    if not table.rows:
        raise NlpkitError(f"{table.name} has no rows.")
    width = len(_parts(choice) or _content_columns(table))
    columns = task.columns[:1] if task.reads_documents and width == 1 else task.columns
    if len(columns) == 1:
        logger.info("%s has one column: each row is read as a document.", table.name)
    return _select(table, columns, choice)


def input_rows(
    path: str | Path, columns: Sequence[Column], others: Sequence[Column], choice: ColumnChoice
) -> Inputs:
    """The values of `columns`, in a file that may have the `others` too."""
    table = read_table(path, lines_are_texts=len(columns) == 1 and not choice)
    table = _below_header(table, [*columns, *others], choice)
    if not table.rows:
        return Inputs([], [])
    indices = _indices(table, columns, choice, spare=len(others))
    names = table.header or [f"column{n}" for n in range(1, _width(table) + 1)]
    if table.header is None and len(indices) == 1:
        names[indices[0]] = "input"
    names = _distinct([name or "id" for name in names])
    rows = _values(table, columns, indices)
    return Inputs(rows, [dict(zip(names, row, strict=True)) for row in table.rows])


def check_row(value: Any, columns: Sequence[Column], where: str) -> Row:
    cells = value if isinstance(value, list | tuple) else [value]
    if len(cells) != len(columns):
        names = ", ".join(column.name for column in columns)
        raise NlpkitError(f"{where} has {len(cells)} values, and needs {len(columns)}: {names}.")
    for cell, column in zip(cells, columns, strict=True):
        if isinstance(cell, bool) or not isinstance(cell, str | int):
            found = "missing" if cell is None else f"not text: {str(cell)[:60]}"
            raise NlpkitError(f"{where}: the {column.name} is {found}.")
        if isinstance(cell, str) and _SURROGATE.search(cell):
            raise NlpkitError(f"{where}: the {column.name} holds half of a character. Remove it.")
    return tuple(map(str, cells))


def _select(table: Table, columns: Sequence[Column], choice: ColumnChoice) -> list[Row]:
    return _values(table, columns, _indices(table, columns, choice, spare=0))


def _values(table: Table, columns: Sequence[Column], indices: Sequence[int]) -> list[Row]:
    return [
        check_row([row[i] for i in indices], columns, table.where(n))
        for n, row in enumerate(table.rows)
    ]


def _key(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _parts(choice: ColumnChoice) -> list[str]:
    return [_key(part) for part in (choice.split(",") if isinstance(choice, str) else choice or [])]


def _width(table: Table) -> int:
    if table.header is not None:
        return len(table.header)
    return max(Counter(map(len, table.rows)).items(), key=lambda item: item[::-1])[0]


def _below_header(table: Table, columns: Sequence[Column], choice: ColumnChoice) -> Table:
    """Take off a header and any title above it, and refuse rows of another width."""
    if table.delimited and (at := _header_row(table, columns, choice)) is not None:
        header = [cell.strip() for cell in table.rows[at]]
        below = slice(at + 1, None)
        table = replace(table, rows=table.rows[below], places=table.places[below], header=header)
    if not table.rows:
        return table
    width = _width(table)
    for n, row in enumerate(table.rows):
        if len(row) < width or any(cell != "" for cell in row[width:]):
            advice = " Quote a text that contains the separator." if len(row) > width else ""
            raise NlpkitError(
                f"{table.where(n)} has {len(row)} columns where {width} are expected."
                + (advice if table.delimited else "")
            )
    return replace(table, rows=[row[:width] for row in table.rows])


def _header_row(table: Table, columns: Sequence[Column], choice: ColumnChoice) -> int | None:
    known = {name for column in columns for name in (column.name, *column.aliases)}
    known |= {part for part in _parts(choice) if not part.isdigit()}
    top = table.rows[:_MOST_TITLE_ROWS]
    if not top:
        return None
    filled = [sum(bool(cell.strip()) for cell in row) for row in top]
    # A title fills fewer cells than the rows of the table.
    first = next(n for n, count in enumerate(filled) if count >= min(2, max(filled)))
    for n, row in enumerate(top):
        named = len(known & set(map(_key, row)))
        if named >= 2 or (named and n in (0, first)):
            return n
    row, rest = top[first], table.rows[first + 1 : first + 200]
    if not rest:
        return None
    numbered = len(row) > 1 and not row[0].strip().isdigit() and all(r[0].isdigit() for r in rest)
    names_only = _looks_like_names(row) and not any(map(_looks_like_names, rest))
    return first if (numbered and len(row) > 2) or (names_only and len(row) > 1) else None


def _looks_like_names(row: Sequence[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in row if cell.strip())


def _content_columns(table: Table) -> list[int]:
    """Every column but the empty ones and a leading id."""
    indices = [
        i
        for i in range(_width(table))
        if (table.header and table.header[i]) or any(row[i] != "" for row in table.rows)
    ] or [0]
    if len(indices) > 1 and _is_id(table, indices[0]):
        return indices[1:]
    return indices


def _is_id(table: Table, index: int) -> bool:
    if table.header and _key(table.header[index]) in _ID_NAMES:
        return True
    return all(str(row[index]).strip().isdigit() for row in table.rows)


def _indices(
    table: Table, columns: Sequence[Column], choice: ColumnChoice, spare: int
) -> list[int]:
    """Where each column is. Unnamed columns are taken in order if at most `spare` are left over."""
    header, width = [_key(name) for name in table.header or []], _width(table)
    wanted = ",".join(column.name.upper() for column in columns)
    first_row = table.header or [str(cell)[:30] for cell in table.rows[0]]
    shown = ", ".join(f"{n}: {cell!r}" for n, cell in enumerate(first_row, 1))
    advice = f"Its columns are {shown}. Pass --columns {wanted}, as names or numbers from 1."
    if parts := _parts(choice):
        numbers = {str(n + 1): n for n in range(width)} | {k: header.index(k) for k in header}
        if len(parts) != len(columns) or not numbers.keys() >= set(parts):
            raise NlpkitError(f"--columns {','.join(parts)} doesn't fit {table.name}. {advice}")
        return [numbers[part] for part in parts]

    named = [
        next((header.index(name) for name in (c.name, *c.aliases) if name in header), None)
        for c in columns
    ]
    if None not in named:
        return [index for index in named if index is not None]
    content = _content_columns(table)
    if len(content) < len(columns) == width and not header:
        content = list(range(width))
    if len(content) < len(columns):
        raise NlpkitError(f"{table.name} needs {len(columns)} columns of text. {advice}")
    if len(content) > len(columns) + (0 if header else spare):
        raise NlpkitError(f"It isn't clear which columns of {table.name} to read. {advice}")
    free = iter(index for index in content if index not in named)
    indices = [next(free) if index is None else index for index in named]
    if header and len(columns) > 1:
        pairs = zip(indices, columns, strict=True)
        reading = ", ".join(f"'{header[i]}' as the {column.name}" for i, column in pairs)
        logger.info("%s: reading %s. --columns changes this.", table.name, reading)
    return indices


def _distinct(names: list[str]) -> list[str]:
    return [name if name not in names[:n] else f"{name}_{n + 1}" for n, name in enumerate(names)]
