"""The checked rows of one table, or of a folder of them."""

import logging
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from nlpkit.core.data import Column, Row, TaskData
from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.cells import ShownValue, as_row, has_surrogate, input_cells, lacks_value
from nlpkit.engine.data.columns import (
    UNLABELLED,
    ColumnChoice,
    Layout,
    Sample,
    chosen,
    key,
    known_names,
)
from nlpkit.engine.data.conversations import locate, with_whole_conversations
from nlpkit.engine.data.formats.data_file import DataFile
from nlpkit.engine.data.formats.folders import folder_parts
from nlpkit.engine.data.formats.tables import Table, leading
from nlpkit.engine.data.header_row import Heading, find_heading

logger = logging.getLogger(__name__)

Record: TypeAlias = dict[str, Any]
_Entry: TypeAlias = tuple[Row, list[Any], Any]
"""A row, the table's cells for it, and the row as the table gave it."""

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 2_000_000
_ROWS_PAST_A_BAD_ONE, _FILES_NAMED = 10_000, 5


class Rows(ABC):
    """A source of rows. Each pass reads them again, so they may be larger than memory."""

    name: str
    skipped = 0
    """Bad rows left out in the last pass, if that was asked for."""

    @abstractmethod
    def rows(self, task: type[TaskData] | None = None) -> Iterator[Row]:
        """With a `task`, each row must also be full, and pass the task's check."""

    @abstractmethod
    def entries(self) -> Iterator[tuple[Row, Record]]:
        """Each row, with every column that the data has for it."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The format, the encoding, and the column that each of the task's was read from."""

    def records(self) -> Iterator[Record]:
        """Every column of each row, to carry along to the output."""
        return (record for _, record in self.entries())

    def labelled_rows(self, task: type[TaskData]) -> Iterator[Row]:
        is_empty = True
        for row in self.rows(task):
            is_empty = False
            yield row
        if is_empty:
            raise NlpkitError(f"{self.name} has no rows.")


