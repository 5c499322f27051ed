"""Layouts made for labelled texts: fastText's, Label Studio's, and a folder for each class."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.formats import limits
from nlpkit.engine.data.formats.data_file import DataFile
from nlpkit.engine.data.formats.folders import folder_parts
from nlpkit.engine.data.formats.tables import Numbered, Table, names_columns
from nlpkit.helpers.labels import LEVELS, from_json

logger = logging.getLogger(__name__)

# fastText separates a label from its text by a space. With a tab, the file is a table.
_FASTTEXT = re.compile(r"__label__\S+ [^\t]*|[^\t]* __label__\S+\s*")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?: , )?\s*")
_SPLITS = {"train", "dev", "test", "val", "valid", "validation", "训练集", "验证集", "测试集"}
_SAMPLE_ROWS = 200


def is_fasttext(file: DataFile) -> bool:
    lines = () if file.binary_format else file.lines(clip=limits.TEXT_CHARACTERS)
    return bool(_FASTTEXT.fullmatch(next(filter(str.strip, lines), "")))


def fasttext_table(file: DataFile) -> Table:
    def rows() -> Numbered:
        for n, line in enumerate(file.lines(), 1):
            if line.strip():
                labels = _FASTTEXT_LABEL.findall(line)
                label = labels if len(labels) > 1 else "".join(labels)
                yield n, {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": label}

    return Table(file.name, rows, "fastText")


def class_folders(
    root: Path, names: Collection[str], open_file: Callable[[Path], DataFile]
) -> Table | None:
    """The texts of a folder whose subfolders are classes, or None if it holds tables."""
    parts = folder_parts(root, pairs=True)[0]
    files = [Path(name) for name, *_ in parts if "/" in name]
    classes = {file.parent: file for file in files}
    are_texts = all(file.suffix.lower() in (".txt", ".md") for file in files)
    if len(classes) < 2 or not are_texts or 2 * len(files) <= sum(map(len, parts)):
        return None
    if all(_is_table(open_file(root / file), names) for file in classes.values()):
        return None
    if {folder.parts[0].lower() for folder in classes} <= _SPLITS:
        if any(len(folder.parts) > 1 for folder in classes):
            raise NlpkitError(f"{root} holds several splits. Name one, such as {root / 'train'}.")
        return None
    by_line = len(files) == len(classes)
    unit = "line" if by_line else "file"
    logger.info("%s: reading each folder as a class, and each %s as a text.", root, unit)
    if outside := [name for name, *_ in parts if "/" not in name]:
        logger.info("Left out, as they are in no class's folder: %.200s", ", ".join(outside))

    def rows() -> Numbered:
        for n, file in enumerate(files, 1):
            lines, label = open_file(root / file).lines(), LEVELS.join(file.parent.parts)
            for text in filter(None, map(str.strip, lines if by_line else ["".join(lines)])):
                yield n, {"file": file.as_posix(), "text": text, "label": label}

    return Table(str(root), rows, "a folder for each class", "file")


def _is_table(file: DataFile, names: Collection[str]) -> bool:
    lines = list(islice(filter(None, map(str.strip, file.lines())), _SAMPLE_ROWS))
    has_tabs = all("\t" in line for line in lines)
    # In a table, the last cells are labels, so they repeat.
    has_commas = all("," in line for line in lines) and (
        2 * len({line.rpartition(",")[2] for line in lines}) <= len(lines)
    )
    return has_tabs or has_commas or is_fasttext(file) or names_columns(file, names)


def from_label_studio(table: Table, wants_spans: bool) -> Table:
    """If Label Studio exported the table, give each task's labels a column like any other."""
    if table.delimited:
        return table
    sample = [row for _, row in islice(table.rows(), _SAMPLE_ROWS) if isinstance(row, dict)]
    if not sample:
        return table
    if isinstance(sample[0].get("data"), dict) and isinstance(sample[0].get("annotations"), list):
        return replace(table, rows=lambda: _tasks(table, wants_spans), format="Label Studio's JSON")
    if not wants_spans or not any("annotation_id" in row for row in sample):
        return table
    # JSON-MIN names the entities as the project does, and omits them where a text has none.
    names = (name for row in sample for name, value in row.items() if _are_regions(value))
    name = next(names, "label")

    def rows() -> Numbered:
        for n, row in table.rows():
            if not isinstance(row, dict):
                yield n, row
            elif row.get("annotation_id"):
                yield n, row | {"label": row.get(name, [])}

    return replace(table, rows=rows)


def _are_regions(value: Any) -> bool:
    items = from_json(value)
    return isinstance(items, list) and any(isinstance(x, dict) and "start" in x for x in items)


def _tasks(table: Table, wants_spans: bool) -> Numbered:
    """A task that nobody has annotated, or that was skipped, is no example of an empty answer."""
    for n, task in table.rows():
        try:
            done = [own for own in task["annotations"] if not own.get("was_cancelled")]
            if done:
                truths = [own for own in done if own.get("ground_truth")]
                values = [own.get("value", {}) for own in (truths or done)[-1]["result"]]
                data = task["data"]
                data = {"text": next(iter(data.values()))} if len(data) == 1 else data
                yield n, {"id": task.get("id"), **data, "label": _answer(values, wants_spans)}
        except (TypeError, LookupError, AttributeError):
            problem = f"{table.name}, {table.unit} {n} is not a Label Studio task."
            yield n, task if isinstance(task, NlpkitError) else NlpkitError(problem)


def _answer(values: list[dict[str, Any]], wants_spans: bool) -> list[Any]:
    if wants_spans:
        return [value for value in values if value.get("labels")]
    whole = [value for value in values if "start" not in value]
    choices = [label for value in whole for label in value.get("choices", ())]
    return choices + [LEVELS.join(path) for value in whole for path in value.get("taxonomy", ())]
