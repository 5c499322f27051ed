"""Read a task's rows from a file, a folder or Python values, and check each one."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from nlpkit.core.data import Column, Row, TaskData
from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.cells import as_row, input_cells
from nlpkit.engine.data.columns import ColumnChoice, Layout, Sample, chosen, known_names
from nlpkit.engine.data.conversations import is_conversation, locate
from nlpkit.engine.data.datasets import Dataset, Folder
from nlpkit.engine.data.datasets import Rows as Rows
from nlpkit.engine.data.formats import labelled, limits, tables
from nlpkit.engine.data.formats.data_file import DataFile
from nlpkit.engine.data.formats.python_rows import iterate_rows as iterate_rows
from nlpkit.engine.files import user_path

Data: TypeAlias = str | Path | Iterable[Any]


def labelled_rows(
    data: Data, task: type[TaskData], choice: ColumnChoice = None, **reading: Any
) -> list[Row]:
    return list(labelled_dataset(data, task, choice, **reading).labelled_rows(task))


def labelled_dataset(
    data: Data,
    task: type[TaskData],
    choice: ColumnChoice = None,
    skip_bad: bool = False,
    **reading: Any,
) -> Rows:
    """`reading` has the keywords of `DataFile`: encoding, header and sheet."""

    def read(path: str | Path, targets: Path | None = None) -> Dataset:
        file, columns, names = DataFile(path, **reading), choice, known_names(task.columns, choice)
        if targets:
            table = _parallel(file, DataFile(targets, **reading), task.columns)
        elif len(task.columns) == 1 and _is_lines(file, choice, names):
            table = tables.line_table(file, keeps_blank=False)
        elif not file.binary_format and (own := _parsed_by(task, file, choice)):
            numbered = [(n, list(row)) for n, row in own.items()]
            table = tables.Table(
                file.name, lambda: iter(numbered), "the task's own", has_header=False
            )
            columns = range(1, len(task.columns) + 1)
        elif labelled.is_fasttext(file):
            table = _fasttext(file, task.columns)
        else:
            table = tables.read_table(file, names, _is_one(task.columns))
            if (wants_spans := _takes_spans(task.columns)) or _takes_labels(task.columns):
                table = labelled.from_label_studio(table, wants_spans)
        return Dataset(table, task.columns, columns, file=file, skip_bad=skip_bad)

    if isinstance(data, str | Path):
        if _takes_labels(task.columns) and not choice and str(data) and user_path(data).is_dir():
            names, open_file = known_names(task.columns, None), partial(DataFile, **reading)
            if classes := labelled.class_folders(user_path(data), names, open_file):
                return Dataset(classes, task.columns, skip_bad=skip_bad)
        return _file_or_folder(data, read, pairs=len(task.columns) > 1)
    items = list(iterate_rows(data))
    required = sum(not column.optional for column in task.columns)
    is_listed = items and isinstance(items[0], list) and not is_conversation(items[0], task.columns)
    if is_listed and required <= len(items[0]) <= len(task.columns):
        choice = choice or range(1, len(items[0]) + 1)
    table = tables.table_of("The data", items, "row", header=reading.get("header"))
    return Dataset(table, task.columns, choice, skip_bad=skip_bad)


def input_dataset(
    data: Data,
    columns: Sequence[Column],
    others: Sequence[Column],
    choice: ColumnChoice,
    **reading: Any,
) -> Rows:
    """Inputs to predict. Each of `columns` is required, and the data may also have `others`."""
    columns = _required(columns)
    if not isinstance(data, str | Path):
        table = tables.table_of(
            "The input", iterate_rows(data), "row", header=reading.get("header")
        )
        return Dataset(table, columns, choice, others)

    def read(path: str | Path, targets: Path | None = None) -> Dataset:
        if not targets:
            return input_file(path, columns, others, choice, **reading)
        file = DataFile(path, **reading)
        table = _parallel(file, DataFile(targets, **reading), [*columns, *others][:2])
        return Dataset(table, columns, choice, others, file=file)

    return _file_or_folder(data, read, pairs=len([*columns, *others]) > 1)


def input_file(
    path: str | Path,
    columns: Sequence[Column],
    others: Sequence[Column],
    choice: ColumnChoice,
    usage: str = "",
    **reading: Any,
) -> Dataset:
    file, names = DataFile(path, **reading), known_names([*columns, *others], choice)
    if _takes_labels(others) and not choice and labelled.is_fasttext(file):
        return Dataset(labelled.fasttext_table(file), columns, None, others, file=file)
    if len(columns) == 1 and _is_lines(file, choice, names):
        return Dataset(tables.line_table(file), columns, file=file)
    table = tables.read_table(file, names, _is_one(columns))
    return Dataset(table, columns, choice, others, file=file, keeps_blank=True, usage=usage)


def checked_rows(
    inputs: Any, columns: Sequence[Column], others: Sequence[Column] = ()
) -> Iterator[Row]:
    """Rows of `columns` from a text, or from any Python rows, read only as they are needed.

    A dict's keys are matched as a file's header is. `others` are columns that it may also have.
    """
    columns, layout, keys = _required(columns), Layout({}), list[Any]()
    is_one = isinstance(inputs, str) or is_conversation(inputs, columns)
    for n, item in enumerate(iterate_rows([inputs] if is_one else inputs), 1):
        values = item if isinstance(item, list) else [item]
        if isinstance(item, dict) and not item.keys() <= set(keys):
            keys += [name for name in item if name not in keys]
            header, first = list(map(str, keys)), [item.get(name) for name in keys]
            sample = Sample(f"Input {n}", header, [first], range(1, len(keys) + 1))
            layout = locate(sample, columns, None, others)
        try:
            if isinstance(item, dict) and item:
                values = layout.values(input_cells(item, keys), item)
            yield as_row(values, columns)
        except NlpkitError as error:
            raise NlpkitError(f"Input {n}: {error}.") from error


def _required(columns: Sequence[Column]) -> list[Column]:
    return [replace(column, optional=False) for column in columns]


def _parsed_by(task: type[TaskData], file: DataFile, choice: ColumnChoice) -> dict[int, Row] | None:
    lines = file.lines(clip=limits.LINE_CHARACTERS)
    try:
        return task.parse_columns(lines, chosen(choice))
    except NlpkitError as error:
        if file.name in str(error):
            raise
        raise NlpkitError(f"{file.name}: {error}") from error


def _is_one(columns: Sequence[Column]) -> bool:
    return sum(not column.optional for column in columns) == 1


def _is_lines(file: DataFile, choice: ColumnChoice, names: Collection[str]) -> bool:
    """For one column, a .txt is one text a line. So is a pipe, unless it names its columns."""
    if choice or file.binary_format or file.header:
        return False
    return file.suffix in (".txt", ".md") if file.suffix else not tables.names_columns(file, names)


def _parallel(sources: DataFile, targets: DataFile, columns: Sequence[Column]) -> tables.Table:
    required = [column for column in columns if not column.optional]
    first, second, *_ = required if len(required) > 1 else columns
    return tables.parallel_table(sources, targets, [first.name, second.name])


def _takes_labels(columns: Sequence[Column]) -> bool:
    return any(own.kind in ("label", "labels") and not own.optional for own in columns[-1:])


def _takes_spans(columns: Sequence[Column]) -> bool:
    last = columns[-1]
    return last.kind == "spans" or (last.kind == "texts" and dict in last.takes)


def _fasttext(file: DataFile, columns: Sequence[Column]) -> tables.Table:
    if not _takes_labels(columns):
        raise NlpkitError(
            f"{file.name} is in fastText's format, which holds texts with their labels. This task "
            f"reads {' and '.join(column.name for column in columns)}."
        )
    return labelled.fasttext_table(file)


def _file_or_folder(path: str | Path, read: Callable[..., Dataset], pairs: bool) -> Rows:
    folder = user_path(path)
    return Folder(folder, read, pairs) if str(path) and folder.is_dir() else read(path)
