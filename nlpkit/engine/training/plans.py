"""Work out a run's settings, backbone and rows, before any weights are loaded."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Row
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.data.splits import Splits, read_splits
from nlpkit.engine.models.stored_model import StoredModel
from nlpkit.engine.settings import (
    Choices,
    MachineSettings,
    ReadingSettings,
    TrainingSettings,
    choose,
    pick,
    read_config,
)

logger = logging.getLogger(__name__)

_DOCUMENTS_AT_ONCE = 64
_LORA_LR_FACTOR, _MOST_LORA_LR = 10, 5e-4


@dataclass(frozen=True)
class Plan:
    task: str
    given: dict[str, Any]
    """The settings that the user chose."""
    choices: Choices
    machine: MachineSettings
    recipe: TrainingSettings
    stored: StoredModel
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


def separate_data(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a command's arguments into those that the data is read with, and the settings."""
    data = {key: arguments.get(key) for key in ("train", "dev", "test", "columns")}
    data |= pick(ReadingSettings, arguments).model_dump()
    return data, {key: value for key, value in arguments.items() if key not in (*data, "out")}


def resolve_settings(
    task: str, given: Mapping[str, Any], *variants: str
) -> tuple[Choices, TrainingSettings, MachineSettings]:
    defaults = registry().task_defaults(task, *variants)
    if (defaults | dict(given)).get("lora"):
        lr = pick(TrainingSettings, defaults).lr
        defaults["lr"] = max(lr, min(_LORA_LR_FACTOR * lr, _MOST_LORA_LR))
    values = defaults | dict(given)
    return choose(task, values), pick(TrainingSettings, values), pick(MachineSettings, values)


def make_plan(task: str, arguments: Mapping[str, Any]) -> Plan:
    data, given = separate_data(arguments)
    demo = ["demo"] if data["train"] is None else []
    # A mistake in the settings or the data is found before anything is downloaded.
    choices, recipe, _ = resolve_settings(task, given, *demo)
    if demo:
        logger.info("No --train: this is the demo, on synthetic data.")
    splits = read_splits(choices.task, **data, skip_bad=recipe.skip_bad_rows)
    stored = StoredModel(recipe.backbone)
    stored.require_ability(task)
    if recipe.lora and recipe.from_scratch:
        raise NlpkitError("lora adapts trained weights, so it can't go with from_scratch.")
    if recipe.lora and not stored.backbone_class.trains_adapters:
        raise NlpkitError(
            f"lora needs one of nlpkit's own architectures, and {stored.name} runs as "
            f"'{stored.backbone_name}'. `nlpkit list backbones` has them."
        )

    choices, recipe, machine = resolve_settings(task, given, stored.family, *demo)
    rows, out = training_rows(choices, splits), arguments.get("out")
    return Plan(task, given, choices, machine, recipe, stored, splits, rows, out, bool(demo))


def training_rows(choices: Choices, splits: Splits) -> Sequence[Row]:
    """The rows to train on, with documents cut up and the task's own rows added."""
    kind, settings = choices.task, choices.task_settings
    if isinstance(splits.train, RowStore):
        documents = iter(splits.train)
        groups = iter(lambda: list(islice(documents, _DOCUMENTS_AT_ONCE)), [])
        return RowStore(row for group in groups for row in kind.expand(group, settings))
    rows = kind.expand(list(splits.train), settings)
    return rows + kind.augment(list(rows), settings)