class Dataset(Rows):
    """The columns of one table that a task reads."""

    def __init__(
        self,
        table: Table,
        columns: Sequence[Column],
        choice: ColumnChoice = None,
        others: Sequence[Column] = (),
        *,
        file: DataFile | None = None,
        skip_bad: bool = False,
        keeps_blank: bool = False,
        usage: str = "",
    ) -> None:
        """`others` are columns that the table may also have."""
        table = with_whole_conversations(table, columns)
        self.name, self._table, self._file, self._skip_bad = table.name, table, file, skip_bad
        self._keeps_blank = keeps_blank
        numbered = _first(
            (place, row)
            for place, row in table.rows()
            if row != [] and not isinstance(row, NlpkitError)
        )
        self._objects = bool(numbered) and isinstance(numbered[0][1], dict)
        self._heading = self._find_heading(numbered, [*columns, *others], choice)
        header = self._heading.header and [str(cell).strip() for cell in self._heading.header]
        if has_surrogate(header):
            raise NlpkitError(f"{self._where(self._heading.end)} holds half of a character.")
        keys = {name: None for _, row in numbered if isinstance(row, dict) for name in row}
        self._keys = [name for name in keys if self._objects and not has_surrogate(name)]
        self._header = header = list(map(str, self._keys)) if self._objects else header
        widths = Counter(len(row) for place, row in numbered if place > self._heading.end)
        self._width = (
            len(header) if header else max(widths, key=lambda w: (widths[w], w), default=0)
        )
        self._numbers = table.numbers or range(1, self._width + 1)
        rows = _first(found[1] for found in self._cells() if not isinstance(found, str))
        sample = Sample(table.name, header, rows, self._numbers, usage)
        spare = 0 if table.spaced else len(others)
        self._layout = locate(sample, columns, choice, others, spare) if rows else Layout({})
        self.places = self._layout.places
        self._names = self._record_names()

    def _find_heading(
        self, numbered: list[tuple[int, Any]], columns: Sequence[Column], choice: ColumnChoice
    ) -> Heading:
        table, known = self._table, known_names(columns, choice)
        if not numbered or self._objects:
            return Heading()
        if table.is_ours:
            return Heading(*numbered[0])
        if table.delimited:
            asked = {part for part in chosen(choice) if not part.isdigit()}
            return find_heading(table, numbered, known, asked)
        place, first = numbered[0]
        has_names = self._file is not None and len({*map(key, first)} & known) > 1
        is_header = has_names if table.has_header is None else table.has_header
        return Heading(place, first) if is_header else Heading()

    def _record_names(self) -> list[str]:
        names = [f"column{number}" for number in self._numbers]
        if self._header:
            # pandas and R leave the row numbers unnamed.
            names = [a or b for a, b in zip(self._header, ["id", *names[1:]], strict=True)]
        elif len(self.places) == 1:
            names[next(iter(self.places.values()))] = "input"
        return [f"{a}_{n + 1}" if a in names[:n] else a for n, a in enumerate(names)]

    def rows(self, task: type[TaskData] | None = None) -> Iterator[Row]:
        return (row for row, _, _ in self._checked(task))

    def entries(self) -> Iterator[tuple[Row, Record]]:
        return ((row, self._record(cells, original)) for row, cells, original in self._checked())

    def raw_entries(self) -> Iterator[tuple[Any, Record]]:
        """The one column's cells as the file has them, which may be lists or numbers."""
        for found in self._cells():
            if isinstance(found, str):
                raise NlpkitError(found)
            _, cells, original = found
            cell = cells[next(iter(self.places.values()))]
            yield str(cell) if isinstance(cell, str) else cell, self._record(cells, original)

    def describe(self) -> dict[str, Any]:
        file = self._file
        columns = {
            column.name: (self._header and self._header[index]) or self._numbers[index]
            for column, index in self.places.items()
        }
        if self._layout.instruction is not None:
            first = next(iter(columns))
            columns[first] = f"instruction + {columns[first]}"
        return {
            "format": self._table.format,
            "encoding": file.encoding_name if file and not file.binary_format else None,
            "columns": columns,
            "skipped": self.skipped,
        }

    def _record(self, cells: list[Any], original: Any) -> Record:
        values = (cell.value if isinstance(cell, ShownValue) else cell for cell in cells)
        record = dict(zip(self._names, values, strict=True))
        return record | original if isinstance(original, dict) else record

    def _checked(self, task: type[TaskData] | None = None) -> Iterator[_Entry]:
        self.skipped, good, first_bad = 0, 0, ""
        attempts = self._attempts(task)
        for found in attempts:
            if not isinstance(found, str):
                good += 1
                yield found
            elif self._skip_bad:
                self.skipped, first_bad = self.skipped + 1, first_bad or found
            elif task:
                later = [isinstance(other, str) for other in islice(attempts, _ROWS_PAST_A_BAD_ONE)]
                _refuse_most_bad(found, 1 + sum(later), good + 1 + len(later), task)
                offer = "Fix it, or add --set skip_bad_rows=true to leave such rows out."
                raise NlpkitError(f"{found} {offer}")
            else:
                raise NlpkitError(found)
        if self.skipped:
            _refuse_most_bad(first_bad, self.skipped, good + self.skipped, task)
            logger.warning("%d bad rows are left out. The first: %s", self.skipped, first_bad)

    def _attempts(self, task: type[TaskData] | None) -> Iterator[_Entry | str]:
        """Yield each row, or for a bad row the message that says what is wrong with it."""
        columns, layout = list(self.places), self._layout
        # Decoding has already checked every character of a delimited file.
        may_hold_halves = not self._table.delimited or self._table.unit != "line"
        for found in self._cells():
            if isinstance(found, str):
                yield found
                continue
            place, cells, original = found
            read = input_cells(original, self._keys) if not task and None in cells else cells
            try:
                row = as_row(own := layout.values(read, original), columns)
                if may_hold_halves and has_surrogate(original):
                    raise NlpkitError("a column holds half of a character")
                if task:
                    for value, cell, column in zip(row, own, columns, strict=True):
                        if lacks_value(value, cell, column):
                            raise NlpkitError(f"the {column.name} is empty")
                    task.check(row)
            except NlpkitError as error:
                yield f"{self._where(place)}: {str(error).removesuffix('.')}."
            else:
                yield row, cells, original

    def _where(self, place: int) -> str:
        return f"{self.name}, {self._table.unit} {place}"

    def _cells(self) -> Iterator[tuple[int, list[Any], Any] | str]:
        """Each row's place, its cells and the row as the table gave it, or what is wrong."""
        width, objects, heading, blanks = self._width, self._objects, self._heading, list[int]()
        for place, row in self._table.rows():
            is_above = place <= heading.end and not isinstance(row, NlpkitError)
            if is_above or (row == heading.header and width > 1 and not self._table.is_ours):
                continue  # files that were joined repeat their header
            if row == [] and self._file:
                # Among the rows of a single column, a blank one is an empty input.
                blanks += [place] * (self._keeps_blank and width == 1)
                continue
            yield from ((blank, [""], [""]) for blank in blanks)
            blanks.clear()
            if isinstance(row, NlpkitError):
                yield str(row)
            elif isinstance(row, dict) != objects:
                yield f"{self._where(place)} is of another kind than the first."
            elif objects:
                yield place, [row.get(name) for name in self._keys], row
            elif len(row) >= width and all(cell == "" for cell in row[width:]):
                yield place, row[:width], row
            elif row != [""] or not self._file:
                too_many = self._table.unit == "line" and self._table.delimited and len(row) > width
                yield (
                    f"{self._where(place)} has {len(row)} columns where {width} are expected."
                    + " Quote a text that contains the separator." * too_many
                )


