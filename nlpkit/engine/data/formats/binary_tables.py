"""The rows of Excel workbooks and Parquet files."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.cells import ShownValue
from nlpkit.engine.data.formats import limits
from nlpkit.engine.data.formats.data_file import DataFile
from nlpkit.engine.data.formats.sheets import CREATOR
from nlpkit.engine.data.row_store import RowStore

_ROWS_AT_ONCE = 1024
_ESCAPES = re.compile("(?:_x[0-9A-F]{4}_)+")


def read_workbook(file: DataFile) -> tuple[RowStore[tuple[int, dict[int, str]]], bool]:
    """Read the chosen sheet, or the only filled one, and say whether nlpkit wrote the workbook.

    Each row is its number, and its filled cells by their column's number.
    """
    import openpyxl  # slow to import

    with file.bytes() as raw, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which aren't read
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(raw).infolist())
            if size > limits.WORKBOOK_BYTES:
                raise NlpkitError(
                    f"{file.name} unpacks to over {limits.WORKBOOK_BYTES:,} bytes. Save it as CSV."
                )
            book = openpyxl.load_workbook(raw, read_only=True)
            is_ours = book.properties.creator == CREATOR and not book.properties.lastModifiedBy
            sheet = _chosen_sheet(file, book)
            rows = _filled(_with_results(file, sheet), keeps_blank=is_ours) if sheet else ()
            # Parsing a workbook is slow, so its rows are stored.
            return RowStore(rows), is_ours
        except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError, TypeError) as error:
            raise NlpkitError(f"Can't read {file.name} as an Excel workbook: {error}.") from error


def _chosen_sheet(file: DataFile, book: Any) -> Any:
    if file.sheet is not None:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if str(file.sheet) not in sheets:
            names = ", ".join(map(repr, sheets))
            raise NlpkitError(f"{file.name} has no sheet {file.sheet!r}. --sheet takes {names}.")
        return sheets[str(file.sheet)]
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    filled = [sheet for sheet in visible if any(_filled(_rows(sheet)))]
    if filled[1:]:
        names = ", ".join(repr(sheet.title) for sheet in filled)
        raise NlpkitError(f"{file.name} has several sheets: {names}. Choose one with --sheet NAME.")
    return filled[0] if filled else None


def _rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs write wrong ones
    return enumerate(sheet.iter_rows(), 1)


def _with_results(file: DataFile, sheet: Any) -> Iterator[tuple[int, Any]]:
    """openpyxl gives either formulas or their results, so a sheet with formulas is parsed twice."""
    with closing(_results(file, sheet.title)) as results:
        for n, row in _rows(sheet):
            if formulas := [cell for cell in row if cell.data_type == "f"]:
                row, absent = next((cells, absent) for at, cells, absent in results if at == n)
                for formula in formulas:
                    result = row[formula.column - 1]
                    if result.data_type == "n" and result.value in absent:
                        raise NlpkitError(
                            f"{file.name}, cell {formula.coordinate} is a formula with no saved "
                            "result. Open the workbook in a spreadsheet program, and save it."
                        )
            yield n, row


def _results(file: DataFile, title: str) -> Generator[tuple[int, Any, tuple[Any, ...]], None, None]:
    """Yield each row's number, its results, and the values that mean "never computed"."""
    import openpyxl  # slow to import

    with file.bytes() as raw:
        # XlsxWriter, and so pandas, saves 0 for every formula, and asks for them to be computed.
        is_stale = b'fullCalcOnLoad="1"' in zipfile.ZipFile(raw).read("xl/workbook.xml")
        sheet = openpyxl.load_workbook(raw, read_only=True, data_only=True)[title]
        yield from ((n, row, (None, 0) if is_stale else (None,)) for n, row in _rows(sheet))


def _filled(
    rows: Iterator[tuple[int, Any]], keeps_blank: bool = False
) -> Iterator[tuple[int, dict[int, str]]]:
    for n, row in rows:
        cells = {cell.column: _cell_text(cell) for cell in row if cell.value not in (None, "")}
        if keeps_blank or any(map(str.strip, cells.values())):
            yield n, cells


def _cell_text(cell: Any) -> str:
    """The text that Excel displays. A number keeps its value too, unless it is a code like 007."""
    text = _shown(cell)
    if isinstance(cell.value, int | float) and not re.match("-?0[0-9]", text):
        text = ShownValue(text)
        text.value = cell.value
    return text


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPES.sub(_unescaped, value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        zero_padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(zero_padded[0]) if zero_padded else 0)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def _unescaped(match: re.Match[str]) -> str:
    return bytes.fromhex(re.sub("[_x]", "", match[0])).decode("utf-16-be", "surrogatepass")


def parquet_rows(file: DataFile) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow.parquet  # slow to import

    with file.bytes() as raw:
        try:
            table = pyarrow.parquet.ParquetFile(raw)
            names = [n for n in table.schema_arrow.names if not n.startswith("__index_level_")]
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=names)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except pyarrow.ArrowException as error:
            raise NlpkitError(f"Can't read {file.name} as Parquet: {error}") from error
