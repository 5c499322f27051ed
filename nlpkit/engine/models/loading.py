"""Build a task: from a run folder, from a published model, or to be trained."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Changes, Checkpoint, task_head
from nlpkit.core.backend import Backend
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.settings import Settings
from nlpkit.core.task import Row, Task, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.data.splits import row_texts
from nlpkit.engine.models.stored_model import StoredModel
from nlpkit.engine.models.vocabulary import Vocabulary, check_size, fit_vocabulary
from nlpkit.engine.processes import place
from nlpkit.engine.settings import (
    Choices,
    MachineSettings,
    TrainingSettings,
    choose,
    pick,
    refuse_unknown,
)
from nlpkit.helpers.mapped import reading

logger = logging.getLogger(__name__)


def load_task(
    model: str | Path, task: str | None = None, **settings: Any
) -> tuple[Task, Choices, StoredModel]:
    """Load the trained task of a run folder or a published model, with its settings and files."""
    given = {key: value for key, value in settings.items() if value is not None}
    stored, machine = StoredModel(model, base=given.pop("base", None)), pick(MachineSettings, given)
    if stored.run and task not in (None, stored.run["task"]):
        raise NlpkitError(
            f"{model} was trained for {stored.run['task']}, not {task}. Leave out --task."
        )
    if stored.run:
        stored.require_plugin("task", task := stored.run["task"])
        for kind, needed in replaceable_plugins(stored.run["settings"]):
            if kind not in given:
                stored.require_plugin(kind, needed)
    name, checkpoint, state = _trained_for(stored, task)
    head = task_head(checkpoint.config)
    if head and not task and name == registry().data["embedder"]:
        logger.warning(
            "nlpkit can't use the head of a %s, so %s can only embed, or be a --backbone.",
            head,
            model,
        )
    given = _without_unsupported(stored, state, given)
    choices = choose(name, state.settings | given)
    backend = start_backend(machine, stored, given, choices.all_settings(), training=False)
    tokenizer = stored.tokenizer()
    check_size(tokenizer, checkpoint.config.get("vocab_size", len(tokenizer)))
    return trained_task(stored, choices, backend, tokenizer, checkpoint, state), choices, stored


def replaceable_plugins(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The kind and name of a run's decoder and metrics, which can be changed on loading."""
    decoders = [("decoder", settings["decoder"])] if settings.get("decoder") else []
    return decoders + [("metric", name) for name in settings.get("metric", [])]


def trained_task(
    stored: StoredModel,
    choices: Choices,
    backend: Backend,
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    state: TaskState,
) -> Task:
    """Build the task on the stored model's architecture, with these trained weights."""
    changes = Changes(lm_head=choices.task.predicts_tokens(), trains=False)
    with reading(*checkpoint.weights.values()):
        backbone = stored.backbone_class(checkpoint, backend, changes)
    return choices.task(choices.task_settings, backbone, tokenizer, choices.decoder, state)


def choose_backend(machine: MachineSettings, stored: StoredModel | None = None) -> type[Backend]:
    """The backend that the user, the bridge or the launcher names, or else the first installed."""
    entries = registry().entries("backend")
    bridged = stored.backbone_class.backend_name if stored else None
    if stored and bridged and machine.backend not in (None, bridged):
        raise NlpkitError(f"{stored.name} goes through a bridge that needs --backend {bridged}.")
    name = machine.backend or bridged or place().backend
    name = name or next((entry.name for entry in entries if entry.installed), None)
    if name is None:
        commands = " or ".join(entry.install_command for entry in entries)
        raise NlpkitError(f"No backend is installed. In a clone of nlpkit, run: {commands}")
    kind: type[Backend] = registry().load("backend", name)
    return kind


def start_backend(
    machine: MachineSettings,
    stored: StoredModel,
    given: Mapping[str, Any],
    parts: Sequence[Settings],
    training: bool,
) -> Backend:
    """Start the backend. It takes its settings last, so keys that nobody took are refused here."""
    kind = choose_backend(machine, stored)
    own = pick(kind.Settings, given)
    refuse_unknown(given, [machine, own, *parts], training)
    backend, here = kind(machine.device, machine.precision, own), place()
    if machine.devices > 1:
        if here.world == 1:
            raise NlpkitError(
                "A loaded model runs on one device. For several, use --devices with the predict "
                "and embed commands, or start this program under torchrun."
            )
        backend.join(here.rank, here.world, here.local_rank)
    return backend


