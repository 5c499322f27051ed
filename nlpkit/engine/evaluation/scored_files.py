"""Read the two files that `nlpkit score` compares, which `predict` may have written."""

import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from nlpkit.core.data import Column
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.data.columns import role
from nlpkit.engine.data.datasets import Dataset
from nlpkit.engine.data.outputs import N_BEST
from nlpkit.engine.data.readers import input_file
from nlpkit.helpers.labels import TAG, are_tags, from_json

_PREDICTION = Column("prediction", ("output", "hypothesis", "score"))
_LABELS = ("label", "标签", "tags", "input_score", "score")
_OUTPUTS = ("input_output", "output")
_LINES = "one text a line"
_USAGE = "PREDICTION,REFERENCE (either may be empty)"

# These three undo, or notice, what outputs.as_text writes.
_SCORED_LABEL = re.compile(r"(.+)\t-?[0-9]+\.[0-9]{4}")
_SPAN = re.compile(r"([^\t]*) \[([^\[\]]+) ([0-9]+):([0-9]+)\](?:\t|$)")
_ESCAPED_BREAK = re.compile(r"\\[nr]")


def read_scored_files(
    predictions: str, references: str, scores_text: bool, columns: str | None, **reading: Any
) -> tuple[list[Any], list[Any]]:
    """`columns` is "A,B", one for each file. Either side may be left empty.

    Unless a metric `scores_text`, a list in a cell holds tags, spans or several labels.
    """
    first, _, second = (columns or "").partition(",")
    own, others = _readings([predictions, references], reading)
    predicted, format = _read(predictions, _PREDICTION, first, own, scores_text)
    wanted, other_format = _read(references, _reference_column(), second, others, scores_text)
    if format == _LINES:
        _refuse_escapes(predictions, predicted, wanted if other_format == _LINES else [])
    if scores_text and _are_alternatives(predicted):
        if not format.startswith("JSON") and any(str(text).startswith('["') for text in wanted):
            raise NlpkitError(
                f"An output in {predictions} could be several texts, or one text that is a JSON "
                "list, as a reference is. Predict to .jsonl."
            )
        predicted = [texts[0] for texts in predicted]
    if len(predicted) == len(wanted) and _is_a_tag_a_row([*predicted, *wanted]):
        return [" ".join(predicted)], [" ".join(wanted)]
    return predicted, wanted


def _reference_column() -> Column:
    """It has the names that the installed tasks give their references."""
    lasts = [task.columns[-1] for _, task in registry().usable("task") if task.columns[1:]]
    lasts = [column for column in lasts if not column.optional]
    # A common word, such as "title", may name an input as well, so it counts after "label".
    sure = [column.name for column in lasts if not role(column.name)]
    rest = [name for own in lasts for name in (own.name, *own.aliases) if name not in _OUTPUTS]
    return Column("reference", ("target", "tgt", *sure, *_LABELS, *rest, *_OUTPUTS))


def _readings(paths: list[str], reading: dict[str, Any]) -> list[dict[str, Any]]:
    """Beside a table, --header isn't meant for a .txt file."""
    are_text = [path.lower().endswith(".txt") for path in paths]
    plain = reading if all(are_text) else {k: v for k, v in reading.items() if k != "header"}
    return [plain if is_text else reading for is_text in are_text]


