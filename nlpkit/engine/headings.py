"""Tell what stands above a table's data: a title, a header, both or neither."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nlpkit.engine.headers import ID, ID_NAMES, key
from nlpkit.helpers.text import IDEOGRAPH

_CHINESE_WORDS = (
    "评论|情感|问句|相似问|短信|内容|文本|正文|原文|标题"
    "|摘要|问题|句子|结果|标签|类别|分类|分数|备注"
)
_LATIN_NAME = re.compile(r"[A-Za-z_]{1,20}( [A-Za-z_]{1,12})?[0-9]?|[A-Za-z]+(_[A-Za-z0-9]+)+")
_CHINESE_NAME = re.compile(rf"\w{{0,2}}({_CHINESE_WORDS}|日期|时间)\w?")
_SHORT = re.compile(r"[\w ()（）/#-]{0,10}")
# A phrase that speaks of text or labels, as "短信的原始内容（未处理）" does.
_DESCRIPTION = re.compile(
    rf"({_CHINESE_WORDS})\w?\s*([(（].*[)）])?$|\b(texts?|messages?|sentences?|questions?|content"
    r"|titles?|summary|reviews?|comments?|labels?|category|sentiment|source|target|input|output)\b"
    r"[^.!?]*$",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-\d.]+")
_END_OF_DATA = re.compile(r"[。？！.?!\d]$")
_NO_VALUE = re.compile(r"n/?a|nan|null|none|-?inf|#.*|", re.IGNORECASE)
_REMARK = re.compile(r"# |sep=")
_MOST_TITLE_ROWS, _MOST_WIDE_TITLE_ROWS, _ROWS_COMPARED = 10, 3, 200
_LONGEST_NAME = 120

_IF_DATA = "If it is data, put a header above it."


@dataclass(frozen=True)
class Heading:
    end: int = 0
    """The place of its last row."""
    header: list[str] | None = None
    warning: str = ""
    doubt: str = ""
    """Why its rows can be neither read nor passed over."""


def find_heading(numbered: Sequence[tuple[int, list[str]]], known: Collection[str]) -> Heading:
    """From a table's first rows that aren't blank, each with its place."""
    places, rows = zip(*numbered, strict=True)
    filled = list(map(_filled, rows[:_MOST_TITLE_ROWS]))
    first = next(n for n, count in enumerate(filled) if count >= min(2, max(filled)))

    def guessed(n: int) -> Heading:
        warning = f"{', '.join(filter(None, rows[n]))[:60]!r} is taken as the header. {_IF_DATA}"
        return Heading(places[n], rows[n], warning)

    # Rows above a header are a title, and fill fewer cells.
    for n, row in enumerate(rows[: filled.index(max(filled)) + 1]):
        names = [key(cell) for cell in row if key(cell) in known]
        may_be_header = names and n in (0, first) and not _recurs(row, rows[n + 1 :])
        if names[1:] or (may_be_header and _is_short(row, known)):
            return Heading(places[n], row)
        if may_be_header and names != ["no"]:  # more likely a label than a number's name
            return guessed(n)
    # Below a title that is as wide as the table, only sure names make a header.
    for n, row in enumerate(rows[: _MOST_WIDE_TITLE_ROWS + 1]):
        names = [key(cell) for cell in row if cell.strip()]
        is_sure = len(names) == max(filled) and set(names) <= set(known)
        if is_sure and set(names) - ID_NAMES and len(rows) >= 2 * n + 2:
            return Heading(places[n], row, f"the {n} rows above this header are taken as a title.")

    row, rest = rows[first], rows[first + 1 : first + _ROWS_COMPARED]
    if is_header := _stands_out(row, rest):
        return guessed(first)
    if is_header is None:
        mend = "If it is a header, delete it, or give its names with --columns."
        return Heading(places[first], doubt=f"may be a header or data. {mend} {_IF_DATA}")
    if not first or not _is_title(rows[:first], rows[first:]):
        return Heading()
    end, is_remark = places[first - 1], all(_REMARK.match(row[0]) for row in rows[:first])
    if is_remark or places[first] > end + 1:
        return Heading(end, warning=f"what ends here is taken as a title. {_IF_DATA}")
    problem = "fills only one cell, so it may be a title or data."
    return Heading(end, doubt=f"{problem} If it is a title, delete it. {_IF_DATA}")


def _stands_out(row: list[str], rest: Sequence[list[str]]) -> bool | None:
    """Whether a row of unknown names is a header, by how unlike the rest it is. None: maybe."""
    cells = [cell.strip() for cell in row]
    is_data = any(_NUMBER.fullmatch(cell) or len(cell) > _LONGEST_NAME for cell in cells)
    if not rest or not any(cells) or is_data or _recurs(row, rest):
        return False
    columns = [[cell.strip() for cell in column] for column in zip(*rest, strict=False)]
    pairs = list(zip(cells, columns, strict=False)) if row[1:] else []
    # pandas and R leave the row numbers unnamed. Any other such cell is a gap in the data.
    is_numbered = bool(pairs) and not cells[0] and all(map(str.isdigit, columns[0]))
    pairs = [(name, below) for name, below in pairs if not _NO_VALUE.fullmatch(name)]
    # Below the header, a column of labels repeats a few values, none of them its name.
    labels = [(name, Counter(below)) for name, below in pairs if 4 * len({*below}) <= len(rest)]
    names_numbers = any(all(map(_NUMBER.fullmatch, below)) for _, below in pairs)
    is_phrase = not row[1:] and " " in cells[0]  # more likely the first text
    names_only = _all_names(row) and not is_phrase and not any(map(_all_names, rest))
    if _is_short(row, ()) and (labels or names_numbers or is_numbered or names_only):
        return True
    is_latin = all(map(str.isascii, cells)) and len(rest) > 2
    signs = [
        names_numbers,
        names_numbers and len(rest) > 2,
        is_numbered,
        any(1 not in counts.values() for _, counts in labels),
        any(_DESCRIPTION.search(name) for name, _ in labels),
        _all_descriptions(row) and 10 * sum(map(_all_descriptions, rest)) <= len(rest),
        is_latin and all(any(map(IDEOGRAPH.search, other)) for other in rest),
    ]
    if sum(signs) > 1 and row[1:] and not any(map(_END_OF_DATA.search, cells)):
        return True
    return None if any(signs) else False


def _is_title(above: Sequence[list[str]], table: Sequence[list[str]]) -> bool:
    """Whether rows of one cell are unlike the table's, and more than a row that lacks its text."""
    left = next(n for n, cell in enumerate(table[0]) if cell.strip())
    texts = ["".join(row[: left + 1]).strip() for row in above]
    is_sparse = 20 * sum(_filled(row) < 2 for row in table) > len(table)
    return not is_sparse and all(text and not ID.fullmatch(text) for text in texts)


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _recurs(row: list[str], below: Sequence[list[str]]) -> bool:
    """A label such as "no" recurs below; a name doesn't."""
    pairs = (pair for other in below for pair in zip(row, other, strict=False))
    return any(a.strip() and a.strip() == b.strip() for a, b in pairs)


def _is_short(row: list[str], known: Collection[str]) -> bool:
    return all(
        _SHORT.fullmatch(cell) or key(cell) in known or _LATIN_NAME.fullmatch(cell)
        for cell in map(str.strip, row)
    )


def _all_names(row: Sequence[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    return all(_LATIN_NAME.fullmatch(cell) or _CHINESE_NAME.fullmatch(cell) for cell in cells)


def _all_descriptions(row: Sequence[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    return all(len(cell) <= _LONGEST_NAME and _DESCRIPTION.search(cell) for cell in cells)
