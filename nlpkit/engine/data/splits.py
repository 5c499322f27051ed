"""A run's training, dev and test rows, kept apart."""

import hashlib
import logging
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nlpkit.core.data import Row, TaskData
from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.cells import TrimmedLabel, cell_text
from nlpkit.engine.data.columns import NUMBER, UNLABELLED, ColumnChoice
from nlpkit.engine.data.readers import Data, Rows, labelled_dataset, labelled_rows
from nlpkit.engine.data.row_store import RowStore
from nlpkit.helpers.labels import label_text
from nlpkit.helpers.text import TOKEN_SEPARATOR

logger = logging.getLogger(__name__)

_DEV_SHARE = 0.1
_MOST_DEV_DOCUMENTS = 20
_MOST_DEV_CORPUS_DOCUMENTS = 100


@dataclass(frozen=True)
class Splits:
    train: Sequence[Row]
    dev: list[Row]
    test: list[Row]
    skipped: int

    def digests(self) -> dict[str, str]:
        digests = {}
        for name in ("train", "dev", "test"):
            digest = hashlib.sha256()
            for row in getattr(self, name):
                digest.update(repr(tuple(map(_digested, row))).encode())
            digests[f"{name} data"] = digest.hexdigest()
        return digests


def _digested(value: Any) -> str:
    """Unfinished runs store their data's digests, so this form must not change."""
    if isinstance(value, tuple):
        return TOKEN_SEPARATOR.join(map(str, value))
    return value.written if isinstance(value, TrimmedLabel) else str(value)


def read_splits(
    task: type[TaskData],
    train: Data | None,
    dev: Data | None,
    test: Data | None,
    columns: ColumnChoice,
    skip_bad: bool = False,
    **reading: Any,
) -> Splits:
    if train is None and (dev is not None or test is not None or columns):
        raise NlpkitError("--dev, --test and --columns need --train.")
    rows, datasets = read_parts(task, train, dev, test, columns, skip_bad, **reading)
    kept = rows["train"] if rows else _held(task, labelled_rows(task.demo(), task))
    dev_rows, test_rows = list(rows.get("dev", ())), list(rows.get("test", ()))
    if repeated := overlap(rows):
        if repeated == len(kept):
            raise NlpkitError(
                "Every training input is also in the dev or test data, which is never trained on. "
                "Give other data, or leave out --dev to split some off."
            )
        logger.info("%d training rows repeat a dev or test input, and are left out.", repeated)
        kept = _without(task, kept, _held_out(rows))
    if not dev_rows:
        held_out = _dev_inputs(kept, task.most_dev_rows)
        dev_rows = [row for row in kept if row_input(row) in held_out]
        unit = "documents" if len(kept[0]) == 1 else "rows"
        logger.info(
            "No --dev: %d of %d %s are split off and not trained on.",
            len(dev_rows),
            len(kept),
            unit,
        )
        kept = _without(task, kept, held_out)
    return Splits(kept, dev_rows, test_rows, sum(own.skipped for own in datasets.values()))


def read_parts(
    task: type[TaskData],
    train: Data | None,
    dev: Data | None,
    test: Data | None,
    columns: ColumnChoice,
    skip_bad: bool,
    **reading: Any,
) -> tuple[dict[str, Sequence[Row]], dict[str, Rows]]:
    """Read the parts that are given. Returns their rows and their datasets, both by name."""
    rows, datasets = {}, {}
    for name, data in {"train": train, "dev": dev, "test": test}.items():
        if data is not None:
            datasets[name] = labelled_dataset(data, task, columns, skip_bad, **reading)
            rows[name] = _held(task, datasets[name].labelled_rows(task))
            if name != "train":
                _require_labels(
                    task, rows["train"], rows[name], datasets[name].name, is_test=name == "test"
                )
    return rows, datasets


def _require_labels(
    task: type[TaskData], train: Sequence[Row], held: Sequence[Row], name: str, is_test: bool
) -> None:
    """Refuse held-out rows whose scores would mean nothing, as they lack the training labels."""
    if len(train[0]) == 1:
        return
    labels = set(map(label_text, task.row_labels(train)))
    is_scored = all(NUMBER.fullmatch(cell_text(row[-1])) for row in train)
    if (labels or is_scored) and len(held[0]) < len(train[0]):
        raise NlpkitError(
            f"{name} has {len(held[0])} of the training data's {len(train[0])} columns, so it "
            f"seems to lack the {task.columns[-1].name}. {UNLABELLED}"
        )
    own = set(map(label_text, task.row_labels(held))) if labels else set()
    # Dev labels may have other names, but not be texts, or the -1 that marks a row as unlabelled.
    are_texts = len(own) > max(len(labels), len(held) // 2)
    if own and not own & labels and (is_test or are_texts or own == {"-1"}):
        raise NlpkitError(
            f"{name} has none of the training data's labels: it has {min(own)[:30]!r} where they "
            f"have {min(labels)[:30]!r}. Check its columns, or pass --columns. {UNLABELLED}"
        )


def overlap(parts: Mapping[str, Sequence[Row]]) -> int:
    """How many training rows repeat a dev or test input."""
    held_out = _held_out(parts)
    return sum(row_input(row) in held_out for row in parts["train"]) if held_out else 0


def _held_out(parts: Mapping[str, Sequence[Row]]) -> set[Row]:
    return {row_input(row) for name in ("dev", "test") for row in parts.get(name, ())}


def _held(task: type[TaskData], rows: Iterable[Row]) -> Sequence[Row]:
    return RowStore(rows) if task.self_supervised else list(rows)


def _without(task: type[TaskData], rows: Sequence[Row], inputs: set[Row]) -> Sequence[Row]:
    return _held(task, (row for row in rows if row_input(row) not in inputs))


def _dev_inputs(rows: Sequence[Row], most: int) -> set[Row]:
    """Rows with the same input, and the parts of one document, stay on one side."""
    # The seed is fixed, so that runs with different seeds are scored on the same rows.
    rng = random.Random(0)
    if isinstance(rows, RowStore):
        most = _MOST_DEV_CORPUS_DOCUMENTS
        sample = rng.sample(range(len(rows)), min(len(rows), round(most / _DEV_SHARE)))
        rows = [rows[n] for n in sample]
    elif len(rows[0]) == 1:
        most = _MOST_DEV_DOCUMENTS
    inputs = list(dict.fromkeys(map(row_input, rows)))
    if len(inputs) < 2:
        raise NlpkitError(
            "There is only one distinct row, so none can be held out. Add rows, or give --dev. "
            "In a text file, each line is a row."
        )
    return set(rng.sample(inputs, max(1, min(most, round(len(inputs) * _DEV_SHARE)))))


def row_input(row: Row) -> Row:
    return row[:-1] or row


def row_texts(task: type[TaskData], rows: Sequence[Row]) -> Iterator[str]:
    """The texts that the tokenizer will read. It doesn't read labels, tags or numbers."""
    last = task.columns[-1]
    is_answer = last.kind == "number" or (last.kind == "label" and not last.optional)
    past = -1 if is_answer or any(task.row_labels(rows)) else None
    return (cell_text(cell) for row in rows for cell in row[:past])
