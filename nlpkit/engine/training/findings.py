"""What is worth knowing about some training rows, before time is spent on them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from nlpkit.core.task import Row, Task
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.data.splits import row_input, row_texts
from nlpkit.engine.models.vocabulary import unknown_characters

_SAMPLE_ROWS = 5000
_RARE_LABEL, _DOMINANT_SHARE, _NOTABLE_SHARE = 5, 0.9, 0.01


def spread(values: Iterable[int]) -> dict[str, int]:
    ends = np.percentile(np.fromiter(values, np.int64), [0, 50, 95, 100], method="higher")
    return dict(zip(("least", "median", "95%", "most"), ends.tolist(), strict=True))


def tally(task: type[Task], rows: Sequence[Row]) -> dict[str, Any]:
    """Rows that repeat an earlier one or give its input another reference, and the labels."""
    distinct = len(np.unique(np.fromiter(map(hash, rows), np.int64)))
    inputs = len(np.unique(np.fromiter((hash(row_input(row)) for row in rows), np.int64)))
    labels = dict(Counter(task.row_labels(rows)).most_common())
    return {"duplicates": len(rows) - distinct, "conflicts": distinct - inputs, "labels": labels}


def unknown(tokenizer: Tokenizer, texts: Iterable[str]) -> dict[str, Any]:
    counts, share = unknown_characters(tokenizer, texts)
    return {"distinct": len(counts), "share": share, "commonest": dict(counts.most_common(20))}


def findings(
    task: type[Task],
    rows: Sequence[Row],
    tokenizer: Tokenizer | None,
    counts: Mapping[str, Any] | None = None,
) -> list[str]:
    """`counts` is the rows' `tally`, if it is already known."""
    found, sample = [], list(islice(rows, _SAMPLE_ROWS))
    if task.looks_swapped(sample):
        first, last = task.columns[0].name, task.columns[-1].name
        found.append(
            f"The {first} and the {last} look swapped. If so, give --columns with the {first} "
            "first, such as --columns 2,1."
        )
    counts = counts or tally(task, rows)
    labels = Counter(counts["labels"])
    if counts["duplicates"] > _NOTABLE_SHARE * len(rows):
        found.append(f"{counts['duplicates']} of {len(rows)} training rows repeat an earlier one.")
    if labels and counts["conflicts"]:
        found.append(f"{counts['conflicts']} rows give an earlier row's input another label.")
    if rare := [label for label, count in labels.items() if count < _RARE_LABEL]:
        found.append(f"{len(rare)} labels have under {_RARE_LABEL} examples, such as {rare[0]!r}.")
    for label, count in labels.most_common(1):
        if len(labels) > 1 and count > _DOMINANT_SHARE * labels.total():
            found.append(f"{count / labels.total():.0%} of the labels are {label!r}.")
    texts = islice(row_texts(task, rows), _SAMPLE_ROWS)
    if tokenizer and (lacking := unknown(tokenizer, texts))["share"] > _NOTABLE_SHARE:
        found.append(
            f"The tokenizer lacks {lacking['share']:.1%} of the characters, such as "
            f"{' '.join(list(lacking['commonest'])[:5])}. To keep them, add --set new_tokens=1000 "
            "or --tokenizer lossless."
        )
    return found
