"""Build a task: from a run folder, from a published model, or to be trained."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Changes, Checkpoint
from nlpkit.core.backend import Backend
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.settings import Settings
from nlpkit.core.task import Row, Task, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.data.splits import row_texts
from nlpkit.engine.models.configs import task_head
from nlpkit.engine.models.sources import Source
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

logger = logging.getLogger(__name__)


def load_task(
    model: str | Path, task: str | None = None, **settings: Any
) -> tuple[Task, Choices, Source]:
    """The trained task of a run folder or a published model, with its settings and its files."""
    given = {key: value for key, value in settings.items() if value is not None}
    source, machine = Source(model), pick(MachineSettings, given)
    if source.run and task not in (None, source.run["task"]):
        raise NlpkitError(
            f"{model} was trained for {source.run['task']}, not {task}. Leave out --task."
        )
    name, checkpoint, state = _trained_for(source, source.run["task"] if source.run else task)
    head = task_head(checkpoint.config)
    if head and not task and not source.run and name == registry().data["embedder"]:
        logger.warning(
            "nlpkit can't use the head of a %s, so %s can only embed, or be a --backbone.",
            head,
            model,
        )
    given = _without_unsupported(source, state, given)
    choices = choose(name, state.settings | given)
    backend = start_backend(machine, source, given, choices.all_settings(), training=False)
    tokenizer = source.tokenizer()
    check_size(tokenizer, checkpoint.config.get("vocab_size", len(tokenizer)))
    return trained_task(source, choices, backend, tokenizer, checkpoint, state), choices, source


def trained_task(
    source: Source,
    choices: Choices,
    backend: Backend,
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    state: TaskState,
) -> Task:
    """The task on `source`'s architecture, with these weights."""
    changes = Changes(lm_head=choices.task.predicts_tokens(), trains=False)
    backbone = source.kind(checkpoint, backend, changes)
    return choices.task(choices.task_settings, backbone, tokenizer, choices.decoder, state)


def choose_backend(machine: MachineSettings, source: Source | None = None) -> type[Backend]:
    """The named one, or else the bridge's or the launcher's, or else the first installed."""
    entries = registry().entries("backend")
    bridged = source.kind.backend_name if source else None
    if source and bridged and machine.backend not in (None, bridged):
        raise NlpkitError(f"{source.name} goes through a bridge that needs --backend {bridged}.")
    name = machine.backend or bridged or place().backend
    name = name or next((entry.name for entry in entries if entry.installed), None)
    if name is None:
        commands = " or ".join(entry.install_command for entry in entries)
        raise NlpkitError(f"No backend is installed. In a clone of nlpkit, run: {commands}")
    kind: type[Backend] = registry().load("backend", name)
    return kind


def start_backend(
    machine: MachineSettings,
    source: Source,
    given: Mapping[str, Any],
    parts: Sequence[Settings],
    training: bool,
) -> Backend:
    """It is the last to take its settings, so a key that `parts` also leave is refused here."""
    kind = choose_backend(machine, source)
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
    source: Source | None = None,
) -> tuple[Task, Vocabulary]:
    """The task on its pretrained backbone, with a tokenizer and facts from these rows."""
    kind, source = choices.task, source or Source.for_task(recipe.backbone, choices.task_name)
    vocabulary = fit_vocabulary(source, kind, recipe, lambda: row_texts(kind, rows))
    facts = kind.study(rows, vocabulary.tokenizer, choices.task_settings)
    if recipe.from_scratch:
        checkpoint, state = Checkpoint(source.config, {}), TaskState()
    else:
        checkpoint, state = source.read(kind)
    if source.run and source.run["task"] != choices.task_name:
        state = TaskState(state.weights, kind.adopt(checkpoint, source.folder).facts)
    changes = Changes(
        layers=recipe.layers,
        dropout=recipe.dropout,
        origins=vocabulary.tokenizer.origins,
        lm_head=kind.predicts_tokens(),
        tasks=kind.task_ids,
        random_seed=recipe.seed if recipe.from_scratch else None,
    )
    backbone = source.kind(checkpoint, backend, changes)
    source.forget_weights()
    state = kind.inherit(state, facts)
    task = kind(choices.task_settings, backbone, vocabulary.tokenizer, choices.decoder, state)
    return task, vocabulary


def _without_unsupported(source: Source, state: TaskState, given: dict[str, Any]) -> dict[str, Any]:
    """The user has to turn off each of the model's own settings that nlpkit can't apply."""
    flags = {
        key: f"--set {key}={off}"
        for key, off in state.unsupported.items()
        if key not in given or not _is_off(given[key], off)
    }
    if flags:
        raise NlpkitError(
            f"nlpkit can't apply {source.name}'s own {', '.join(flags)}, so its results would "
            f"differ from its authors'. To run it without them, add {' '.join(flags.values())}"
        )
    return {key: value for key, value in given.items() if key not in state.unsupported}


def _is_off(value: Any, off: Any) -> bool:
    """Any empty value is 0, whether it is given in Python or as JSON on the command line."""
    with suppress(TypeError, ValueError):
        value = json.loads(value)
    return bool((value or 0) == off)


def _tasks_by_preference() -> Iterator[tuple[str, type[Task]]]:
    """The order is the same however the plugins were installed."""
    first, last = registry().data["published"], registry().data["embedder"]
    yield from ((name, registry().load("task", name)) for name in first)
    embedder = registry().load("task", last)
    for name, kind in sorted(registry().usable("task"), key=itemgetter(0)):
        # A task that extends the embedder would, like it, take any model.
        if name not in first and not issubclass(kind, embedder):
            yield name, kind
    yield last, embedder


def _trained_for(source: Source, task: str | None) -> tuple[str, Checkpoint, TaskState]:
    """The task asked for, or the first that can use the model as it is."""
    named = [(task, registry().load("task", task))] if task else _tasks_by_preference()
    for name, kind in named:
        if task:
            source.require(name)
        elif kind.needs not in source.kind.abilities(source.config):
            continue
        checkpoint, state = source.read(kind)
        if state.trained:
            source.forget_weights()
            return name, checkpoint, state
    raise NlpkitError(
        f"{source.name} has not been trained for {task or 'any task'}. "
        f"Train it: nlpkit run {task or 'TASK'} --backbone {source.name} --train FILE"
    )
