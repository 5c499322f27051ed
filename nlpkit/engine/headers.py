"""Tell a table's header from its data, and find a task's columns in it."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column

logger = logging.getLogger(__name__)

ColumnChoice: TypeAlias = str | int | Sequence[str | int] | None

_ID_NAMES = {"id", "index", "idx", "no", "qid", "unnamed:_0", "序号", "编号"}
_ID = re.compile(r"[A-Za-z]{0,8}[-_]?[0-9]+|[0-9a-f-]{16,}")
_LATIN_NAME = re.compile(r"[A-Za-z_]{1,20}( [A-Za-z_]{1,12})?[0-9]?")
_CHINESE_NAME = re.compile(
    r"\w{0,2}(评论|情感|问句|相似问|短信|内容|文本|正文|原文|标题|摘要|问题|句子|结果|标签|类别|分类|分数|备注|日期|时间)\w?"
)
_SHORT = re.compile(r"[\w ()（）/#-]{0,10}")
_MOST_TITLE_ROWS, _MOST_WIDE_TITLE_ROWS = 10, 3


def key(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def chosen(choice: ColumnChoice) -> list[str]:
    parts = str(choice).split(",") if isinstance(choice, str | int) else choice or []
    return [key(part) for part in parts] if choice else []


def known_names(columns: Sequence[Column], choice: ColumnChoice) -> set[str]:
    names = {name for column in columns for name in (column.name, *column.aliases)}
    return names | _ID_NAMES | {part for part in chosen(choice) if not part.isdigit()}


def header_row(rows: Sequence[list[str]], known: Collection[str]) -> int | None:
    """The header's index, if there is one. Rows above it are a title, and fill fewer cells."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows[:_MOST_TITLE_ROWS]]
    first = next(n for n, count in enumerate(filled) if count >= min(2, max(filled)))
    for n, row in enumerate(rows[: filled.index(max(filled)) + 1]):
        named = sum(key(cell) in known for cell in row)
        if named >= 2 or (named and n in (0, first) and _is_short(row, rows[n + 1 :], known)):
            return n
    # Below a title that is as wide as the table, only sure names make a header.
    for n, row in enumerate(rows[: _MOST_WIDE_TITLE_ROWS + 1]):
        names = [key(cell) for cell in row if cell.strip()]
        is_sure = len(names) == max(filled) and set(names) <= set(known)
        if is_sure and set(names) - _ID_NAMES and len(rows) >= 2 * n + 2:
            logger.warning("The %d rows above the header %r are taken as a title.", n, row[0])
            return n
    row, rest = rows[first], rows[first + 1 : first + 200]
    numbered = len(row) > 1 and not row[0].strip().isdigit() and all(r[0].isdigit() for r in rest)
    names_only = _all_names(row) and not any(map(_all_names, rest)) and _is_short(row, rest, known)
    if len(row) == 1 and " " in row[0].strip():  # more likely the first text
        names_only = False
    # Below the header, a column of labels repeats a few values, none of them its name.
    columns = [set(cells) for cells in zip(*rest, strict=False)] if len(row) > 1 else []
    labelled = any(4 * len(values) <= len(rest) for values in columns)
    has_number = any(re.fullmatch(r"[-0-9.]+", cell.strip()) for cell in row)
    stands_out = (numbered or labelled) and not has_number and _is_short(row, rest, known)
    return first if rest and (names_only or stands_out) else None


def _is_short(row: list[str], below: Sequence[list[str]], known: Collection[str]) -> bool:
    """Whether the cells could be names. A label such as "no" recurs below; a name doesn't."""
    recurs = any(a.strip() and a == b for other in below for a, b in zip(row, other, strict=False))
    return not recurs and all(
        _SHORT.fullmatch(c) or key(c) in known or _LATIN_NAME.fullmatch(c)
        for c in map(str.strip, row)
    )


def _all_names(row: Sequence[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    return all(_LATIN_NAME.fullmatch(cell) or _CHINESE_NAME.fullmatch(cell) for cell in cells)


@dataclass(frozen=True)
class Sample:
    """The header, if any, and the first rows below it."""

    name: str
    header: list[str] | None
    rows: list[list[Any]]

    def locate(
        self, columns: Sequence[Column], choice: ColumnChoice, spare: int = 0
    ) -> dict[Column, int]:
        """Where each column is. A table with no header may end in `spare` columns to pass over."""
        required = [column for column in columns if not column.optional]
        fitting = {len(required): required, len(columns): list(columns)}
        header = [key(name) for name in self.header or []]
        if parts := chosen(choice):
            places = {str(n + 1): n for n in range(len(self.rows[0]))}
            places |= {name: header.index(name) for name in header}
            if len(parts) not in fitting or not places.keys() >= set(parts):
                raise self._error(f"--columns {','.join(parts)} doesn't fit {self.name}.", columns)
            return dict(zip(fitting[len(parts)], map(places.__getitem__, parts), strict=True))

        named: dict[Column, int] = {}
        for column in columns:
            found = [
                header.index(name) for name in (column.name, *column.aliases) if name in header
            ]
            if found := [index for index in found if index not in named.values()]:
                named[column] = found[0]
        free = [index for index in self._content(len(required)) if index not in named.values()]
        unclear = self._error(f"It isn't clear which columns of {self.name} to read.", columns)
        if named.keys() >= set(required):
            # Another column may be the reference, under a name that we don't know.
            if free and columns[-1] not in named:
                raise unclear
            located = named
        else:
            count = len(named) + len(free)
            if count < len(required):
                raise self._error(f"{self.name} needs {len(required)} columns of text.", columns)
            if count > len(columns) + (0 if header else spare):
                raise unclear
            wanted, unnamed = fitting[min(count, len(columns))], iter(free)
            located = {c: named[c] if c in named else next(unnamed) for c in [*wanted, *named]}
        located = {column: located[column] for column in columns if column in located}
        if free and (header or len(self.rows[0]) > 1):
            reading = (f"{self._label(i)} as the {column.name}" for column, i in located.items())
            unread = (f"not {self._label(i)}" for i in free if i not in located.values())
            parts = [*reading, *unread]
            logger.info("%s: reading %s. --columns changes this.", self.name, ", ".join(parts))
        return located

    def _content(self, needed: int) -> list[int]:
        """Every column but the empty ones, and a leading id or constant."""
        indices = [
            index
            for index, cells in enumerate(zip(*self.rows, strict=True))
            if (self.header and self.header[index]) or any(cell not in ("", None) for cell in cells)
        ] or [0]
        first = [str(row[indices[0]]).strip() for row in self.rows]
        name = key(self.header[indices[0]]) if self.header else None
        is_id = name in {"", *_ID_NAMES} or (
            all(map(_ID.fullmatch, first)) and len(set(first)) > 0.9 * len(first)
        )
        is_constant = name is None and len(first) > 4 and len(set(first)) == 1
        skips = (is_id and len(indices) > 1) or (is_constant and len(indices) > needed)
        return indices[skips:]

    def _label(self, index: int) -> str:
        return f"the column headed {self.header[index]!r}" if self.header else f"column {index + 1}"

    def _error(self, problem: str, columns: Sequence[Column]) -> NlpkitError:
        first_row = self.header or [str(cell)[:30] for cell in self.rows[0]]
        shown = ", ".join(f"{n}: {cell!r}" for n, cell in enumerate(first_row, 1))
        wanted = "".join(f"[,{c.name}]" if c.optional else f",{c.name}" for c in columns)
        return NlpkitError(
            f"{problem} Its columns are {shown}. "
            f"Pass --columns {wanted[1:].upper()}, as names or numbers from 1."
        )
