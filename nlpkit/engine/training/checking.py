"""Report what is worth knowing about a task's data, before time is spent training on it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Row, Task
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.data.cells import cell_text
from nlpkit.engine.data.columns import ColumnChoice
from nlpkit.engine.data.readers import Data
from nlpkit.engine.data.splits import overlap, read_parts, row_input, row_texts
from nlpkit.engine.models.loading import choose_backend, prepare_task
from nlpkit.engine.models.stored_model import StoredModel
from nlpkit.engine.models.vocabulary import unknown_characters
from nlpkit.engine.settings import keys, refuse_unknown
from nlpkit.engine.training.plans import merge_settings, resolve_settings, separate_data

_SAMPLE_DOCUMENTS = 20_000
_SAMPLE_ROWS = 5000
_RARE_LABEL, _DOMINANT_SHARE, _NOTABLE_SHARE = 5, 0.9, 0.01


def check(
    task: str,
    train: Data | None = None,
    dev: Data | None = None,
    test: Data | None = None,
    *,
    columns: ColumnChoice = None,
    config: str | Path | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Read the data as `run` would, without loading any weights, and describe it.

    The result has facts under "train", "dev" and "test", their "overlap", and "findings" in words.
    """
    named = {"train": train, "dev": dev, "test": test, "columns": columns}
    data, given = separate_data(merge_settings(config, named | settings))
    if data["train"] is None:
        raise NlpkitError("Give the data to check with --train FILE.")
    choices, recipe, machine = resolve_settings(task, given)
    kind, parts = choices.task, [machine, recipe, *choices.all_settings()]
    # Only a key that may be the backend's own is worth importing its framework for.
    if given.keys() - set().union(*(keys(type(part)) for part in parts)):
        parts.append(choose_backend(machine).Settings())
    refuse_unknown(given, parts, training=True)

    rows, datasets = read_parts(kind, **data, skip_bad=recipe.skip_bad_rows)
    report: dict[str, Any] = {}
    for name, own in rows.items():
        report[name] = {"rows": len(own), **datasets[name].describe(), **_tally(kind, own)}
        texts = list(report[name]["columns"])[: -1 if report[name]["labels"] else None]
        report[name]["characters"] = {
            column: _spread(len(cell_text(row[n])) for row in own) for n, column in enumerate(texts)
        }
    report["overlap"] = overlap(rows)

    notes, tokenizer = [], None
    if report["overlap"]:
        notes.append(
            f"{report['overlap']} training rows repeat a dev or test input, and will be left out."
        )
    for name in sorted(rows.keys() - {"train"}):
        if unseen := report[name]["labels"].keys() - report["train"]["labels"].keys():
            notes.append(f"{name} has labels that train lacks: {', '.join(sorted(unseen)[:5])}.")
    try:
        stored = StoredModel(recipe.backbone)
        backend = choose_backend(machine, stored)("cpu", "fp32")
    except NlpkitError as error:
        notes.append(f"Tokens were not counted, and the task has not checked the labels. {error}")
    else:
        # One random layer is enough to lay the examples out as a run would.
        recipe = recipe.model_copy(update={"from_scratch": True, "layers": 1})
        most = _SAMPLE_DOCUMENTS if kind.self_supervised else None
        expanded = kind.expand(list(rows["train"][:most]), choices.task_settings)
        built, vocabulary = prepare_task(choices, recipe, backend, expanded, stored)
        tokenizer, report["tokenizer"] = built.tokenizer, vocabulary.choice
        own_tokenizer = stored.tokenizer()
        for name, own in rows.items():
            report[name]["unknown_characters"] = _unknown(tokenizer, row_texts(kind, own))
            if vocabulary.carried:
                lacking = _unknown(own_tokenizer, row_texts(kind, own))
                report[name]["unknown_to_backbone"] = lacking
        if not kind.self_supervised:
            for name in sorted(rows.keys() - {"train"}):  # a task refuses rows that it can't score
                built.questions(kind.expand(list(rows[name]), choices.task_settings))
            examples = built.encode(expanded)
            cut, tokens = sum(e.cut for e in examples), _spread(e.tokens for e in examples)
            report["train"] |= {"examples": len(examples), "tokens": tokens, "cut": cut}
            if cut:
                notes.append(f"{cut} training examples are too long, and will be cut.")
    report["findings"] = findings(kind, rows["train"], tokenizer, report["train"]) + notes
    return report


def findings(
    task: type[Task],
    rows: Sequence[Row],
    tokenizer: Tokenizer | None,
    counts: Mapping[str, Any] | None = None,
) -> list[str]:
    """Warnings about the training rows. `counts` is their `_tally`, if that is already known."""
    found, sample = [], list(islice(rows, _SAMPLE_ROWS))
    if task.looks_swapped(sample):
        first, last = task.columns[0].name, task.columns[-1].name
        found.append(
            f"The {first} and the {last} look swapped. If so, give --columns with the {first} "
            "first, such as --columns 2,1."
        )
    counts = counts or _tally(task, rows)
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
    if tokenizer and (lacking := _unknown(tokenizer, texts))["share"] > _NOTABLE_SHARE:
        found.append(
            f"The tokenizer lacks {lacking['share']:.1%} of the characters, such as "
            f"{' '.join(list(lacking['commonest'])[:5])}. To keep them, "
            f"{registry().data['advice']['characters']}."
        )
    return found


def _spread(values: Iterable[int]) -> dict[str, int]:
    ends = np.percentile(np.fromiter(values, np.int64), [0, 50, 95, 100], method="higher")
    return dict(zip(("least", "median", "95%", "most"), ends.tolist(), strict=True))


def _tally(task: type[Task], rows: Sequence[Row]) -> dict[str, Any]:
    """Count the labels, the repeated rows, and the rows that give an input a second reference."""
    distinct = len(np.unique(np.fromiter(map(hash, rows), np.int64)))
    inputs = len(np.unique(np.fromiter((hash(row_input(row)) for row in rows), np.int64)))
    labels = dict(Counter(task.row_labels(rows)).most_common())
    return {"duplicates": len(rows) - distinct, "conflicts": distinct - inputs, "labels": labels}


def _unknown(tokenizer: Tokenizer, texts: Iterable[str]) -> dict[str, Any]:
    counts, share = unknown_characters(tokenizer, texts)
    return {"distinct": len(counts), "share": share, "commonest": dict(counts.most_common(20))}
