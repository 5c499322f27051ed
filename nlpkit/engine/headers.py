"""Find a task's columns in a table, by their headers or by their order."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column

logger = logging.getLogger(__name__)

ColumnChoice: TypeAlias = str | int | Sequence[str | int] | None

ID_NAMES = {"id", "index", "idx", "no", "qid", "unnamed:_0", "序号", "编号"}
ID = re.compile(r"[A-Za-z]{0,8}[-_]?[0-9]+(\.0)?|[0-9a-f-]{16,}")


def key(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def chosen(choice: ColumnChoice) -> list[str]:
    parts = str(choice).split(",") if isinstance(choice, str | int) else choice or []
    return [key(part) for part in parts] if choice else []


def known_names(columns: Sequence[Column], choice: ColumnChoice) -> set[str]:
    names = {name for column in columns for name in (column.name, *column.aliases)}
    return names | ID_NAMES | {part for part in chosen(choice) if not part.isdigit()}


@dataclass(frozen=True)
class Sample:
    """The header, if any, and the first rows below it."""

    name: str
    header: list[str] | None
    rows: list[list[Any]]
    usage: str = ""
    """What --columns takes, where that is more than this table's columns."""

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
            if lacking := [column for column in required if column not in named][len(free) :]:
                problem = f"needs {len(required)} columns of text, and has no {lacking[0].name}"
                is_narrow = len(self.rows[0]) < len(required)
                mend = "Add it to each row, after a tab or as a column or key." * is_narrow
                raise self._error(f"{self.name} {problem}.", columns, mend)
            if count > len(columns) + (0 if header else spare):
                raise unclear
            wanted, unnamed = fitting[min(count, len(columns))], iter(free)
            located = {c: named[c] if c in named else next(unnamed) for c in [*wanted, *named]}
        located = {column: located[column] for column in columns if column in located}
        if free and (header or len(self.rows[0]) > 1):
            reading = (f"{self._label(i)} as the {column.name}" for column, i in located.items())
            unread = " or ".join(self._label(i) for i in free if i not in located.values())
            parts = [*reading, *[f"not {unread}"] * bool(unread)]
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
        is_id = name in {"", *ID_NAMES} or (
            all(map(ID.fullmatch, first)) and len(set(first)) > 0.9 * len(first)
        )
        is_constant = name is None and len(first) > 4 and len(set(first)) == 1
        skips = (is_id and len(indices) > 1) or (is_constant and len(indices) > needed)
        return indices[skips:]

    def _label(self, index: int) -> str:
        return repr(self.header[index]) if self.header else f"column {index + 1}"

    def _error(self, problem: str, columns: Sequence[Column], mend: str = "") -> NlpkitError:
        first_row = self.header or [str(cell)[:30] for cell in self.rows[0]]
        shown = ", ".join(f"{n}: {cell!r}" for n, cell in enumerate(first_row, 1))
        wanted = "".join(f"[,{c.name}]" if c.optional else f",{c.name}" for c in columns)
        usage = self.usage or wanted[1:].upper()
        mend = mend or f"Pass --columns {usage}, as names or numbers from 1."
        return NlpkitError(f"{problem} Its columns are {shown}. {mend}")
