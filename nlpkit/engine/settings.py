"""Merge settings from their sources, and hand each component the keys that it declares."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
)

from nlpkit.core.decoder import Decoder
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.metric import Metric
from nlpkit.core.registry import builtin_data, registry
from nlpkit.core.settings import FromFile, Settings, describe
from nlpkit.core.task import Column, Task
from nlpkit.engine.data.readers import input_dataset
from nlpkit.engine.files import user_path

S = TypeVar("S", bound=Settings)


def _listed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # A Chinese keyboard types a full-width comma. It separates only if it is between words.
    return [name.strip() for name in re.split(r",|(?<=\w)，\s*(?=\w)", value)]


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


_Name = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
_Token = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class MachineSettings(Settings):
    """Where to compute. A run folder doesn't keep these."""

    backend: str | None = Field(
        None, description="The framework. Default: the one that is installed, or torch if both are"
    )
    device: Literal["auto", "cpu", "gpu"] = Field(
        "auto", description="Where to compute. auto takes a GPU if there is one"
    )
    devices: PositiveInt = Field(1, description="Processes that share the work, one for each GPU")
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = Field(
        "auto", description="auto is the fastest float type; int8 is for predicting on a CPU"
    )


class ReadingSettings(Settings):
    """How data files are read. A run is identified by its rows, so it doesn't keep these."""

    encoding: str | None = None
    header: bool | None = None
    sheet: str | int | None = None


class ScoringSettings(Settings):
    metric: Annotated[list[str], BeforeValidator(_listed)] = Field(
        description="The metrics to compute. The first one picks the best checkpoint"
    )


class ModelSettings(ScoringSettings):
    decoder: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="How a task that generates chooses its tokens. Default: the task's own"
    )
    predict_batch_size: PositiveInt | None = Field(
        None,
        description="The most inputs computed at once. Batches are sized in tokens too. "
        "Default: 64 on a CPU, and 4,096 on a GPU",
    )


class TrainingSettings(Settings):
    backbone: _Name = Field(
        builtin_data()["default_backbone"],
        description="A short name, a hub name, a folder, or BRIDGE:NAME",
    )
    layers: PositiveInt | None = Field(None, description="Keep only the backbone's first layers")
    from_scratch: bool = Field(False, description="Use the backbone's config, with random weights")
    lora: PositiveInt | None = Field(
        None,
        description="Freeze the backbone, and train LoRA adapters of this rank. "
        "The default lr is then ten times the task's, up to 5e-4",
    )
    lora_alpha: PositiveFloat = Field(32, description="An adapter is scaled by lora_alpha / lora")
    tokenizer: _Name | None = Field(
        None, description="A tokenizer's name, or a model to borrow one from. Default: the task's"
    )
    tokens: Annotated[list[_Token], FromFile()] = Field(
        [], description="Your own tokens, to add: A,B,C or a file of one a line"
    )
    new_tokens: NonNegativeInt = Field(
        0, description="Add up to this many frequent characters that the tokenizer lacks"
    )
    new_terms: NonNegativeInt = Field(0, description="Add this many of the data's frequent terms")
    epochs: PositiveInt = Field(3, description="Passes over the training data")
    max_steps: PositiveInt | None = Field(
        None, description="Train for this many steps, in place of epochs"
    )
    batch_size: PositiveInt = Field(16, description="Examples per step, over all devices")
    accumulate: PositiveInt = Field(
        1, description="Split each batch into this many passes, to save memory"
    )
    lr: PositiveFloat = Field(5e-5, description="AdamW's peak learning rate")
    warmup: float = Field(
        0.1,
        ge=0,
        le=1,
        description="Share of the steps over which the learning rate rises, before it falls",
    )
    weight_decay: NonNegativeFloat = Field(
        0.01, description="AdamW's weight decay, which skips biases and norms"
    )
    clip: NonNegativeFloat = Field(1.0, description="Limit on the gradient's norm; 0 for none")
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = Field(
        None, description="The dropout probability. Default: the backbone's"
    )
    seed: NonNegativeInt = Field(
        0, description="Seeds the order of the data, the noise and dropout"
    )
    eval_steps: PositiveInt | None = Field(
        None, description="Steps between evaluations on dev. Default: each epoch"
    )
    save_minutes: PositiveFloat = Field(5, description="Minutes between checkpoints to resume from")
    save_steps: PositiveInt | None = Field(
        None, description="Steps between checkpoints, in place of save_minutes"
    )
    skip_bad_rows: bool = Field(False, description="Leave out and count rows that can't be used")


