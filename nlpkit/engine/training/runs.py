"""Carry out a whole run: read the data, train, keep the best checkpoint and evaluate it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Example, Row, TaskState
from nlpkit.engine import processes
from nlpkit.engine.data.columns import ColumnChoice
from nlpkit.engine.data.readers import Data, iterate_rows
from nlpkit.engine.data.row_store import RowStore
from nlpkit.engine.evaluation import report
from nlpkit.engine.evaluation.results import Evaluation
from nlpkit.engine.files import user_path
from nlpkit.engine.inference.model import Model
from nlpkit.engine.models import loading
from nlpkit.engine.models.adapters import with_adapter
from nlpkit.engine.models.vocabulary import Vocabulary
from nlpkit.engine.settings import MachineSettings, TrainingSettings, choose, flatten, pick
from nlpkit.engine.training.checking import findings
from nlpkit.engine.training.loop import TrainingLoop
from nlpkit.engine.training.plans import Plan, make_plan, merge_settings, training_rows
from nlpkit.engine.training.resuming import Identity, default_tokenizer_of_0_1
from nlpkit.engine.training.step import Progress, Trainer
from nlpkit.engine.training.workspace import Workspace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    path: Path
    steps: int
    best_step: int
    loss: float
    tokens_per_second: float
    cut: int
    """How many training examples were shortened to fit."""
    synthetic: bool
    devices: int
    resumed_from: int
    vocabulary: dict[str, int]
    """How many tokens kept their embeddings, start from pieces, or are unknown to the backbone."""
    skipped: int
    """How many bad rows `skip_bad_rows` left out."""
    predicts: bool
    dev: Evaluation
    test: Evaluation | None

    @property
    def metrics(self) -> dict[str, float]:
        """The kept checkpoint's scores on dev."""
        return self.dev.metrics

    def summary(self) -> dict[str, Any]:
        left_out = ("path", "dev", "test", "predicts")
        own = {key: value for key, value in vars(self).items() if key not in left_out}
        return self.dev.summary() | ({"test": self.test.summary()} if self.test else {}) | own


