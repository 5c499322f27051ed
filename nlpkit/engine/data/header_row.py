"""Find the title and the header above a table's data, if it has them.

A row is the header only if it has known column names, or if the user says so. Any other first row
is data, unless it looks like a header. Then the user is asked.
"""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.columns import COMMON_NAMES, ID, ID_NAMES, NUMBER, key, role
from nlpkit.engine.data.formats.tables import Table
from nlpkit.helpers.text import IDEOGRAPH

logger = logging.getLogger(__name__)

_LATIN_NAME = re.compile(r"[A-Za-z]\w{0,39}", re.ASCII)
_CHINESE_NAME = re.compile(r"\w{0,12}(内容|文本|标题|正文|摘要|评论|句子|短信|名称)([(（].*[)）])?")
_SENTENCE = re.compile(r".*[。？！.?!]|(?!\w+\Z).{31,}", re.DOTALL | re.ASCII)
_NO_VALUE = re.compile(r"n/?a|nan|null|none|-?inf|#.*|-*", re.IGNORECASE)
_REMARK = re.compile(r"# |sep=")
_HEADER_WORDS = COMMON_NAMES | {"input", "output"}
_NUMBERED = re.compile(r"(.+?)_?[12ab]")
_MOST_TITLE_ROWS, _MOST_WIDE_TITLE_ROWS = 10, 3
_LEAST_ROWS_TO_TELL = 8

Rows = Sequence[list[str]]


@dataclass(frozen=True)
class Heading:
    end: int = 0
    """The number of the last line or row above the data."""
    header: list[str] | None = None


def find_heading(
    table: Table, numbered: Sequence[tuple[int, list[str]]], known: Collection[str], asked: set[str]
) -> Heading:
    """Find the heading among `numbered`, the table's first non-blank rows with their numbers.

    `known` holds the task's column names, and `asked` the names that the user gave to --columns.
    """
    places = [place for place, _ in numbered]
    rows = [[cell.strip() for cell in row] for _, row in numbered]
    titles = _count_titles(rows)

    def heading(above: int, is_header: bool) -> Heading:
        if above:
            where = f"{table.name}, {table.unit} {places[above - 1]}"
            logger.info("%s: %r is passed over as a title.", where, "".join(rows[above - 1])[:60])
        if is_header:
            return Heading(places[above], numbered[above][1])
        return Heading(places[above - 1] if above else 0)

    def question(n: int, problem: str) -> NlpkitError:
        shown = ", ".join(filter(None, rows[n]))[:60]
        return NlpkitError(f"{table.name}, {table.unit} {places[n]} {problem} It is {shown!r}.")

    if table.has_header is not False:
        if (found := _find_known_header(rows, titles, known, asked)) is not None:
            return heading(found, is_header=True)
        if table.has_header:
            return heading(titles, is_header=True)
        if _could_be_header(rows[titles], rows[titles + 1 :], known):
            raise question(titles, "may be a header or data. Pass --header or --no-header.")
    is_set_apart = titles > 0 and places[titles] > places[titles - 1] + 1
    if is_set_apart or all(_REMARK.match(row[0]) for row in rows[:titles]):
        return heading(titles, is_header=False)
    if table.has_header is False or _is_sparse(rows[titles:]):
        return Heading()
    raise question(
        titles - 1,
        "fills only one cell, so it may be a title or data. If it is a title, delete it or put a "
        "header below it. If it is data, pass --no-header.",
    )


def _count_titles(rows: Rows) -> int:
    """Count the top rows that fill only a cell on the left, above a row that fills several."""
    wide = next((n for n, row in enumerate(rows[:_MOST_TITLE_ROWS]) if _filled(row) > 1), 0)
    left = next((n for n, cell in enumerate(rows[wide]) if cell), 0)
    texts = ["".join(row[: left + 1]) for row in rows[:wide]]
    return next((n for n, text in enumerate(texts) if not text or ID.fullmatch(text)), wide)


def _find_known_header(
    rows: Rows, titles: int, known: Collection[str], asked: set[str]
) -> int | None:
    for n, row in enumerate(rows[:_MOST_TITLE_ROWS] if asked else ()):
        if asked <= set(map(key, row)):
            return n
    for n in dict.fromkeys((titles, 0)):
        if _has_known_names(rows[n], rows[n + 1 :], known):
            return n
    # Below a title that is as wide as the table, every name must be one of the task's.
    width = Counter(map(_filled, rows)).most_common(1)[0][0]
    for n, row in enumerate(rows[: _MOST_WIDE_TITLE_ROWS + 1]):
        names = [key(cell) for cell in row if cell]
        is_sure = len(names) >= width and set(names) <= set(known) and set(names) - ID_NAMES
        if is_sure and len(rows) >= 2 * n + 2 and not _recurs(row, rows[n + 1 :]):
            return n
    return None


