"""What a run will do: its settings, backbone and rows, found before any weights are loaded."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Row, Task
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.data.splits import Splits, read_splits
from nlpkit.engine.models.sources import Source
from nlpkit.engine.settings import (
    Choices,
    MachineSettings,
    ReadingSettings,
    TrainingSettings,
    choose,
    keys,
    pick,
    read_config,
)

logger = logging.getLogger(__name__)

_DOCUMENTS_AT_ONCE = 64


@dataclass(frozen=True)
class Plan:
    task: str
    given: dict[str, Any]
    choices: Choices
    machine: MachineSettings
    recipe: TrainingSettings
    source: Source
    splits: Splits
    rows: Sequence[Row]
    """The training rows, with documents cut up."""
    out: str | Path | None
    synthetic: bool


def merge_settings(config: str | Path | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = read_config(config) if config else {}
    for key in ("train", "dev", "test", "out"):
        if not isinstance(given.get(key, ""), str):
            raise NlpkitError(f"In {config}, {key} must be one path.")
    return given | {key: value for key, value in arguments.items() if value is not None}


def take_reading(given: dict[str, Any]) -> dict[str, Any]:
    """Take out the keys that say how data files are read."""
    taken = {key: given.pop(key, None) for key in keys(ReadingSettings)}
    return pick(ReadingSettings, taken).model_dump()


def make_plan(task: str, given: Mapping[str, Any]) -> Plan:
    given = dict(given)
    train, dev, test, columns, out = (
        given.pop(key, None) for key in ("train", "dev", "test", "columns", "out")
    )
    reading = take_reading(given)
    demo = ["demo"] if train is None else []
    values = registry().task_defaults(task, *demo) | given
    # A mistake in the settings or the data is found before anything is downloaded.
    kind, recipe = choose(task, values).task, pick(TrainingSettings, values)
    if demo:
        logger.info("No --train: this is the demo, on synthetic data.")
    splits = read_splits(kind, train, dev, test, columns, recipe.skip_bad_rows, **reading)
    source = Source.for_task(recipe.backbone, task)

    values = registry().task_defaults(task, source.family, *demo) | given
    choices, recipe = choose(task, values), pick(TrainingSettings, values)
    rows = training_rows(kind, splits, choices.task_settings)
    machine = pick(MachineSettings, values)
    return Plan(task, given, choices, machine, recipe, source, splits, rows, out, bool(demo))


def training_rows(kind: type[Task], splits: Splits, settings: Any) -> Sequence[Row]:
    """The rows to train on, with documents cut up and the task's own rows added."""
    if isinstance(splits.train, RowStore):
        documents = iter(splits.train)
        groups = iter(lambda: list(islice(documents, _DOCUMENTS_AT_ONCE)), [])
        return RowStore(row for group in groups for row in kind.expand(group, settings))
    rows = kind.expand(list(splits.train), settings)
    return rows + kind.augment(list(rows), settings)
