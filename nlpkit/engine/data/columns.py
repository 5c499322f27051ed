"""Find a task's columns in a table, by their headers or by their order."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from nlpkit.core.data import Column
from nlpkit.core.errors import NlpkitError

logger = logging.getLogger(__name__)

ID_NAMES = {"id", "index", "idx", "no", "qid", "unnamed:_0", "序号", "编号"}
LABEL_NAMES = {
    *("label", "labels", "tag", "tags", "category", "class", "sentiment", "intent", "topic"),
    *("topics", "score", "rating", "cat", "标签", "类别", "分类", "情感", "意图", "分数", "评分"),
}
TEXT_NAMES = {
    *("text", "text_a", "text_b", "sentence", "sentence1", "sentence2", "content", "title"),
    *("question", "question1", "question2", "answer", "message", "review", "comment", "summary"),
    *("source", "instruction", "response", "reply"),
    *("文本", "内容", "正文", "原文", "标题", "摘要", "句子", "问题", "问句", "相似问", "答案"),
    *("回答", "评论", "短信", "评论内容", "短信内容", "文本内容"),
}
METADATA_NAMES = {"date", "time", "url", "author", "note", "notes", "split", "日期", "时间", "备注"}
COMMON_NAMES = ID_NAMES | LABEL_NAMES | TEXT_NAMES | METADATA_NAMES

ColumnChoice: TypeAlias = str | int | Sequence[str | int] | None

ID = re.compile(r"[A-Za-z]{0,8}[-_]?[0-9]+(\.0)?|[0-9a-f-]{16,}")
NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?\s*")
UNLABELLED = "Unlabelled rows can't be scored or trained on: get outputs with `nlpkit predict`."
_ID_OF = re.compile(r"(.+)_(?:id|idx|index)|(.+?)(?:编号|序号)|([^\0-\x7f]+)id")


def key(name: Any) -> str:
    """A header as it is compared: in lower case, with underscores between words."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def role(name: str) -> str | None:
    """What a header's key says that its column holds: an id, a label, text or metadata."""
    if found := _ID_OF.fullmatch(name):
        return "label" if found[found.lastindex or 0] in LABEL_NAMES else "id"
    roles = {"id": ID_NAMES, "label": LABEL_NAMES, "text": TEXT_NAMES, "metadata": METADATA_NAMES}
    return next((role for role, names in roles.items() if name in names), None)


def _column_role(column: Column) -> str | None:
    """What a task's column holds, by its kind or else by its name."""
    if column.kind in (None, "texts"):
        return role(column.name)
    return "text" if column.kind in ("text", "messages") else "label"


def chosen(choice: ColumnChoice) -> list[str]:
    parts = str(choice).split(",") if isinstance(choice, str | int) else choice or []
    return [key(part) for part in parts] if choice else []


def known_names(columns: Sequence[Column], choice: ColumnChoice) -> set[str]:
    names = {name for column in columns for name in _names(column)}
    return names | ID_NAMES | {part for part in chosen(choice) if not part.isdigit()}


def _names(column: Column) -> tuple[str, ...]:
    return (column.name, *column.aliases)


@dataclass(frozen=True)
class Layout:
    """Where a table has each of the columns that are read."""

    places: dict[Column, int]
    instruction: int | None = None
    """The place of an instruction, which is put before the first column's text."""

    def values(self, cells: Sequence[Any], original: Any = None) -> list[Any]:
        """`original` is the row as the table gave it."""
        values = [cells[index] for index in self.places.values()]
        if self.instruction is not None:
            parts = [
                part for part in (cells[self.instruction], values[0]) if part not in ("", None)
            ]
            is_text = all(isinstance(part, str | int | float) for part in parts)
            # A list or a dict stays whole, to be refused as any other cell would be.
            values[0] = "\n".join(map(str, parts)) if is_text else {"instruction and input": parts}
        return values