def prepare_task(
    choices: Choices,
    recipe: TrainingSettings,
    backend: Backend,
    rows: Sequence[Row],
    stored: StoredModel | None = None,
) -> tuple[Task, Vocabulary]:
    """Build a task to train, on its pretrained backbone, with a tokenizer fitted to the rows."""
    kind, stored = choices.task, stored or StoredModel(recipe.backbone)
    stored.require_ability(choices.task_name)
    vocabulary = fit_vocabulary(stored, kind, recipe, lambda: row_texts(kind, rows))
    facts = kind.study(rows, vocabulary.tokenizer, choices.task_settings)
    if recipe.from_scratch:
        checkpoint, state = Checkpoint(stored.config, {}), TaskState()
    else:
        checkpoint, state = stored.read(kind)
    if stored.run and stored.run["task"] != choices.task_name:
        state = TaskState(state.weights, kind.adopt(checkpoint, stored.folder).facts)
    changes = Changes(
        layers=recipe.layers,
        dropout=recipe.dropout,
        origins=vocabulary.tokenizer.origins,
        lm_head=kind.predicts_tokens(),
        tasks=kind.task_ids,
        random_seed=recipe.seed if recipe.from_scratch else None,
        lora=recipe.lora,
        lora_alpha=recipe.lora_alpha,
    )
    with reading(*checkpoint.weights.values()):
        backbone = stored.backbone_class(checkpoint, backend, changes)
    stored.forget_weights()
    state = kind.inherit(state, facts)
    task = kind(choices.task_settings, backbone, vocabulary.tokenizer, choices.decoder, state)
    return task, vocabulary


def _without_unsupported(
    stored: StoredModel, state: TaskState, given: dict[str, Any]
) -> dict[str, Any]:
    """Drop the model's settings that nlpkit can't apply, once the user has turned each one off."""
    flags = {
        key: f"--set {key}={off}"
        for key, off in state.unsupported.items()
        if key not in given or not _is_off(given[key], off)
    }
    if flags:
        raise NlpkitError(
            f"nlpkit can't apply {stored.name}'s own {', '.join(flags)}, so its results would "
            f"differ from its authors'. To run it without them, add {' '.join(flags.values())}"
        )
    return {key: value for key, value in given.items() if key not in state.unsupported}


def _is_off(value: Any, off: Any) -> bool:
    """An empty value counts as 0, whether it is given in Python or as JSON on the command line."""
    with suppress(TypeError, ValueError):
        value = json.loads(value)
    return bool((value or 0) == off)


def _tasks_by_preference() -> Iterator[tuple[str, type[Task]]]:
    """Yield the tasks to try on a published model, in an order that no installation changes."""
    first, last = registry().data["published"], registry().data["embedder"]
    yield from ((name, registry().load("task", name)) for name in first)
    embedder = registry().load("task", last)
    for entry in sorted(registry().entries("task"), key=attrgetter("name")):
        with suppress(NlpkitError):
            # A task that extends the embedder would, like it, take any model.
            if entry.plugin != "nlpkit" and not issubclass(entry.load(), embedder):
                yield entry.name, registry().load("task", entry.name)
    yield last, embedder


def _trained_for(stored: StoredModel, task: str | None) -> tuple[str, Checkpoint, TaskState]:
    """Read the model for the given task, or for the first task that can use it as it is."""
    named = [(task, registry().load("task", task))] if task else _tasks_by_preference()
    for name, kind in named:
        if task:
            stored.require_ability(name)
        elif kind.needs not in stored.backbone_class.abilities(stored.config):
            continue
        checkpoint, state = stored.read(kind)
        if state.trained:
            stored.forget_weights()
            return name, checkpoint, state
    raise NlpkitError(
        f"{stored.name} has not been trained for {task or 'any task'}. "
        f"Train it: nlpkit run {task or 'TASK'} --backbone {stored.name} --train FILE"
    )
