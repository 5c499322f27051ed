"""A task's rows from a file or a list, every one checked."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import LIST_SEPARATOR, Column, Row, Task
from nlpkit.engine.headers import ColumnChoice, Sample, header_row, known_names
from nlpkit.engine.tables import Table, line_table, read_table, table_of
from nlpkit.engine.text_file import TextFile

Data: TypeAlias = str | Path | Iterable[Any]
Record: TypeAlias = dict[str, Any]

_SAMPLE_ROWS = 1000
_SURROGATE = re.compile("[\ud800-\udfff]")


class Dataset:
    """Some columns of a table. Every pass reads it afresh, so a file may be larger than memory."""

    def __init__(
        self,
        table: Table,
        columns: Sequence[Column],
        choice: ColumnChoice = None,
        others: Sequence[Column] = (),
    ) -> None:
        """`others` are columns that the table may also have."""
        self._table = table
        top = [row for _, row in islice(table.rows(), _SAMPLE_ROWS)]
        self._skipped, header = 0, None
        if top and isinstance(top[0], dict):
            header = list(dict.fromkeys(k for row in top if isinstance(row, dict) for k in row))
        elif top and table.delimited:
            at = header_row(top, known_names([*columns, *others], choice))
            if at is not None:
                self._skipped, header = at + 1, [cell.strip() for cell in top[at]]
        self._header = header
        widths = Counter(len(row) for row in top)
        self._width = (
            len(header) if header else max(widths, key=lambda w: (widths[w], w), default=0)
        )
        rows = [cells for _, cells, _ in islice(self._cells(), _SAMPLE_ROWS)]
        sample = Sample(table.name, header, rows)
        self.places = sample.locate(columns, choice, len(others)) if rows else {}
        names = [name or "id" for name in header or []]
        names = names or [f"column{n + 1}" for n in range(self._width)]
        if not header and len(self.places) == 1:
            names[next(iter(self.places.values()))] = "input"
        self._names = [f"{a}_{n + 1}" if a in names[:n] else a for n, a in enumerate(names)]

    def rows(self, task: type[Task] | None = None) -> Iterator[Row]:
        """With a `task`, each row must also be full, and pass the task's check."""
        columns, indices = list(self.places), list(self.places.values())
        for place, cells, _ in self._cells():
            try:
                row = as_row([cells[index] for index in indices], columns)
                if task:
                    if "" in row:
                        raise NlpkitError(f"the {columns[row.index('')].name} is empty")
                    task.check(row)
            except NlpkitError as error:
                raise NlpkitError(f"{self._where(place)}: {error}.") from error
            yield row

    def records(self) -> Iterator[Record]:
        """Every column of each row, to carry along to the output."""
        for _, cells, original in self._cells():
            record = dict(zip(self._names, cells, strict=True))
            yield record | original if isinstance(original, dict) else record

    def values(self) -> Iterator[Any]:
        """The one column's cells, as the file has them."""
        return (cells[index] for _, cells, _ in self._cells() for index in self.places.values())

    def count(self) -> int:
        """Read it all once, so that a bad row is found before any work is done."""
        return sum(1 for _ in self.rows())

    def _where(self, place: int) -> str:
        return f"{self._table.name}, {self._table.unit} {place}"

    def _cells(self) -> Iterator[tuple[int, list[Any], Any]]:
        width, objects = self._width, bool(self._header) and not self._table.delimited
        for place, row in islice(self._table.rows(), self._skipped, None):
            if isinstance(row, dict) != objects:
                raise NlpkitError(f"{self._where(place)} is of another kind than the first.")
            cells = [row.get(name) for name in self._header or ()] if objects else row
            if len(cells) < width or any(cell != "" for cell in cells[width:]):
                too_many = self._table.delimited and len(cells) > width
                raise NlpkitError(
                    f"{self._where(place)} has {len(cells)} columns where {width} are expected."
                    + " Quote a text that contains the separator." * too_many
                )
            yield place, cells[:width], row


def labelled_rows(data: Data, task: type[Task], choice: ColumnChoice = None) -> list[Row]:
    if isinstance(data, str | Path):
        file = TextFile(data)
        if own := task.parse(file.lines()):
            table = Table(file.name, lambda: ((n, list(row)) for n, row in own.items()))
            choice = range(1, len(task.columns) + 1)
        else:
            table = read_table(file, known_names(task.columns, choice))
    else:
        items = list(iterate_rows(data))
        table = table_of("The data", items, "row")
        if items and isinstance(items[0], list | tuple) and len(items[0]) <= len(task.columns):
            choice = choice or range(1, len(items[0]) + 1)
    rows = list(Dataset(table, task.columns, choice).rows(task))
    if not rows:
        raise NlpkitError(f"{table.name} has no rows.")
    return rows


def input_dataset(
    data: Data, columns: Sequence[Column], others: Sequence[Column], choice: ColumnChoice
) -> Dataset:
    """Rows of `columns`, none of them optional. For one column, a .txt is one text a line."""
    columns = [replace(column, optional=False) for column in columns]
    if not isinstance(data, str | Path):
        return Dataset(table_of("The input", iterate_rows(data), "row"), columns, choice, others)
    file = TextFile(data)
    if len(columns) == 1 and file.suffix == ".txt" and not choice:
        return Dataset(line_table(file), columns)
    return Dataset(
        read_table(file, known_names([*columns, *others], choice)), columns, choice, others
    )


def iterate_rows(data: Iterable[Any]) -> Iterator[Any]:
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        raise NlpkitError("Give a list of rows. A dict or a DataFrame would be read as its keys.")
    return iter(data)


def as_row(cells: Sequence[Any], columns: Sequence[Column]) -> Row:
    if len(cells) != len(columns):
        names = ", ".join(column.name for column in columns)
        raise NlpkitError(f"there are {len(cells)} values where it needs {len(columns)} ({names})")
    return tuple(map(_as_text, cells, columns))


def _as_text(cell: Any, column: Column) -> str:
    if not isinstance(cell, str):
        if type(cell) not in column.takes:
            found = "missing" if cell is None else f"not text: {str(cell)[:60]}"
            raise NlpkitError(f"the {column.name} is {found}")
        cell = LIST_SEPARATOR.join(map(str, cell)) if isinstance(cell, list) else str(cell)
    if _SURROGATE.search(cell):
        raise NlpkitError(f"the {column.name} holds half of a character")
    return str(cell)