def _first(rows: Iterable[Any]) -> list[Any]:
    return leading(rows, _SAMPLE_ROWS, _SAMPLE_CHARACTERS)


def _refuse_most_bad(first: str, bad: int, count: int, task: type[TaskData] | None) -> None:
    """When most rows fail, the file is being misread, and skipping them would hide that."""
    if 2 * bad <= count:
        return
    last = task.columns[-1].name if task and task.columns[1:] else None
    is_unlabelled = first.endswith((f"the {last} is empty.", f"the {last} is missing."))
    advice = UNLABELLED if is_unlabelled else "Check the file's format and columns."
    share = f" {bad} of {count} rows are bad, which is too many to leave out." * (count > 1)
    raise NlpkitError(f"{first}{share} {advice}")


class Folder(Rows):
    """The rows of every data file within a folder, in the order of the files' paths."""

    def __init__(self, path: Path, read: Callable[..., Dataset], pairs: bool) -> None:
        """`read` takes a file or, with `pairs`, a file of sources and its file of targets."""
        self.name, self._root, self._read = str(path), path, read
        self._parts, self._left = folder_parts(path, pairs)
        if not self._parts:
            raise NlpkitError(
                f"{path} holds no .txt, .csv, .tsv, .json(l), .xlsx or .parquet file of data."
            )
        self._files = [" with ".join(part) for part in self._parts]
        left = f" Left out: {_some(self._left)}." * bool(self._left)
        logger.info("%s: reading %s.%s", path, _some(self._files), left)

    def _datasets(self) -> Iterator[Dataset]:
        return (self._read(*(self._root / name for name in part)) for part in self._parts)

    def rows(self, task: type[TaskData] | None = None) -> Iterator[Row]:
        self.skipped, columns = 0, None
        for dataset in self._datasets():
            if dataset.places and (columns := columns or list(dataset.places)) != [*dataset.places]:
                raise NlpkitError(f"{dataset.name} has other columns than the files before it.")
            yield from dataset.rows(task)
            self.skipped += dataset.skipped

    def entries(self) -> Iterator[tuple[Row, Record]]:
        spellings: dict[str, str] = {}
        for (name, *_), dataset in zip(self._parts, self._datasets(), strict=True):
            place = {"file": _printable(name)}
            for row, record in dataset.entries():
                alike = {spellings.setdefault(key(k), k): value for k, value in record.items()}
                yield row, place | (alike if len(alike) == len(record) else record)

    def describe(self) -> dict[str, Any]:
        first = next(dataset for dataset in self._datasets() if dataset.places)
        return first.describe() | {
            "files": sum(map(len, self._parts)),
            "read": _some(self._files),
            **({"left_out": _some(self._left)} if self._left else {}),
            "skipped": self.skipped,
        }


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _FILES_NAMED} more" * (len(names) > _FILES_NAMED)
    return _printable(", ".join(names[:_FILES_NAMED])) + more


def _printable(name: str) -> str:
    """Python gives a file name's undecodable bytes as halves of characters."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")
