"""Look over a task's data as a run would read it, with no weights."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import PretrainingTask, Row, Task
from nlpkit.engine import findings
from nlpkit.engine.corpus import Corpus
from nlpkit.engine.data import Data, labelled_dataset
from nlpkit.engine.headers import ColumnChoice
from nlpkit.engine.loading import choose_backend, prepare_task
from nlpkit.engine.plans import merge_settings
from nlpkit.engine.settings import (
    MachineSettings,
    TrainingSettings,
    choose,
    keys,
    pick,
    refuse_unknown,
)
from nlpkit.engine.sources import Source
from nlpkit.engine.splits import row_input

_SAMPLE_ROWS = 200_000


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
    *sets, columns, _ = (given.pop(key, None) for key in (*named, "out"))
    if sets[0] is None:
        raise NlpkitError("Give the data to check with --train FILE.")
    values = registry().task_defaults(task) | given
    choices, recipe = choose(task, values), pick(TrainingSettings, values)
    machine, kind = pick(MachineSettings, values), choices.task
    parts = [machine, recipe, *choices.all_settings()]
    if given.keys() - set().union(*(keys(type(part)) for part in parts)):
        parts.append(choose_backend(machine).Settings())
    refuse_unknown(given, parts, training=True)

    hold: Any = Corpus if issubclass(kind, PretrainingTask) else list
    report: dict[str, Any] = {}
    rows: dict[str, Sequence[Row]] = {}
    for name, data in zip(("train", "dev", "test"), sets, strict=True):
        if data is not None:
            dataset = labelled_dataset(data, kind, columns, recipe.skip_bad_rows)
            rows[name] = own = hold(dataset.labelled_rows(kind))
            described = dataset.describe()
            report[name] = {"rows": len(own), **described, **findings.repeats(own)}
            report[name]["characters"] = {
                column: findings.spread(len(row[n]) for row in own)
                for n, column in enumerate(described["columns"])
            }
            report[name]["labels"] = dict(Counter(kind.row_labels(own)).most_common())
    held_out = {row_input(row) for name in rows.keys() - {"train"} for row in rows[name]}
    report["overlap"] = sum(row_input(row) in held_out for row in rows["train"])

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
        notes.append(f"Tokens were not counted. {error}")
    else:
        # One random layer is enough to lay the examples out as a run would.
        recipe = recipe.model_copy(update={"from_scratch": True, "layers": 1})
        sample = kind.expand(list(rows["train"][:_SAMPLE_ROWS]), choices.task_settings)
        built, vocabulary = prepare_task(choices, recipe, backend, sample, source)
        tokenizer, report["tokenizer"] = built.tokenizer, vocabulary.choice
        own_tokenizer = source.tokenizer()
        for name, own in rows.items():
            report[name]["unknown_characters"] = findings.unknown(built.tokenizer, own)
            report[name]["unknown_to_backbone"] = findings.unknown(own_tokenizer, own)
        if not isinstance(built, PretrainingTask):
            report["train"] |= _token_counts(built, rows["train"])
            if cut := report["train"]["cut"]:
                notes.append(f"{cut} training examples are too long, and will be cut.")
    report["findings"] = findings.findings(kind, rows["train"], tokenizer) + notes
    return report


def _token_counts(task: Task, rows: Sequence[Row]) -> dict[str, Any]:
    examples = task.encode(task.expand(list(rows), task.settings))
    cut = sum(example.cut for example in examples)
    tokens = findings.spread(example.tokens for example in examples)
    return {"examples": len(examples), "tokens": tokens, "cut": cut}