def _read(
    path: str, column: Column, choice: str, reading: dict[str, Any], scores_text: bool
) -> tuple[list[Any], str]:
    """Each row's value, and the file's format."""
    data = input_file(path, [column], [], choice or None, _USAGE, **reading)
    first = next((record for _, record in data.raw_entries()), {})
    if _column_name(data) == "score" and "output" in first and not choice:
        # In predict's records, that score is the model's own, and no reference.
        column = replace(column, aliases=tuple(name for name in column.aliases if name != "score"))
        data = input_file(path, [column], [], None, _USAGE, **reading)
    format, name = data.describe()["format"], _column_name(data)
    if format == _LINES or (format == "lines" and not choice):
        lines = _from_lines([line for line, _ in data.raw_entries()])
        return lines if scores_text else _from_cells(lines), _LINES
    entries = [(value, record.get("score")) for value, record in data.raw_entries()]
    values = [value for value, _ in entries]
    holds_spans = any(str(value).startswith("[{") for value in values)
    if (name in _OUTPUTS or holds_spans or not scores_text) and not format.startswith("JSON"):
        values = _from_cells(values)
    if N_BEST in first and name == "output" and column is _PREDICTION:
        return [alternatives[0] for alternatives in values], format
    # In predict's records the score belongs to the output, and not to a carried column.
    has_score = "score" in first and (name == "output" or "output" not in first)
    probabilities = from_json(first.get("probabilities"))
    labels = {"probabilities": probabilities} if isinstance(probabilities, dict) else {}
    is_confidence = labels and column is not _PREDICTION
    if choice or not has_score or is_confidence or (scores_text and _are_alternatives(values)):
        return values, format
    # Every row shares the first one's probabilities, which are only read for the model's labels.
    scored = zip(values, entries, strict=True)
    return [{"label": value, "score": score, **labels} for value, (_, score) in scored], format


def _column_name(data: Dataset) -> str:
    return str(next(iter(data.describe()["columns"].values()), "")).lower()


def _from_cells(cells: list[Any]) -> list[Any]:
    """A sheet holds lists and dicts as JSON. Unless every cell is one, they are texts."""
    values = list(map(from_json, cells))
    return values if all(isinstance(value, list | dict) for value in values) else cells


def _are_alternatives(values: list[Any]) -> bool:
    """Whether each row seems to have its n best texts, in a file that doesn't say so."""
    if not all(isinstance(row, list) and row and isinstance(row[0], str) for row in values):
        return False
    return len(set(map(len, values))) == 1 and not are_tags(values)


def _is_a_tag_a_row(values: list[Any]) -> bool:
    """As a table's column of tags is read. A tag that continues an entity is no class's name."""
    are_single = all(isinstance(value, str) and TAG.fullmatch(value) for value in values)
    return are_single and any(value.startswith(("I-", "M-", "E-")) for value in values)


def _from_lines(lines: list[str]) -> list[Any]:
    if not (filled := [line for line in lines if line.strip()]):
        return lines
    if all(map(_SCORED_LABEL.fullmatch, lines)):
        # The score is rounded, so ranking by it would give another correlation.
        return [line.rpartition("\t")[0] for line in lines]
    if all(line.endswith("]") and not _SPAN.sub("", line) for line in filled):
        return [
            [{"label": m[2], "start": int(m[3]), "end": int(m[4])} for m in _SPAN.finditer(line)]
            for line in lines
        ]
    if _is_conll(filled, has_gaps=len(filled) < len(lines)):
        sentences = groupby(map(str.split, lines), bool)
        return [" ".join(fields[-1] for fields in own) for is_filled, own in sentences if is_filled]
    return lines


def _is_conll(lines: list[str], has_gaps: bool) -> bool:
    """A token a line with its tag last, and a blank line after a sentence. Labels can look so."""
    rows = [line.split() for line in lines]
    tokens = [field for row in rows for field in row[:-1]]
    if not all(TAG.fullmatch(row[-1]) for row in rows) or are_tags([tokens * 2]):
        return False
    names_kinds = any(len(row[-1]) > 1 for row in rows)
    return has_gaps + bool(tokens) + names_kinds > 1


def _refuse_escapes(path: str, lines: list[Any], references: list[Any]) -> None:
    """Two files of lines that spell a row's line breaks alike are compared as they are written."""
    for n, line in enumerate(lines):
        own, theirs = (
            set(_ESCAPED_BREAK.findall(text) if isinstance(text, str) else ())
            for text in (line, references[n] if n < len(references) else None)
        )
        if unclear := own - theirs:
            raise NlpkitError(
                f"{path}, line {n + 1} has {min(unclear)}, which is also how predict writes a line "
                "break. Predict to .jsonl, or pass --columns 1, to score the lines as written."
            )
