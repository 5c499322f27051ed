"""Parse a data file into rows of cells, however it was saved. Rows are read as they are needed."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile, islice, zip_longest
from typing import Any, TypeAlias

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.formats import limits
from nlpkit.engine.data.formats.binary_tables import parquet_rows, read_workbook
from nlpkit.engine.data.formats.data_file import DataFile
from nlpkit.engine.data.formats.sheets import unguarded

Numbered: TypeAlias = Iterator[tuple[int, Any]]

_DIALECTS = (("\t", None), ("\t", '"'), (",", '"'), (";", '"'), ("|", '"'))
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 500, 4_000_000
_USUAL_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SEPARATOR_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_QUOTE = "A quote inside a quoted cell must be doubled."
_INNER_BREAK = re.compile(r"\r|\n(?!\Z)")
_DECIMAL_COMMA = re.compile(r"(?<=;)-?\d+,\d+(?=;|$)")
_OPENS_JSON = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*(\[\s*"|\{\s*"|"[^"]*"\s*,))')

csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))


@dataclass(frozen=True)
class Table:
    name: str
    rows: Callable[[], Numbered]
    """Yields each row's number, with its cells as a list or a dict, or the error that it caused."""
    format: str
    unit: str = "line"
    delimited: bool = False
    """Whether the first rows may be a title or a header. Then a blank row has no cells."""
    spaced: bool = False
    """Whether a space follows every separator, as it does in prose."""
    numbers: Sequence[int] = ()
    """Each column's number from 1, where empty columns are left out."""
    has_header: bool | None = None
    """What the user or the format says. If it is None, the first rows decide."""
    is_ours: bool = False
    """Whether nlpkit wrote it. Then its first row is the header, and every other is a record."""


def table_of(
    name: str, items: Iterable[Any], unit: str, format: str = "a list", header: bool | None = None
) -> Table:
    rows = [_as_row(item) for item in items]
    return Table(name, lambda: enumerate(rows, 1), format, unit, has_header=header)


def line_table(file: DataFile, keeps_blank: bool = True) -> Table:
    def rows() -> Numbered:
        numbered = enumerate(file.lines(), 1)
        return ((n, [_bare(line)]) for n, line in numbered if keeps_blank or line.strip())

    return Table(file.name, rows, "one text a line")


def parallel_table(sources: DataFile, targets: DataFile, names: Sequence[str]) -> Table:
    """Read two files whose lines correspond, as columns with these names."""

    def rows() -> Numbered:
        for n, lines in enumerate(zip_longest(sources.lines(), targets.lines()), 1):
            if any(line and line.strip() for line in lines):
                if None in lines:
                    counts = [sum(1 for _ in file.lines()) for file in (sources, targets)]
                    raise NlpkitError(
                        f"{sources.name} has {counts[0]} lines and {targets.name} has "
                        f"{counts[1]}. Each source needs its target on the same line."
                    )
                if n > 1 or not sources.header:
                    yield n, dict(zip(names, map(_bare, lines), strict=True))

    return Table(f"{sources.name} with {targets.name}", rows, "parallel lines")


def read_table(file: DataFile, names: Collection[str], may_be_prose: bool) -> Table:
    """Read a file of any format. `names` are lower-case headers, which tell a table from prose."""
    if file.binary_format:
        return _binary_table(file)
    sample = _sample(file.lines(clip=_SAMPLE_CHARACTERS))
    is_sheet = file.suffix in (".csv", ".tsv")
    if file.suffix in (".json", ".jsonl", ".ndjson") or (
        not is_sheet and _OPENS_JSON.match("".join(sample[:5]))
    ):
        return _json_table(file, sample)
    if separator := _separator_of_our_output(file):
        return _output_table(file, separator)
    has_header = _opens_with_header(file, sample, names)
    separator = _separator(sample, is_sheet or has_header or not may_be_prose)
    separator = separator or _USUAL_SEPARATORS.get(file.suffix, "")
    quoted = separator not in ("", "\t")
    if separator == "\t":
        # If the sample has no quotes, take another from the first line that has one.
        from_first_quote = _sample(dropwhile(lambda line: '"' not in line, file.lines()))
        has_quotes = any('"' in line for line in sample)
        quoted = bool(from_first_quote) and _tabs_are_quoted(
            sample if has_quotes else from_first_quote
        )
    spaced = quoted and separator != "\t" and _is_spaced("".join(sample), separator)

    def rows() -> Numbered:
        lines = map(_bare, file.lines())
        plain = (line.split(separator) if separator else [line] for line in lines)
        cells = _quoted_rows(file, separator, spaced) if quoted else enumerate(plain, 1)
        # "" is how a program writes an empty text in a table of one column.
        return (
            (n, row if any(map(str.strip, row)) or (quoted and row == [""]) else [])
            for n, row in cells
        )

    format = f"separated by {_SEPARATOR_NAMES[separator]}" if separator else "lines"
    delimited = is_sheet or bool(separator or file.header)
    return Table(file.name, rows, format, "line", delimited, spaced, has_header=file.header)