def _has_known_names(row: list[str], below: Rows, known: Collection[str]) -> bool:
    columns = _columns(row, below)
    names = {n: key(cell) for n, cell in enumerate(row) if _is_known(cell, known, columns[n])}
    if sum(row[n] not in columns[n] for n in names) > 1:
        return True
    if len(names) != 1 or _recurs(row, below):
        return False
    [(place, name)] = names.items()
    if _filled(row) == 1:
        return role(name) == "text" or (name in known and name != "no")
    if any(_SENTENCE.fullmatch(cell) or NUMBER.fullmatch(cell) for cell in row):
        return False
    if name in known and role(name) in ("id", "label") and name != "no":
        return True
    # One known word, such as "query", may be a label, so the rows below must show that it isn't.
    named = [(cell, cells) for cell, cells in zip(row, columns, strict=True) if cell]
    if any(_holds_numbers(cells) and not _NO_VALUE.fullmatch(cell) for cell, cells in named):
        return True
    is_english_above_chinese = all(cell.isascii() and _holds_chinese(cs) for cell, cs in named)
    if is_english_above_chinese and len(below) >= _LEAST_ROWS_TO_TELL:
        return True
    cells = columns[place]
    is_long = 2 * len("".join(cells)) > max(len("".join(other)) for other in columns)
    may_be_labels = place > 0 and (_holds_labels(cells) or all(map(_LATIN_NAME.fullmatch, cells)))
    return is_long and not may_be_labels


def _could_be_header(row: list[str], below: Rows, known: Collection[str]) -> bool:
    """Whether the row differs from the rows below it as a header would."""
    is_known = [_is_known(cell, known) for cell in row if cell]
    if below and all(other == row for other in below):
        return False
    if all(is_known) or (any(is_known) and not _recurs(row, below)):
        return True
    if not below:
        return False
    numbering = [str(n) for n in range(len(row))]
    if len(row) > 1 and row in (numbering, ["", *numbering[:-1]]):  # pandas' default names
        return not all(map(_holds_numbers, _columns(row, below)[-2:]))
    if _recurs(row, below) or any(map(NUMBER.fullmatch, row)):
        return False
    has_sentence = any(map(_SENTENCE.fullmatch, row))
    for n, (name, cells) in enumerate(zip(row, _columns(row, below), strict=True)):
        if _NO_VALUE.fullmatch(name) and (n or name):  # pandas leaves row numbers unnamed
            continue
        # A label that never recurs is no surprise where other labels are as rare.
        singles = list(Counter(cells).values()).count(1)
        is_expected = (has_sentence and singles) or 20 * singles >= len(cells)
        if _holds_numbers(cells) or (name and _holds_labels(cells) and not is_expected):
            return True
    if len(row) > 1 and "".join(row).isascii() and _holds_chinese(list(map("".join, below))):
        return True
    return _looks_like_names(row) and 10 * sum(map(_looks_like_names, below)) <= len(below)


def _looks_like_names(row: list[str]) -> bool:
    return all(_LATIN_NAME.fullmatch(cell) or _CHINESE_NAME.fullmatch(cell) for cell in row if cell)


def _is_known(cell: str, known: Collection[str], column: Sequence[str] = ()) -> bool:
    """With the `column` below the cell, forms such as user_id and text_2 can be told from data."""
    name = key(cell)
    if role(name) == "id" and _holds_numbers(column):
        return True
    numbered = _NUMBERED.fullmatch(name)
    is_numbered = numbered and column and not key(column[0]).startswith(numbered[1])
    forms = [name, numbered[1]] if numbered and is_numbered else [name]
    return any(form in known or form in _HEADER_WORDS for form in forms)


def _columns(row: list[str], below: Rows) -> list[list[str]]:
    """The filled cells below each cell of the row, without the copies that joined files have."""
    others = [other for other in below if other != row or len(row) == 1]
    return [[other[n] for other in others if other[n:] and other[n]] for n in range(len(row))]


def _holds_numbers(cells: Sequence[str]) -> bool:
    values = [cell for cell in cells if not _NO_VALUE.fullmatch(cell)]
    return bool(values) and all(map(NUMBER.fullmatch, values))


def _holds_chinese(cells: Sequence[str]) -> bool:
    return bool(cells) and all(map(IDEOGRAPH.search, cells))


def _holds_labels(cells: Sequence[str]) -> bool:
    return len(cells) > 3 and 2 * len(set(cells)) <= len(cells)


def _recurs(row: list[str], below: Rows) -> bool:
    """Whether a cell of the row appears again in its column, as a label does and a name doesn't."""
    return any(name in cells for name, cells in zip(row, _columns(row, below), strict=True))


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _is_sparse(rows: Rows) -> bool:
    return 20 * sum(_filled(row) < 2 for row in rows) > len(rows)
