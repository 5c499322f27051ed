"""A task's rows from a file, a folder or a list, every one checked."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Row, Task
from nlpkit.engine import limits
from nlpkit.engine.data_file import DataFile
from nlpkit.engine.files import user_path
from nlpkit.engine.headers import ColumnChoice, Sample, chosen, key, known_names
from nlpkit.engine.headings import Heading, find_heading
from nlpkit.engine.tables import Table, leading, line_table, names_columns, read_table, table_of

logger = logging.getLogger(__name__)

Data: TypeAlias = str | Path | Iterable[Any]
Record: TypeAlias = dict[str, Any]

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 2_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")
_DATA_FILE = re.compile(r"\.(txt|md|csv|tsv|jsonl?|ndjson|xlsx|parquet|bio|bmes|conll)(\.gz)?$")


class Rows(ABC):
    """Every pass reads them afresh, so they may be larger than memory."""

    name: str
    skipped = 0
    """Bad rows left out in the last pass, if that was asked for."""

    @abstractmethod
    def rows(self, task: type[Task] | None = None) -> Iterator[Row]:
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

    def labelled_rows(self, task: type[Task]) -> Iterator[Row]:
        is_empty = True
        for row in self.rows(task):
            is_empty = False
            yield row
        if is_empty:
            raise NlpkitError(f"{self.name} has no {'good ' * bool(self.skipped)}rows.")

    def count(self) -> int:
        """Read it all once, so that a bad row is found before any work is done."""
        return sum(1 for _ in self.rows())


class Dataset(Rows):
    """Some columns of a table."""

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
        self.name, self._table, self._file, self._skip_bad = table.name, table, file, skip_bad
        self._keeps_blank, self._first_bad = keeps_blank, ""
        numbered = _first(
            (place, row)
            for place, row in table.rows()
            if row != [] and not isinstance(row, NlpkitError)
        )
        top = [row for _, row in numbered]
        known = known_names([*columns, *others], choice)
        self._objects = bool(top) and isinstance(top[0], dict)
        heading = Heading()
        if top and table.delimited:
            heading = find_heading(numbered, known)
        elif top and file and not self._objects and len({*map(key, top[0])} & known) > 1:
            heading = Heading(numbered[0][0], top[0])
        if heading.warning:
            logger.warning("%s: %s", self._where(heading.end), heading.warning)
        header = heading.header and [str(cell).strip() for cell in heading.header]
        if self._objects:
            keys = (str(name) for row in top if isinstance(row, dict) for name in row)
            header = list(dict.fromkeys(keys))
        self._heading, self._header = heading, header
        widths = Counter(len(row) for place, row in numbered if place > heading.end)
        self._width = (
            len(header) if header else max(widths, key=lambda w: (widths[w], w), default=0)
        )
        rows = _first(cells for _, cells, _ in self._cells())
        sample = Sample(table.name, header, rows, usage)
        self.places = (
            sample.locate(columns, choice, 0 if table.spaced else len(others)) if rows else {}
        )
        names = [name or "id" for name in header or []]
        names = names or [f"column{n + 1}" for n in range(self._width)]
        if not header and len(self.places) == 1:
            names[next(iter(self.places.values()))] = "input"
        self._names = [f"{a}_{n + 1}" if a in names[:n] else a for n, a in enumerate(names)]

    def rows(self, task: type[Task] | None = None) -> Iterator[Row]:
        return (row for row, _, _ in self._checked(task))

    def entries(self) -> Iterator[tuple[Row, Record]]:
        return ((row, self._record(cells, original)) for row, cells, original in self._checked())

    def raw_entries(self) -> Iterator[tuple[Any, Record]]:
        """The one column's cells as the file has them, which may be lists or numbers."""
        for _, cells, original in self._cells():
            yield cells[next(iter(self.places.values()))], self._record(cells, original)

    def _record(self, cells: list[Any], original: Any) -> Record:
        record = dict(zip(self._names, cells, strict=True))
        return record | original if isinstance(original, dict) else record

    def _checked(self, task: type[Task] | None = None) -> Iterator[tuple[Row, list[Any], Any]]:
        columns, indices = list(self.places), list(self.places.values())
        for place, cells, original in self._cells():
            values = [cells[index] for index in indices]
            if not task and None in values:  # a null is an empty input, but an absent key is not
                keys = (self._header[index] if self._header else None for index in indices)
                nulls = [name is None or name in original for name in keys]
                values = [
                    "" if v is None and null else v for v, null in zip(values, nulls, strict=True)
                ]
            try:
                row = as_row(values, columns)
                if task:
                    if empty := [c.name for c, cell in zip(columns, row, strict=True) if not cell]:
                        raise NlpkitError(f"the {empty[0]} is empty")
                    task.check(row)
            except NlpkitError as error:
                self._refuse(f"{self._where(place)}: {error}.", offers_to_skip=bool(task))
            else:
                yield row, cells, original
        if self.skipped:
            logger.warning("%d bad rows are left out. The first: %s", self.skipped, self._first_bad)

    def describe(self) -> dict[str, Any]:
        is_text = self._file and not self._file.binary_format
        return {
            "format": self._table.format,
            "encoding": self._file.encoding.replace("_", "-") if self._file and is_text else None,
            "columns": {
                column.name: (self._header and self._header[index]) or index + 1
                for column, index in self.places.items()
            },
            "skipped": self.skipped,
        }

    def _where(self, place: int) -> str:
        return f"{self.name}, {self._table.unit} {place}"

    def _refuse(self, problem: str, offers_to_skip: bool = False) -> None:
        if not self._skip_bad:
            offer = " Mend it, or add --set skip_bad_rows=true to leave such rows out."
            raise NlpkitError(problem + offer * offers_to_skip)
        if not self.skipped:
            self._first_bad = problem
        self.skipped += 1

    def _cells(self) -> Iterator[tuple[int, list[Any], Any]]:
        width, objects, blanks = self._width, self._objects, list[int]()
        self.skipped, heading = 0, self._heading
        for place, row in self._table.rows():
            if place <= heading.end and row != [] and heading.doubt:
                self._refuse(f"{self._where(place)} {heading.doubt}")
            if place <= heading.end or (row == heading.header and width > 1):
                continue  # files that were joined repeat their header
            if row == [] and self._file:
                # Among the rows of a single column, a blank one is an empty input.
                blanks += [place] * (self._keeps_blank and width == 1)
                continue
            yield from ((blank, [""], [""]) for blank in blanks)
            blanks.clear()
            if isinstance(row, NlpkitError):
                self._refuse(str(row))
            elif isinstance(row, dict) != objects:
                self._refuse(f"{self._where(place)} is of another kind than the first.")
            elif objects:
                yield place, [row.get(name) for name in self._header or ()], row
            elif len(row) >= width and all(cell == "" for cell in row[width:]):
                yield place, row[:width], row
            elif row != [""]:
                too_many = self._table.unit == "line" and self._table.delimited and len(row) > width
                self._refuse(
                    f"{self._where(place)} has {len(row)} columns where {width} are expected."
                    + " Quote a text that contains the separator." * too_many
                )


