"""Build a model: from a run folder, from a published model, or to be trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Backbone, Checkpoint
from nlpkit.core.backend import Backend
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Row, Task, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.checkpoints import read_checkpoint
from nlpkit.engine.hub import find_model
from nlpkit.engine.model import Model
from nlpkit.engine.run_folder import RunFolder, StoredRun
from nlpkit.engine.settings import (
    Choices,
    MachineSettings,
    TrainingSettings,
    choose,
    pick,
    refuse_unknown,
)


def load(model: str | Path, *, task: str | None = None, **settings: Any) -> Model:
    """Open a run folder, or a published model by its name or folder.

    `settings` choose the backend, device, precision, decoder and so on.
    """
    given = {key: value for key, value in settings.items() if value is not None}
    folder = find_model(model)
    stored = RunFolder(folder).read() if RunFolder(folder).exists() else _adopt(model, folder, task)
    if task not in (None, stored.task):
        raise NlpkitError(f"{model} was trained for {stored.task}, not {task}. Leave out --task.")
    values = stored.settings | given
    choices, machine = choose(stored.task, values), pick(MachineSettings, given)
    refuse_unknown(given, [machine, *choices.all_settings()], training=False)
    tokenizer = registry().load("tokenizer", values["tokenizer"]).load(folder)
    backbone = _backbone(stored.backbone, tokenizer, choices.task, start_backend(machine)[1])
    built = choices.task(choices.task_settings, backbone, tokenizer, choices.decoder, stored.state)
    name = str(folder.resolve() if Path(model).expanduser().is_dir() else model)
    return Model(built, with_default_metrics(stored.task, built, values), name, folder)


def with_default_metrics(name: str, task: Task, values: Mapping[str, Any]) -> Choices:
    """A built task knows which metrics suit its data."""
    return choose(name, {"metric": list(task.metrics), **values})


def start_backend(machine: MachineSettings) -> tuple[str, Backend]:
    """The named backend, or else the first that is installed."""
    entries = registry().entries("backend")
    name = machine.backend or next((entry.name for entry in entries if entry.installed), None)
    if name is None:
        commands = " or ".join(entry.install_command for entry in entries)
        raise NlpkitError(f"No backend is installed. In a clone of nlpkit, run: {commands}")
    return name, registry().load("backend", name)(machine.device, machine.precision)


def prepare_task(
    choices: Choices, recipe: TrainingSettings, backend: Backend, rows: list[Row]
) -> Task:
    """The task on its pretrained backbone, with a tokenizer and facts from these rows."""
    kind, tokenizer_kind = choices.task, registry().load("tokenizer", recipe.tokenizer)
    folder = find_model(recipe.backbone)
    if RunFolder(folder).exists():
        earlier = RunFolder(folder).read()
        same_task = earlier.task == choices.task_name
        checkpoint, state = earlier.backbone, earlier.state if same_task else TaskState()
    else:
        checkpoint = read_checkpoint(folder)
        state = kind.adopt(checkpoint, folder)
    tokenizer = tokenizer_kind.fit(folder, (text for row in rows for text in row))
    state = kind.inherit(state, kind.study(rows, tokenizer, choices.task_settings))
    shape = {"layers": recipe.layers, "dropout": recipe.dropout}
    backbone = _backbone(checkpoint, tokenizer, kind, backend, **shape)
    return kind(choices.task_settings, backbone, tokenizer, choices.decoder, state)


def _adopt(model: str | Path, folder: Path, task: str | None) -> StoredRun:
    """A published model, as the task asked for or the first task that can use it as it is."""
    checkpoint = read_checkpoint(folder)
    for name in [task] if task else [entry.name for entry in registry().entries("task")]:
        try:
            kind = registry().load("task", name)
        except NlpkitError:
            if task:
                raise
            continue
        if (state := kind.adopt(checkpoint, folder)).trained:
            return StoredRun(name, {"tokenizer": kind.tokenizer_name}, checkpoint, state)
    raise NlpkitError(
        f"{model} has not been trained for {task or 'any task'}. "
        f"Train it: nlpkit run {task or 'TASK'} --backbone {model} --train FILE"
    )


def _backbone(
    checkpoint: Checkpoint, tokenizer: Tokenizer, task: type[Task], backend: Backend, **shape: Any
) -> Backbone:
    needed = max(map(max, tokenizer.origins)) + 1 if tokenizer.origins else len(tokenizer)
    if needed > checkpoint.config.get("vocab_size", needed):
        raise NlpkitError(
            "The tokenizer has more tokens than the model's vocab_size. "
            "Check that both come from the same model."
        )
    kind: type[Backbone] = registry().load("backbone", checkpoint.config["model_type"])
    return kind(checkpoint, backend, origins=tokenizer.origins, lm_head=task.uses_lm_head, **shape)