@dataclass(frozen=True)
class Sample:
    """The header, if any, and the first rows below it."""

    name: str
    header: list[str] | None
    rows: list[list[Any]]
    numbers: Sequence[int]
    """The number by which the user knows each column."""
    usage: str = ""
    """What error messages say that --columns takes, if that is not just these columns."""
    aside: Sequence[str] = ()
    """The headers of columns that are read in another way."""

    def locate(
        self,
        columns: Sequence[Column],
        choice: ColumnChoice,
        others: Sequence[Column] = (),
        spare: int = 0,
    ) -> Layout:
        """`others` are columns that the table may also have, and that aren't read.

        A table with no header may end in `spare` columns to pass over.
        """
        if parts := chosen(choice):
            return Layout(self._chosen(columns, parts, others))
        named, instruction = self._named(columns, others)
        aside = [n for n, name in enumerate(self._keys) if name in self.aside]
        taken = {*named.values(), instruction, *aside}
        required = sum(not column.optional for column in columns)
        free = [index for index in self._content(required) if index not in taken]
        theirs = {name for other in others if other not in columns for name in _names(other)}
        free = [n for n in free if not self.header or self._keys[n] not in theirs] or free
        places = named | self._in_order(columns, others, named, free, spare)
        places = {column: places[column] for column in columns if column in places}
        if free and len(self.rows[0]) + bool(self.header) > 1:
            reading = (f"{self._label(i)} as the {column.name}" for column, i in places.items())
            unread = " or ".join(self._label(i) for i in free if i not in places.values())
            parts = [*reading, *[f"not {unread}"] * bool(unread)]
            logger.info("%s: reading %s. --columns changes this.", self.name, ", ".join(parts))
        return Layout(places, instruction)

    @property
    def _keys(self) -> list[str]:
        return [key(name) for name in self.header or []]

    def _chosen(
        self, columns: Sequence[Column], parts: list[str], others: Sequence[Column]
    ) -> dict[Column, int]:
        required = [column for column in columns if not column.optional]
        wanted = required if len(parts) == len(required) else columns
        places = {str(number): n for n, number in enumerate(self.numbers)}
        places |= {name: self._keys.index(name) for name in self._keys}
        if len(parts) != len(wanted) or not places.keys() >= set(parts):
            error = self._error(f"--columns {','.join(parts)} doesn't fit {self.name}.", columns)
            lacks_last = len(parts) > 1 and not others and parts[-1] not in places
            raise NlpkitError(f"{error} {UNLABELLED}") if lacks_last else error
        return dict(zip(wanted, map(places.__getitem__, parts), strict=True))

    def _named(
        self, columns: Sequence[Column], others: Sequence[Column]
    ) -> tuple[dict[Column, int], int | None]:
        """The columns that the header names, and the place of an instruction that precedes one."""
        header, last = self._keys, [*columns, *others][-1]
        # Alpaca's and Dolly's files suit the tasks whose reference is an "output".
        instructs = "instruction" in header and "output" in last.aliases and last != columns[0]
        names = {column: _names(column) for column in columns}
        if instructs:  # Their "text" column is the whole prompt, with the answer in it.
            names[columns[0]] = ("input", "context", *names[columns[0]], "instruction")
            names[last] = (*_names(last), "response")
        named: dict[Column, int] = {}
        for column in columns:
            found = [header.index(name) for name in names[column] if name in header]
            if found := [index for index in found if index not in named.values()]:
                named[column] = found[0]
        instruction = header.index("instruction") if instructs else None
        return named, None if instruction in named.values() else instruction

    def _in_order(
        self,
        columns: Sequence[Column],
        others: Sequence[Column],
        named: dict[Column, int],
        free: list[int],
        spare: int,
    ) -> dict[Column, int]:
        """Give the `free` places to the columns that the header doesn't name."""
        unnamed = [column for column in columns if column not in named]
        needed = [column for column in unnamed if not column.optional]
        unclear = self._error(f"It isn't clear which columns of {self.name} to read.", columns)
        if not needed:
            # Another column may be the reference, under a name that we don't know.
            if free and columns[-1] not in named:
                raise unclear
            return {}
        if lacking := needed[len(free) :]:
            raise self._lacks(lacking[0], columns)
        header = self._keys
        # An optional column is taken by its position only if no header says what it holds.
        # An optional text at the end may also stand below any text's name, as in question,answer.
        roles = {role(header[index]) for index in free if header} - {None}
        ends_in_text = columns[-1].optional and _column_role(columns[-1]) != "label"
        is_silent = not named and (not roles or (ends_in_text and roles == {"text"}))
        wanted = unnamed if is_silent and len(free) >= len(unnamed) else needed
        if len(free) > len(wanted) + (0 if header else spare):
            raise unclear
        places = dict(zip(wanted, free, strict=False))
        for column, index in places.items():
            # Whatever its name, a column can be the input if it is the only one. Whatever its
            # numbers, it can be the target if it is the second of two. Labels would repeat.
            cells = [str(row[index]) for row in self.rows]
            varies = 2 * len(set(cells)) > max(8, len(cells))
            is_only_input = varies and len(columns) == len(free) == 1
            if header and not is_only_input and _means_another(header[index], column, others):
                raise self._lacks(column, columns)
            may_be_numbers = len(self.numbers) == 1 + (varies and column in columns[1:][-1:])
            are_numbers = len(cells) > 4 and all(map(NUMBER.fullmatch, cells))
            if _column_role(column) == "text" and are_numbers and not may_be_numbers:
                problem = f"{self.name} has only numbers where the {column.name} should be."
                raise self._error(problem, columns)
        return places

    def _content(self, needed: int) -> list[int]:
        """Every column but the empty ones, those named as ids, and a leading id or constant."""
        header = self._keys
        indices = [
            index
            for index, cells in enumerate(zip(*self.rows, strict=True))
            if (header and header[index]) or any(cell not in ("", None) for cell in cells)
        ] or [0]
        first = [str(row[indices[0]]).strip() for row in self.rows]
        name = header[indices[0]] if header else None
        is_id = name == "" or (all(map(ID.fullmatch, first)) and len(set(first)) > 0.9 * len(first))
        is_constant = name is None and len(first) > 4 and len(set(first)) == 1
        skips = (is_id and len(indices) > 1) or (is_constant and len(indices) > needed)
        return [n for n in indices[skips:] if not header or role(header[n]) != "id"]

    def _label(self, index: int) -> str:
        is_named = self.header and self.header[index]
        return repr(is_named) if is_named else f"column {self.numbers[index]}"

    def _lacks(self, lacking: Column, columns: Sequence[Column]) -> NlpkitError:
        required = sum(not column.optional for column in columns)
        problem = f"needs {required} column{'s' * (required > 1)}, and has no {lacking.name}"
        is_narrow = len(self.rows[0]) < required
        advice = "Add it to each row, after a tab or as a column or key." * is_narrow
        if not is_narrow and len(self.rows[0]) == required:
            problem += f" under a known name. If one of these is the {lacking.name}, say which"
        error = self._error(f"{self.name} {problem}.", columns, advice)
        is_reference = lacking == columns[-1] and _column_role(lacking) != "text"
        return NlpkitError(f"{error} {UNLABELLED}") if is_reference and required > 1 else error

    def _error(self, problem: str, columns: Sequence[Column], advice: str = "") -> NlpkitError:
        first_row = self.header or [str(cell)[:30] for cell in self.rows[0]]
        shown = ", ".join(f"{n}: {cell!r}" for n, cell in zip(self.numbers, first_row, strict=True))
        wanted = "".join(f"[,{c.name}]" if c.optional else f",{c.name}" for c in columns)
        usage = self.usage or wanted[1:].upper()
        advice = advice or f"Pass --columns {usage}, as names or numbers from 1."
        return NlpkitError(f"{problem} Its columns are {shown}. {advice}")


def _means_another(name: str, column: Column, others: Sequence[Column]) -> bool:
    """Whether a header says that its column holds something other than `column`."""
    if any(name in _names(other) for other in others if other != column):
        return True
    held, wanted = role(name), _column_role(column)
    return held == "metadata" or bool(held and wanted and held != wanted)