def _first(rows: Iterable[Any]) -> list[Any]:
    return leading(rows, _SAMPLE_ROWS, _SAMPLE_CHARACTERS)


class Folder(Rows):
    """The rows of every data file within a folder, in the order of the files' paths."""

    def __init__(self, path: Path, read: Callable[[Path], Dataset]) -> None:
        self.name, self._root, self._read = str(path), path, read
        files = sorted(file for file in path.rglob("*") if file.is_file())
        # Hidden files, READMEs, and the locks that Excel leaves beside an open workbook.
        files = [
            f
            for f in files
            if not re.search(r"(^|/)(\.|~\$|README)", f.relative_to(path).as_posix())
        ]
        self._files = [file for file in files if _DATA_FILE.search(file.name.lower())]
        if not self._files:
            raise NlpkitError(
                f"{path} holds no .txt, .csv, .tsv, .json(l), .xlsx or .parquet file."
            )
        if others := sorted(set(files) - set(self._files)):
            logger.warning("%d files, such as %s, aren't data files.", len(others), others[0])

    def rows(self, task: type[Task] | None = None) -> Iterator[Row]:
        self.skipped, columns = 0, None
        for dataset in map(self._read, self._files):
            if dataset.places and (columns := columns or list(dataset.places)) != [*dataset.places]:
                raise NlpkitError(f"{dataset.name} has other columns than the files before it.")
            yield from dataset.rows(task)
            self.skipped += dataset.skipped

    def entries(self) -> Iterator[tuple[Row, Record]]:
        spellings: dict[str, str] = {}
        for file in self._files:
            place = {"file": file.relative_to(self._root).as_posix()}
            for row, record in self._read(file).entries():
                alike = {spellings.setdefault(key(k), k): value for k, value in record.items()}
                yield row, place | (alike if len(alike) == len(record) else record)

    def describe(self) -> dict[str, Any]:
        first = next(dataset for dataset in map(self._read, self._files) if dataset.places)
        return first.describe() | {"files": len(self._files), "skipped": self.skipped}


def labelled_rows(
    data: Data, task: type[Task], choice: ColumnChoice = None, **reading: Any
) -> list[Row]:
    return list(labelled_dataset(data, task, choice, **reading).labelled_rows(task))


