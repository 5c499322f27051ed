"""The rows of Excel workbooks and Parquet files."""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.engine import limits
from nlpkit.engine.data_file import DataFile

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1024


def workbook_rows(file: DataFile) -> Iterator[tuple[int, list[str]]]:
    """The first visible sheet that has anything, with cells as the text that they show."""
    import openpyxl  # slow to import

    with file.bytes() as raw, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which aren't read
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(raw).infolist())
            if size > limits.WORKBOOK_BYTES:
                raise NlpkitError(
                    f"{file.name} unpacks to over {limits.WORKBOOK_BYTES:,} bytes. Save it as CSV."
                )
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
            sheets = [s for s in book.worksheets if s.sheet_state == "visible" and any(_cells(s))]
            if sheets[1:]:
                logger.warning(
                    "%s has several sheets. Only %r is read.", file.name, sheets[0].title
                )
            yield from _cells(sheets[0]) if sheets else ()
        except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError, TypeError) as error:
            raise NlpkitError(f"Can't read {file.name} as an Excel workbook: {error}.") from error


def _cells(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs write wrong ones
    for n, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_shown, row))
        while cells and not cells[-1]:
            cells.pop()
        if any(map(str.strip, cells)):
            yield n, cells


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return re.sub("_x([0-9A-F]{4})_", lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        zero_padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(zero_padded[0]) if zero_padded else 0)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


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