def _separator_of_our_output(file: DataFile) -> str | None:
    """The separator, if the file starts exactly as a CSV from `predict` or `search` does.

    Those have a byte-order mark, an "output" column, CRLF, and only the quotes that are needed.
    """
    if not file.opening.startswith(codecs.BOM_UTF8):
        return None
    lines = leading(file.lines(_SAMPLE_CHARACTERS, exact=True), _SAMPLE_LINES, _SAMPLE_CHARACTERS)
    for separator in _USUAL_SEPARATORS.values():
        try:
            rows = list(csv.reader(lines, delimiter=separator))
        except csv.Error:
            continue
        if rows and "output" in rows[0][1:]:
            csv.writer(written := io.StringIO(), delimiter=separator).writerows(rows)
            # The sample may end inside a cell.
            if written.getvalue().startswith("".join(lines).rstrip("\r\n")):
                return separator
    return None


def _output_table(file: DataFile, separator: str) -> Table:
    def rows() -> Numbered:
        numbered = _csv_rows(file, file.lines(exact=True), separator)
        return ((n, list(map(unguarded, row))) for n, row in numbered)

    format = f"separated by {_SEPARATOR_NAMES[separator]}"
    return Table(file.name, rows, format, delimited=True, is_ours=True)


def names_columns(file: DataFile, names: Collection[str]) -> bool:
    """Whether the file starts with a header, or a JSON object's keys, that has these names."""
    sample = _sample(file.lines(clip=_SAMPLE_CHARACTERS))
    if _OPENS_JSON.match(opening := "".join(sample[:5])):
        return any(f'"{name}"' in opening.lower() for name in names)
    return _opens_with_header(file, sample, names) or bool(_separator_of_our_output(file))


def _opens_with_header(file: DataFile, sample: list[str], names: Collection[str]) -> bool:
    """Whether the first line names several columns."""
    cells = re.split("[,;\t]", "".join(sample[:1]).lower())
    if file.header is not None:
        return file.header and len(cells) > 1
    return sum(cell.strip(' "\n') in names for cell in cells) > 1


def _is_spaced(text: str, separator: str) -> bool:
    """Whether a space or a quote follows every separator, as in a file that was typed by hand."""
    after = set(re.findall(f"{re.escape(separator)}(.)", re.sub('"[^"]*"', '""', text)))
    return after - {'"'} == {" "}


def _sample(lines: Iterable[str]) -> list[str]:
    # The csv module would take a line break within a line for the end of a row.
    filled = (_INNER_BREAK.sub(" ", line) for line in lines if line.strip())
    return leading(filled, _SAMPLE_LINES, _SAMPLE_CHARACTERS)


def leading(items: Iterable[Any], most: int, characters: int) -> list[Any]:
    sample = []
    for item in islice(items, most):
        sample.append(item)
        if (characters := characters - len(str(item))) < 0:
            break
    return sample


def _binary_table(file: DataFile) -> Table:
    if file.binary_format == "parquet":
        return Table(file.name, partial(parquet_rows, file), "Parquet", "row")
    if file.binary_format == "xls":
        raise NlpkitError(f"{file.name} is an old or encrypted workbook. Save it as .xlsx or CSV.")
    stored, is_ours = read_workbook(file)
    # Empty columns are left out, or one stray cell could add thousands to every row.
    numbers = sorted({number for _, cells in stored for number in cells})

    def rows() -> Numbered:
        last = 0
        for n, cells in stored:
            yield from ((blank, []) for blank in range(last + 1, n))
            yield (last := n), [cells.get(number, "") for number in numbers]

    table = Table(file.name, rows, "an Excel workbook", "row", delimited=True, numbers=numbers)
    return replace(table, has_header=file.header, is_ours=is_ours)


def _bare(line: str) -> str:
    return line.removesuffix("\n")


