"""Check a row's cells, and convert each to the value that its column's kind gives a task."""

import math
import re
from collections.abc import Sequence
from typing import Any

from nlpkit.core.data import Column, Row
from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.formats import limits
from nlpkit.engine.data.offsets import are_offsets, entities
from nlpkit.helpers.labels import from_json, is_number, label_list
from nlpkit.helpers.text import TOKEN_SEPARATOR

_SCALARS = (str, int, float, bool)
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    "developer": "system",
}
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")


class ShownValue(str):
    """A workbook's number as the text that it shows. Records carry its `value`."""

    value: Any


class TrimmedLabel(str):
    """A label that had spaces around it. A run's digest of its data uses the `written` form."""

    written: str


class Fields(dict[str, Any]):
    """A span or a message. It can be hashed, so that rows can be kept in sets."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(sorted(self.items())))


def as_row(cells: Sequence[Any], columns: Sequence[Column]) -> Row:
    if len(cells) != len(columns) == 1 and columns[0].kind in ("labels", "texts", "messages"):
        cells = [cells]  # the list is the only column's value, and not a row
    if len(cells) != len(columns):
        names = ", ".join(column.name for column in columns)
        raise NlpkitError(f"it needs {names}, and has {len(cells)} value{'s' * (len(cells) != 1)}")
    return tuple(as_value(*pair, cells[0]) for pair in zip(cells, columns, strict=True))


def as_value(cell: Any, column: Column, first: Any = None) -> Any:
    """`first` is the row's first cell, the text that any spans point into."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        raise NlpkitError(f"the {column.name} is missing")
    match column.kind:
        case "label" if list in column.takes and isinstance(cell, list | tuple | dict):
            return _labels(cell, column)
        case "label":
            return _label(cell, column)
        case "labels":
            return tuple(dict.fromkeys(_labels(cell, column)))
        case "number":
            return _number(cell, column)
        case "texts":
            listed = from_json(cell)
            if dict in column.takes and are_offsets(listed):
                return _spans(listed, column, first)
            texts = listed if isinstance(listed, list | tuple) else [cell] * (cell != "")
            return tuple(_text(text, column, column.takes) for text in texts)
        case "spans":
            return _spans(from_json(cell), column, first)
        case "messages":
            return tuple(_message(item, column) for item in _messages(cell, column))
    if isinstance(cell, list | tuple) and list in column.takes:
        _text("".join(map(str, cell)), column)
        return tuple(map(str, cell))
    return _text(cell, column, column.takes)


def cell_text(value: Any, between: str = "") -> str:
    """A row's value as plain text, to count its characters or to show it."""
    if isinstance(value, tuple):
        return between.join(map(cell_text, value))
    if isinstance(value, dict):
        return str(value.get("content", value.get("text", "")))
    return str(value).replace(TOKEN_SEPARATOR, between)


def row_characters(row: Row) -> int:
    return sum(len(cell_text(value)) for value in row)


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


def _text(cell: Any, column: Column, takes: tuple[type, ...] = _SCALARS) -> str:
    if not isinstance(cell, str):
        # A table with a gap in a column of integers makes them floats.
        if isinstance(cell, float) and cell.is_integer() and int in takes:
            cell = int(cell)
        if type(cell) not in takes:
            raise NlpkitError(f"the {column.name} column takes text, not {str(cell)[:60]}")
        cell = str(cell)
    if len(cell) > limits.TEXT_CHARACTERS:
        raise NlpkitError(f"the {column.name} has over {limits.TEXT_CHARACTERS:,} characters")
    if has_surrogate(cell):
        raise NlpkitError(f"the {column.name} holds half of a character")
    return str(cell)


def _label(cell: Any, column: Column) -> str:
    if isinstance(cell, list | tuple) and column.kind == "label":
        raise NlpkitError(
            f"the {column.name} is a list. That is multi-label classification, and this task "
            "gives a text one label"
        )
    text = _text(cell, column)
    if text == text.strip():
        return text
    label = TrimmedLabel(text.strip())
    label.written = text
    return label


def _labels(cell: Any, column: Column) -> tuple[str, ...]:
    if isinstance(cell, dict):  # as in Label Studio's JSON-MIN
        cell = cell.get("choices", cell)
    return tuple(filter(None, (_label(label, column) for label in label_list(cell))))


def _number(cell: Any, column: Column) -> float:
    if not (text := _text(cell, column).strip()):
        raise NlpkitError(f"the {column.name} is empty")
    if not (is_number(text) and math.isfinite(float(text))):
        raise NlpkitError(f"the {column.name} {text!r:.60} is not a number")
    return float(text)


def _items(cell: Any) -> Sequence[Any]:
    items = from_json(cell)
    return items if isinstance(items, list | tuple) else [items] * (items != "")


def _spans(cell: Any, column: Column, first: Any) -> tuple[Fields, ...]:
    text = first if isinstance(first, str) else None
    return tuple(
        Fields(text=(text or "")[a:b], label=_text(label, column).strip(), start=a, end=b)
        for a, b, label in entities(cell, text, column.name)
    )


def lacks_value(value: Any, cell: Any, column: Column) -> bool:
    """Whether a row to learn from lacks this value. An empty list is an answer: there are none."""
    takes_none = (list if column.kind == "label" else dict) in column.takes and column.kind
    if (takes_none or column.optional) and value == () and cell != "":
        return False
    return not value and column.kind not in ("labels", "spans", "number")


def is_message(item: Any) -> bool:
    """Whether it is in OpenAI's form or in ShareGPT's."""
    keys = item.keys() if isinstance(item, dict) else set[str]()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def are_messages(items: Any) -> bool:
    return isinstance(items, list | tuple) and bool(items) and is_message(items[0])


def _messages(cell: Any, column: Column) -> Sequence[Any]:
    """A text is the user's message, unless it is a sheet's JSON for a list of messages."""
    if isinstance(cell, list | tuple | dict):
        return _items(cell)
    if are_messages(listed := from_json(text := _text(cell, column))):
        return list(listed)
    if isinstance(listed, str) and _OPENS_MESSAGES.match(text):
        raise NlpkitError(f"the {column.name} column has {text!r:.40}, which is not valid JSON")
    return [{"role": "user", "content": text}] if text else []


def _content(content: Any, column: Column) -> str:
    if not isinstance(content, list | tuple):
        return _text(content, column)
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            raise NlpkitError(f"a message holds {part!r:.60}, and only text can be read")
    return _text("".join(map(str, texts)), column)


def _message(item: Any, column: Column) -> Fields:
    # Parquet gives every message the keys of all the others.
    own = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    if own.get("tool_calls") or own.get("function_call"):
        raise NlpkitError("a message calls a tool, which nlpkit doesn't run")
    if not is_message(own) or not isinstance(role := own.pop("role", own.pop("from", None)), str):
        raise NlpkitError(
            f"the {column.name} column takes a JSON list of messages, each with a role and a "
            f"content, not {item!r:.60}"
        )
    content = _content(own.pop("content", own.pop("value", None)), column)
    return Fields({"role": _ROLES.get(role.lower(), role.lower()), "content": content} | own)