@dataclass(frozen=True)
class Choices:
    """The task, decoder and metrics that some settings select."""

    task_name: str
    task: type[Task]
    task_settings: Settings
    model: ModelSettings
    decoder: Decoder | None
    metrics: dict[str, Metric]
    values: Mapping[str, Any]

    def all_settings(self) -> list[Settings]:
        decoding = [self.decoder.settings] if self.decoder else []
        scoring = [metric.settings for metric in self.metrics.values()]
        return [self.model, self.task_settings, *decoding, *scoring]

    def suited_to(self, task: Task) -> "Choices":
        """The same choices with the built task's default metrics, which depend on its data."""
        values = {"metric": list(task.metrics), **self.values, "decoder": self.model.decoder}
        return replace(self, model=pick(ModelSettings, values), metrics=make_metrics(values))


def keys(kind: type[Settings], changeable_only: bool = False) -> set[str]:
    return {
        field.alias or name
        for name, field in kind.model_fields.items()
        if not (changeable_only and field.frozen)
    }


def pick(kind: type[S], values: Mapping[str, Any]) -> S:
    """Build the settings class `kind` from those of the values that it declares."""
    picked = {key: values[key] for key in keys(kind) if key in values}
    for name, field in kind.model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, FromFile) and isinstance(picked.get(name), str | Path):
                picked[name] = _from_file(picked[name], mark)
    try:
        return kind(**picked)
    except ValidationError as error:
        raise NlpkitError(f"Invalid setting: {describe(error)}.") from error


def _from_file(value: str | Path, mark: FromFile) -> list[Any]:
    named_as_file = re.search(r"\.(txt|[ct]sv|jsonl?|xlsx|parquet|gz)$", str(value), re.IGNORECASE)
    if not (mark.columns or named_as_file or isinstance(value, Path) or os.path.isfile(value)):  # noqa: PTH113
        return [item for item in _listed(value) if item]
    columns = [Column(name) for name in mark.columns or ("text",)]
    rows = input_dataset(value, columns, [], None).rows()
    return list(rows) if mark.columns else [text.strip() for (text,) in rows if text.strip()]


def flatten(parts: Sequence[Settings]) -> dict[str, Any]:
    return {key: value for part in parts for key, value in part.model_dump(by_alias=True).items()}


def make_metrics(values: Mapping[str, Any]) -> dict[str, Metric]:
    kinds = {name: registry().load("metric", name) for name in pick(ScoringSettings, values).metric}
    return {name: kind(pick(kind.Settings, values)) for name, kind in kinds.items()}


def choose(task_name: str, values: Mapping[str, Any]) -> Choices:
    task = registry().load("task", task_name)
    full = {"decoder": task.decoder_name, "metric": list(task.metrics), **values}
    model = pick(ModelSettings, full)
    if bool(model.metric) != bool(task.metrics):
        raise NlpkitError(f"{task_name} takes {'at least one' if task.metrics else 'no'} --metric.")
    decoder = None
    if model.decoder:
        if not task.decoder_name:
            raise NlpkitError(f"{task_name} doesn't generate, so it takes no --decoder.")
        kind = registry().load("decoder", model.decoder)
        decoder = kind(pick(kind.Settings, full))
    own = pick(task.Settings, full)
    return Choices(task_name, task, own, model, decoder, make_metrics(full), values)


def refuse_unknown(given: Mapping[str, Any], parts: Sequence[Settings], training: bool) -> None:
    """Refuse a key that none of `parts` declares, and name any plugin that does declare it."""
    known = set().union(*(keys(type(part), changeable_only=not training) for part in parts))
    for key in sorted(given.keys() - known):
        fixed = keys(TrainingSettings).union(*(keys(type(part)) for part in parts))
        if key in fixed and any(isinstance(part, ModelSettings) for part in parts):
            raise NlpkitError(f"The setting '{key}' is chosen in training, with `nlpkit run`.")
        takers = [
            f"--{kind} {name}"
            for kind in ("decoder", "metric")
            for name, plugin in registry().usable(kind)
            if key in keys(plugin.Settings)
        ]
        if takers:
            raise NlpkitError(f"The setting '{key}' needs {' or '.join(takers)}.")
        raise unknown_name("setting", key, known)


def read_config(path: str | Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(user_path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise NlpkitError(f"Can't read {path} as TOML: {error}") from error
    if headings := [key for key, value in table.items() if isinstance(value, dict)]:
        raise NlpkitError(f"Settings are one flat table. Take [{headings[0]}] out of {path}.")
    return {key.replace("-", "_"): value for key, value in table.items()}
