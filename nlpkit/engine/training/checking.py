"""Look over a task's data as a run would read it, with no weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import PretrainingTask, Row, Task
from nlpkit.engine.data.columns import ColumnChoice
from nlpkit.engine.data.readers import Data
from nlpkit.engine.data.splits import cell_text, overlap, read_parts, row_texts
from nlpkit.engine.models.loading import choose_backend, prepare_task
from nlpkit.engine.models.sources import Source
from nlpkit.engine.settings import (
    MachineSettings,
    TrainingSettings,
    choose,
    keys,
    pick,
    refuse_unknown,
)
from nlpkit.engine.training import findings
from nlpkit.engine.training.plans import merge_settings, take_reading

_SAMPLE_DOCUMENTS = 20_000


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
    """Facts under "train", "dev" and "test", their "overlap", and "findings" in words."""
    named = {"train": train, "dev": dev, "test": test, "columns": columns}
    given = merge_settings(config, named | settings)
    train, dev, test, columns, _ = (given.pop(key, None) for key in (*named, "out"))
    if train is None:
        raise NlpkitError("Give the data to check with --train FILE.")
    reading = take_reading(given)
    values = registry().task_defaults(task) | given
    choices, recipe = choose(task, values), pick(TrainingSettings, values)
    machine, kind = pick(MachineSettings, values), choices.task
    parts = [machine, recipe, *choices.all_settings()]
    if given.keys() - set().union(*(keys(type(part)) for part in parts)):
        parts.append(choose_backend(machine).Settings())
    refuse_unknown(given, parts, training=True)

    rows, datasets = read_parts(kind, train, dev, test, columns, recipe.skip_bad_rows, **reading)
    report: dict[str, Any] = {}
    for name, own in rows.items():
        report[name] = {"rows": len(own), **datasets[name].describe(), **findings.tally(kind, own)}
        texts = list(report[name]["columns"])[: -1 if report[name]["labels"] else None]
        report[name]["characters"] = {
            column: findings.spread(len(cell_text(row[n])) for row in own)
            for n, column in enumerate(texts)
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
        source = Source(recipe.backbone)
        backend = choose_backend(machine, source)("cpu", "fp32")
    except NlpkitError as error:
        notes.append(f"Tokens were not counted, and the task has not checked the labels. {error}")
    else:
        source.require(task)
        # One random layer is enough to lay the examples out as a run would.
        recipe = recipe.model_copy(update={"from_scratch": True, "layers": 1})
        most = _SAMPLE_DOCUMENTS if issubclass(kind, PretrainingTask) else None
        expanded = kind.expand(list(rows["train"][:most]), choices.task_settings)
        built, vocabulary = prepare_task(choices, recipe, backend, expanded, source)
        tokenizer, report["tokenizer"] = built.tokenizer, vocabulary.choice
        own_tokenizer = source.tokenizer()
        for name, own in rows.items():
            report[name]["unknown_characters"] = findings.unknown(tokenizer, row_texts(kind, own))
            if vocabulary.carried:
                lacking = findings.unknown(own_tokenizer, row_texts(kind, own))
                report[name]["unknown_to_backbone"] = lacking
        if not isinstance(built, PretrainingTask):
            for name in sorted(rows.keys() - {"train"}):  # a task refuses rows that it can't score
                built.questions(kind.expand(list(rows[name]), choices.task_settings))
            report["train"] |= _token_counts(built, expanded)
            if cut := report["train"]["cut"]:
                notes.append(f"{cut} training examples are too long, and will be cut.")
    report["findings"] = findings.findings(kind, rows["train"], tokenizer, report["train"]) + notes
    return report


def _token_counts(task: Task, rows: Sequence[Row]) -> dict[str, Any]:
    examples = task.encode(rows)
    cut = sum(example.cut for example in examples)
    tokens = findings.spread(example.tokens for example in examples)
    return {"examples": len(examples), "tokens": tokens, "cut": cut}
