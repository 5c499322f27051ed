"""Write rows of cells as CSV, TSV or an Excel workbook, in which text stays text."""

import csv
import datetime
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError

# A cell that a spreadsheet would run as a formula is guarded with a leading quote. A plain negative
# number is harmless, and text that already looks guarded gets one more quote.
_FORMULA = re.compile(r"'*(?!-[0-9.]+\Z)[=+\-@\t\r]")


def guarded(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    """The inverse of `guarded`, for the cells of a sheet that nlpkit wrote."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MOST_CELL_CHARACTERS, _MOST_ROWS, _MOST_COLUMNS = 32_767, 1_048_575, 16_384
CREATOR = "nlpkit"
"""This marks a workbook that nlpkit wrote, which has a header and whose blank rows are data."""

_ADVICE = "Write .jsonl or .csv."


def write_delimited(path: Path, rows: Iterable[Iterable[Any]], separator: str) -> None:
    cells = ([guarded(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    # Excel needs the byte-order mark to read UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="", errors="backslashreplace") as file:
        csv.writer(file, delimiter=separator).writerows(cells)


def refuse_too_many(rows: int) -> None:
    if rows > _MOST_ROWS:
        raise NlpkitError(f"There are too many rows for Excel: it holds {_MOST_ROWS:,}. {_ADVICE}")


def fitting_excel(records: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the records, and raise an error at the first that a workbook can't hold."""
    for n, record in enumerate(records, 1):
        refuse_too_many(n)
        if len(record) > _MOST_COLUMNS:
            raise NlpkitError(f"There are too many columns for Excel. {_ADVICE}")
        for name, cell in record.items():
            if len(_escaped(cell)) > _MOST_CELL_CHARACTERS:
                raise NlpkitError(f"Row {n}'s {name} is too long for an Excel cell. {_ADVICE}")
        yield record


def write_workbook(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    import openpyxl  # slow to import

    book = openpyxl.Workbook(write_only=True)
    book.properties.creator = CREATOR
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if _has_excel_type(value):
            return value
        made = openpyxl.cell.WriteOnlyCell(sheet, _escaped(value))
        made.data_type = "s"  # even if it starts with =
        return made

    try:
        for row in rows:
            sheet.append(list(map(cell, row)))
    finally:
        book.save(path)  # which also closes the sheet's own scratch file


def _has_excel_type(value: Any) -> bool:
    """Excel keeps 15 digits of a number, and no time zone. The rest is kept as text."""
    if isinstance(value, int | Decimal):
        return len(str(value).strip("-").replace(".", "")) <= 15
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return not getattr(value, "tzinfo", None)
    return value is None


def _escaped(value: Any) -> str:
    return _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