def _as_row(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return list(item)
    return item if isinstance(item, dict) else [item]


def _json_table(file: DataFile, sample: list[str]) -> Table:
    opens_array = re.match(r"\[\s*([\[{]|$)", "".join(sample[:1]))
    one_a_line = file.suffix in (".jsonl", ".ndjson") and not opens_array
    if one_a_line or not sample or (sample[1:] and _is_json(sample[0])):
        return Table(file.name, partial(_json_lines, file), "JSON Lines", has_header=file.header)
    whole = _parse_json(file.name, file.whole_json(), 1)
    items = whole if isinstance(whole, list) else [whole]
    return table_of(file.name, items, "item", "JSON", file.header)


def _json_lines(file: DataFile) -> Numbered:
    for n, line in enumerate(file.lines(), 1):
        if line.strip():
            try:
                yield n, _as_row(_parse_json(file.name, _bare(line), n))
            except NlpkitError as error:
                yield n, error


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse_json(name: str, text: str, first_line: int) -> Any:
    too_deep = f"{name}, line {first_line} nests JSON more than {limits.JSON_DEPTH} deep."
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        near = text[max(0, error.pos - 10) : error.pos + 20]
        problem = f"{name}, line {line} is not valid JSON near {near!r}: {error.msg}."
        raise NlpkitError(problem) from error
    except RecursionError as error:
        raise NlpkitError(too_deep) from error
    except ValueError as error:
        raise NlpkitError(f"{name}, line {first_line} can't be read as JSON: {error}.") from error
    may_be_deep = text.count("[") + text.count("{") > limits.JSON_DEPTH
    level = [value] if may_be_deep and isinstance(value, list | dict) else []
    for _ in range(limits.JSON_DEPTH if level else 0):
        inner = (part.values() if isinstance(part, dict) else part for part in level)
        level = [item for items in inner for item in items if isinstance(item, list | dict)]
    if level:
        raise NlpkitError(too_deep)
    return value


def _separator(sample: list[str], is_table: bool) -> str | None:
    """The separator that splits the most rows into the same number of cells, if any splits them."""
    # Prose is full of commas and may be indented, so there only a tab within a line separates.
    lines = [_DECIMAL_COMMA.sub("0", line) if is_table else line.lstrip() for line in sample]
    shares = {}
    for separator, quote in _DIALECTS if is_table else _DIALECTS[:2]:
        widths = Counter(map(len, csv.reader(lines, delimiter=separator, quotechar=quote)))
        wide = [count for width, count in widths.items() if width > 1]
        if wide and 2 * sum(wide) >= widths.total():
            # Tabs are rare in text, so they win over a separator that fits a little better.
            shares[separator, quote] = max(wide) / widths.total() + 0.5 * (separator == "\t")
    return max(shares, key=shares.__getitem__, default=(None,))[0]


def _tabs_are_quoted(sample: list[str]) -> bool:
    """Whether a TSV quotes cells as a spreadsheet does. If not, its quotes are ordinary text."""
    try:
        quoted = [cell for row in csv.reader(sample, delimiter="\t", strict=True) for cell in row]
    except csv.Error as error:
        # The sample may end inside a cell.
        return (
            len(sample) == _SAMPLE_LINES
            and "end of data" in str(error)
            and _tabs_are_quoted(sample[:-1])
        )
    if any("\n" in cell for cell in quoted):
        return not any("\n" in cell and "\t" in cell for cell in quoted)
    rows = [_bare(line).split("\t") for line in sample]
    if any('"' in cell and not cell.startswith('"') for row in rows for cell in row):
        return False
    marked = [cell[1:-1] for row in rows for cell in row if cell.startswith('"')]
    needed = bool(marked) and all(set(cell) & set('",') or not cell for cell in marked)
    return needed or all(row[-1].startswith('"') for row in rows)


def _quoted_rows(file: DataFile, separator: str, spaced: bool) -> Numbered:
    for n, row in _csv_rows(file, file.lines(), separator, spaced):
        if separator == "\t" and any("\n" in cell and "\t" in cell for cell in row):
            raise NlpkitError(
                f"{file.name}, line {n}: a quote opens a cell that takes in the next rows. {_QUOTE}"
            )
        yield n, row


def _csv_rows(
    file: DataFile, lines: Iterable[str], separator: str, spaced: bool = False
) -> Numbered:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        problem = f"{error}. {_QUOTE}"
        if "new-line" in problem:
            problem = "a cell holds a carriage return. Quote the cell, or delete the character."
        raise NlpkitError(f"{file.name}, line {line}: {problem}") from error
