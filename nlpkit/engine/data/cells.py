"""Check a row's cells, and turn them into the texts that a task is given."""

import math
import re
from collections.abc import Sequence
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Row
from nlpkit.engine.data.formats import limits

_SURROGATE = re.compile("[\ud800-\udfff]")


class ShownValue(str):
    """A workbook's number as the text that it shows. Records carry its `value`."""

    value: Any


def as_row(cells: Sequence[Any], columns: Sequence[Column]) -> Row:
    if len(cells) != len(columns):
        names = ", ".join(column.name for column in columns)
        raise NlpkitError(f"it needs {names}, and has {len(cells)} value{'s' * (len(cells) != 1)}")
    return tuple(map(_as_value, cells, columns))


def input_cells(row: dict[Any, Any] | list[Any], keys: Sequence[Any]) -> list[Any]:
    """The cells of a row to predict, where a null is an empty input but an absent key is not."""
    if isinstance(row, dict):
        return ["" if row.get(name, "") is None else row.get(name) for name in keys]
    return ["" if cell is None else cell for cell in row]


def has_surrogate(value: Any) -> bool:
    """Whether it holds half of a character, which can't be written as UTF-8."""
    if isinstance(value, str):
        return not value.isascii() and bool(_SURROGATE.search(value))
    if isinstance(value, dict):
        return any(map(has_surrogate, value.items()))
    return isinstance(value, list | tuple) and any(map(has_surrogate, value))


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
    if has_surrogate(cell):
        raise NlpkitError(f"the {column.name} holds half of a character")
    return str(cell)
