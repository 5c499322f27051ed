"""Merge settings from their sources, and hand each component the keys that it declares."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from nlpkit.core.decoder import Decoder
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.metric import Metric
from nlpkit.core.registry import Entry, registry
from nlpkit.core.settings import Settings, describe
from nlpkit.core.task import Task

S = TypeVar("S", bound=Settings)


def _listed(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


class MachineSettings(Settings):
    """Where to compute. A run folder doesn't keep these."""

    backend: str | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"


class ScoringSettings(Settings):
    metric: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]


class ModelSettings(ScoringSettings):
    decoder: Annotated[str, Field(min_length=1)] | None = None
    predict_batch_size: PositiveInt = 64


class TrainingSettings(Settings):
    backbone: Annotated[str, BeforeValidator(_path_as_text)] = "bert-base-chinese"
    layers: PositiveInt | None = None
    tokenizer: str
    epochs: PositiveInt = 3
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 16
    accumulate: PositiveInt = 1
    lr: PositiveFloat = 5e-5
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.1
    weight_decay: NonNegativeFloat = 0.01
    clip: NonNegativeFloat = 1.0
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    seed: NonNegativeInt = 0
    eval_steps: PositiveInt | None = None


@dataclass(frozen=True)
class Choices:
    """The task, decoder and metrics that some settings select."""

    task_name: str
    task: type[Task]
    task_settings: Settings
    model: ModelSettings
    decoder: Decoder | None
    metrics: dict[str, Metric]

    def all_settings(self) -> list[Settings]:
        decoding = [self.decoder.settings] if self.decoder else []
        scoring = [metric.settings for metric in self.metrics.values()]
        return [self.model, self.task_settings, *decoding, *scoring]


def keys(kind: type[Settings], changeable_only: bool = False) -> set[str]:
    return {
        field.alias or name
        for name, field in kind.model_fields.items()
        if not (changeable_only and field.frozen)
    }


def pick(kind: type[S], values: Mapping[str, Any]) -> S:
    try:
        return kind(**{key: values[key] for key in keys(kind) if key in values})
    except ValidationError as error:
        raise NlpkitError(f"Invalid setting: {describe(error)}.") from error


def flatten(parts: Sequence[Settings]) -> dict[str, Any]:
    return {key: value for part in parts for key, value in part.model_dump(by_alias=True).items()}


def make_metrics(values: Mapping[str, Any]) -> dict[str, Metric]:
    kinds = {name: registry().load("metric", name) for name in pick(ScoringSettings, values).metric}
    return {name: kind(pick(kind.Settings, values)) for name, kind in kinds.items()}


def choose(task_name: str, values: Mapping[str, Any]) -> Choices:
    task = registry().load("task", task_name)
    values = {"decoder": task.decoder_name, "metric": list(task.metrics), **values}
    model = pick(ModelSettings, values)
    decoder = None
    if model.decoder:
        kind = registry().load("decoder", model.decoder)
        decoder = kind(pick(kind.Settings, values))
    task_settings = pick(task.Settings, values)
    return Choices(task_name, task, task_settings, model, decoder, make_metrics(values))


def refuse_unknown(given: Mapping[str, Any], parts: Sequence[Settings], training: bool) -> None:
    """Raise for a key that none of `parts` takes, saying what would take it."""
    known = set().union(*(keys(type(part), changeable_only=not training) for part in parts))
    for key in sorted(given.keys() - known):
        fixed = keys(TrainingSettings).union(*(keys(type(part)) for part in parts))
        if key in fixed and any(isinstance(part, ModelSettings) for part in parts):
            raise NlpkitError(f"The setting '{key}' is chosen in training, with `nlpkit run`.")
        takers = [
            f"--decoder {entry.name}"
            for entry in registry().entries("decoder")
            if _takes(entry, key)
        ]
        if takers:
            raise NlpkitError(f"The setting '{key}' needs {' or '.join(takers)}.")
        raise unknown_name("setting", key, known)


def _takes(entry: Entry, key: str) -> bool:
    try:
        return key in keys(entry.load().Settings)
    except NlpkitError:
        return False


def read_config(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise NlpkitError(f"Can't read {path} as TOML: {error}") from error
