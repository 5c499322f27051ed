"""A run's training, dev and test rows, kept apart."""

import logging
import random
from dataclasses import dataclass

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row, Task
from nlpkit.engine.data import Data, labelled_rows
from nlpkit.engine.headers import ColumnChoice

logger = logging.getLogger(__name__)

_DEV_SHARE = 0.1
_MOST_DEV_DOCUMENTS = 20


@dataclass(frozen=True)
class Splits:
    train: list[Row]
    dev: list[Row]
    test: list[Row]


def read_splits(
    task: type[Task], train: Data | None, dev: Data | None, test: Data | None, columns: ColumnChoice
) -> Splits:
    if train is None and (dev is not None or test is not None or columns):
        raise NlpkitError("--dev, --test and --columns need --train.")
    rows = task.demo() if train is None else labelled_rows(train, task, columns)
    dev_rows, test_rows = (
        [] if d is None else labelled_rows(d, task, columns) for d in (dev, test)
    )
    held_out = set(map(_input, dev_rows + test_rows))
    kept = [row for row in rows if _input(row) not in held_out]
    if not kept:
        raise NlpkitError(
            "Every training input is also in the dev or test data, which is never trained on. "
            "Give other data, or leave out --dev to split some off."
        )
    if repeated := len(rows) - len(kept):
        logger.info("%d training rows repeat a dev or test input, and are left out.", repeated)
    if not dev_rows:
        kept, dev_rows = _split_off_dev(kept, task.most_dev_rows)
    return Splits(kept, dev_rows, test_rows)


def _split_off_dev(rows: list[Row], most: int) -> tuple[list[Row], list[Row]]:
    """Rows with the same input, and the parts of one document, stay on one side."""
    inputs = list(dict.fromkeys(map(_input, rows)))
    if len(inputs) < 2:
        raise NlpkitError(
            "There is only one distinct row, so none can be held out. Add rows, or give --dev. "
            "In a text file, each line is a row."
        )
    documents = len(rows[0]) == 1
    count = min(_MOST_DEV_DOCUMENTS if documents else most, round(len(inputs) * _DEV_SHARE))
    # Not the run's seed: runs that differ in it must be comparable.
    held_out = set(random.Random(0).sample(inputs, max(1, count)))
    dev = [row for row in rows if _input(row) in held_out]
    unit = "documents" if documents else "rows"
    logger.info(
        "No --dev: %d of %d %s are split off and not trained on.", len(dev), len(rows), unit
    )
    return [row for row in rows if _input(row) not in held_out], dev


def _input(row: Row) -> Row:
    return row[:-1] or row