def labelled_dataset(
    data: Data,
    task: type[Task],
    choice: ColumnChoice = None,
    skip_bad: bool = False,
    **reading: Any,
) -> Rows:
    def read(path: str | Path) -> Dataset:
        file, columns, names = DataFile(path, **reading), choice, known_names(task.columns, choice)
        lines = file.lines(clip=limits.LINE_CHARACTERS)
        if len(task.columns) == 1 and _is_lines(file, choice, names):
            table = line_table(file, keeps_blank=False)
        elif not file.binary_format and (
            own := task.parse_columns(lines, chosen(choice)) if choice else task.parse(lines)
        ):
            numbered = [(n, list(row)) for n, row in own.items()]
            table = Table(file.name, lambda: iter(numbered), "the task's own")
            columns = range(1, len(task.columns) + 1)
        else:
            table = read_table(file, names, _is_one(task.columns))
        return Dataset(table, task.columns, columns, file=file, skip_bad=skip_bad)

    if isinstance(data, str | Path):
        return _file_or_folder(data, read)
    items = list(iterate_rows(data))
    if items and isinstance(items[0], list | tuple) and len(items[0]) <= len(task.columns):
        choice = choice or range(1, len(items[0]) + 1)
    return Dataset(table_of("The data", items, "row"), task.columns, choice, skip_bad=skip_bad)


def input_dataset(
    data: Data,
    columns: Sequence[Column],
    others: Sequence[Column],
    choice: ColumnChoice,
    **reading: Any,
) -> Rows:
    """Rows of `columns`, none of them optional."""
    columns = [replace(column, optional=False) for column in columns]
    if not isinstance(data, str | Path):
        return Dataset(table_of("The input", iterate_rows(data), "row"), columns, choice, others)
    return _file_or_folder(data, lambda path: input_file(path, columns, others, choice, **reading))


def input_file(
    path: str | Path,
    columns: Sequence[Column],
    others: Sequence[Column],
    choice: ColumnChoice,
    usage: str = "",
    **reading: Any,
) -> Dataset:
    file, names = DataFile(path, **reading), known_names([*columns, *others], choice)
    if len(columns) == 1 and _is_lines(file, choice, names):
        return Dataset(line_table(file), columns, file=file)
    table = read_table(file, names, _is_one(columns))
    return Dataset(table, columns, choice, others, file=file, keeps_blank=True, usage=usage)


def _is_one(columns: Sequence[Column]) -> bool:
    return sum(not column.optional for column in columns) == 1


def _is_lines(file: DataFile, choice: ColumnChoice, names: Collection[str]) -> bool:
    """For one column, a .txt is one text a line. So is a pipe, unless it names its columns."""
    if choice or file.binary_format:
        return False
    return file.suffix in (".txt", ".md") if file.suffix else not names_columns(file, names)


def _file_or_folder(path: str | Path, read: Callable[[Any], Dataset]) -> Rows:
    folder = user_path(path)
    return Folder(folder, read) if str(path) and folder.is_dir() else read(path)


def iterate_rows(data: Iterable[Any]) -> Iterator[Any]:
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        raise NlpkitError("Give a list of rows. A dict or a DataFrame would be read as its keys.")
    return iter(data)


def as_row(cells: Sequence[Any], columns: Sequence[Column]) -> Row:
    if len(cells) != len(columns):
        names = ", ".join(column.name for column in columns)
        raise NlpkitError(f"it needs {names}, and has {len(cells)} value{'s' * (len(cells) != 1)}")
    return tuple(map(_as_value, cells, columns))


def _as_value(cell: Any, column: Column) -> str | tuple[str, ...]:
    if isinstance(cell, list | tuple) and list in column.takes:
        _as_text("".join(map(str, cell)), column)
        return tuple(map(str, cell))
    return _as_text(cell, column)


def _as_text(cell: Any, column: Column) -> str:
    if not isinstance(cell, str):
        # A table with a gap in a column of integers makes them floats.
        if isinstance(cell, float) and math.isnan(cell):
            cell = None
        elif isinstance(cell, float) and cell.is_integer() and int in column.takes:
            cell = int(cell)
        if type(cell) not in column.takes:
            if cell is None:
                raise NlpkitError(f"the {column.name} is missing")
            raise NlpkitError(f"the {column.name} column takes text, not {str(cell)[:60]}")
        cell = str(cell)
    if len(cell) > limits.TEXT_CHARACTERS:
        raise NlpkitError(f"the {column.name} has over {limits.TEXT_CHARACTERS:,} characters")
    if _SURROGATE.search(cell):
        raise NlpkitError(f"the {column.name} holds half of a character")
    return str(cell)