def run(
    task: str,
    train: Data | None = None,
    dev: Data | None = None,
    test: Data | None = None,
    *,
    columns: ColumnChoice = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    overwrite: bool = False,
    on_step: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> RunResult:
    """Train `task` and save its best checkpoint. With no data, run the task's demo.

    If a run is stopped, the same call resumes it.
    """
    data = {"train": train, "dev": dev, "test": test, "columns": columns, "out": out}
    given = merge_settings(config, data | settings)
    here, devices = processes.place(), pick(MachineSettings, given).devices
    if given.get("out") and not here.rank:
        Workspace(given["out"]).refuse_if_taken(overwrite)
    if here.world > 1:
        given["devices"] = here.world
    elif devices > 1:
        for key in given.keys() & {"train", "dev", "test"}:
            if not isinstance(given[key], str | Path):
                given[key] = list(iterate_rows(given[key]))
        arguments = {**given, "task": task, "overwrite": overwrite}
        reads_stdin = any(given.get(key) == "-" for key in ("train", "dev", "test"))
        result: RunResult = processes.launch(devices, run, arguments, on_step, reads_stdin)
        return result
    return _run(make_plan(task, given), overwrite, on_step)


def _run(plan: Plan, overwrite: bool, on_step: Callable[[Progress], None] | None) -> RunResult:
    splits, stored = plan.splits, plan.stored
    # A run that replaced its own backbone or tokenizer would be unable to resume.
    replaced = overwrite and plan.out and user_path(plan.out).resolve()
    for role, folder in (("backbone", stored.folder), ("tokenizer", plan.recipe.tokenizer)):
        if folder and user_path(folder).resolve() == replaced:
            raise NlpkitError(f"--out is the {role}'s own folder. Choose another.")
    parts = [plan.recipe, *plan.choices.all_settings()]
    backend = loading.start_backend(plan.machine, stored, plan.given, parts, training=True)
    shared = f", in {backend.world} processes" * (backend.world > 1)
    logger.info("Backend: %s%s.", backend, shared)
    identity = Identity.of(plan)
    if any(identity.differences(other) for other in backend.exchange(identity.record())):
        raise NlpkitError("The processes of this run were given different settings or data.")
    home = None
    if not backend.rank:
        home = Workspace(plan.out) if plan.out else Workspace.find(identity)
    earlier = _earlier_choices(plan, identity, home and home.workspace_for(identity, overwrite))
    defaults, facts = backend.exchange(earlier)[0]
    plan = _with_defaults(plan, defaults) if defaults else plan
    choices, recipe = plan.choices, plan.recipe

    task, vocabulary = loading.prepare_task(choices, recipe, backend, plan.rows, stored)
    if facts is not None and facts != task.facts:
        # A later nlpkit may find other facts in the same rows, so a run keeps the saved ones.
        saved = TaskState(task.state().weights, facts)
        task = type(task)(task.settings, task.backbone, task.tokenizer, task.decoder, saved)
    model = Model(task, choices, stored.lasting_name, stored.folder)
    examples, cut = _examples(plan, model)
    trainer = Trainer(task, examples, recipe)
    description = _describe(plan, model, vocabulary, identity)
    with ExitStack() as stack:
        workspace = None
        if not backend.rank:
            home = home or Workspace.new(plan.task)
            record = identity.record(defaults | {"tokenizer": vocabulary.choice})
            workspace = stack.enter_context(home.locked(identity, record, overwrite))
        path = backend.exchange(home and home.path)[0]
        loop = TrainingLoop(model, trainer, splits.dev, recipe, workspace, description)
        with loop.saving_if_stopped():
            state = loop.run(on_step)
            best = state.best
            assert best is not None
            if splits.test and state.best_step != state.step:
                # Other processes may be on machines that don't have the run folder.
                weights, head = backend.exchange(workspace and workspace.read())[0]
                if recipe.lora:
                    weights = with_adapter(
                        stored.read(type(task))[0], weights, stored.backbone_class
                    )
                task = loading.trained_task(stored, choices, backend, task.tokenizer, weights, head)
                model = Model(task, choices, model.name, model.folder)
            result = RunResult(
                path=path,
                steps=state.step,
                best_step=state.best_step,
                loss=state.loss,
                tokens_per_second=state.tokens / state.seconds,
                cut=cut,
                synthetic=plan.synthetic,
                devices=backend.world,
                resumed_from=loop.resumed_from,
                vocabulary=vocabulary.carried,
                skipped=splits.skipped,
                predicts=bool(model.choices.metrics),
                dev=replace(best, baseline=state.before_training or best.baseline),
                test=model.evaluate_rows(splits.test) if splits.test else None,
            )
            if workspace:
                shown = model.mistakes(best)
                report.write_run(workspace.path, description, result.summary(), shown)
        if workspace:
            workspace.finish(result.summary())
    return result


def _describe(plan: Plan, model: Model, words: Vocabulary, identity: Identity) -> dict[str, Any]:
    """What run.json records about how the model was trained."""
    settings = flatten([*model.choices.all_settings(), plan.recipe]) | {"tokenizer": words.choice}
    used = [("task", plan.task), ("backbone", plan.stored.backbone_name)]
    used += [("tokenizer", words.loader), *loading.replaceable_plugins(settings)]
    return {
        "task": plan.task,
        "settings": settings,
        "tokenizer": words.loader,
        "added_tokens": words.added,
        "fingerprints": identity.fingerprints,
        "plugins": {f"{kind} {name}": registry().entry(kind, name).plugin for kind, name in used},
    } | ({"base": plan.stored.as_base()} if plan.recipe.lora else {})


def _earlier_choices(
    plan: Plan, identity: Identity, place: Workspace | None
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """If the command resumes a run, return the defaults and the task facts that the run had."""
    if not (place and place.has_checkpoint and place.is_resumed_by(identity)):
        return {}, None
    record = place.record()
    defaults = identity.earlier_defaults(record)
    if record["tokenizer"] is None:
        saved = place.description()["settings"] if place.exists() else {}
        defaults["tokenizer"] = saved.get("tokenizer") or default_tokenizer_of_0_1(plan)
    return defaults, place.saved_facts()


def _with_defaults(plan: Plan, defaults: dict[str, Any]) -> Plan:
    values = {**plan.choices.values, **defaults}
    choices, rows = choose(plan.task, values), plan.rows
    if choices.task_settings != plan.choices.task_settings:
        rows = training_rows(choices, plan.splits)
    return replace(plan, choices=choices, recipe=pick(TrainingSettings, values), rows=rows)


def _examples(plan: Plan, model: Model) -> tuple[Sequence[Example] | RowStore[Row], int]:
    """Return the training examples and how many were cut, and log whatever looks wrong."""
    task, splits = model.task, plan.splits
    # Dev and test rows that the model can't be scored on are refused before training.
    dev_size, *_ = [model.count_questions(part) for part in (splits.dev, splits.test) if part]
    examples = plan.rows if isinstance(plan.rows, RowStore) else task.encode(plan.rows)
    cut = 0 if isinstance(examples, RowStore) else sum(example.cut for example in examples)
    if not len(examples):
        raise NlpkitError("The training rows hold nothing that this task can learn from.")
    logger.info("Training %s on %d examples; dev has %d.", plan.task, len(examples), dev_size)
    if cut:
        logger.warning("%d of them are too long and were cut: see the length settings.", cut)
    for finding in findings(type(task), splits.train, task.tokenizer):
        logger.warning("%s", finding)
    return examples, cut
