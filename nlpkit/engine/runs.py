"""A whole run: read, train, keep the best checkpoint, evaluate."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nlpkit.core.backend import Backend
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Row, Task, TaskState
from nlpkit.engine import training
from nlpkit.engine.backends import start_backend
from nlpkit.engine.checkpoints import read_checkpoint
from nlpkit.engine.data import ColumnChoice, Data
from nlpkit.engine.hub import find_backbone
from nlpkit.engine.model import Evaluation, Model, load
from nlpkit.engine.run_folder import RunFolder
from nlpkit.engine.settings import (
    Choices,
    MachineSettings,
    TrainingSettings,
    choose,
    flatten,
    pick,
    read_config,
    refuse_unknown,
)
from nlpkit.engine.splits import read_splits

logger = logging.getLogger(__name__)

_DATA_KEYS = ("train", "dev", "test", "columns", "out")


@dataclass(frozen=True)
class RunResult:
    path: Path
    steps: int
    best_step: int
    loss: float
    tokens_per_second: float
    cut: int
    """Training examples that were shortened to fit."""
    synthetic: bool
    dev: Evaluation
    test: Evaluation | None

    @property
    def metrics(self) -> dict[str, float]:
        """The kept checkpoint's scores on dev."""
        return self.dev.metrics

    def summary(self) -> dict[str, Any]:
        return {
            **self.dev.summary(),
            **({"test": self.test.summary()} if self.test else {}),
            "steps": self.steps,
            "best_step": self.best_step,
            "loss": self.loss,
            "tokens_per_second": self.tokens_per_second,
            "cut": self.cut,
            "synthetic": self.synthetic,
            "devices": 1,
            "resumed_from": 0,
        }


def run(
    task: str,
    train: Data | None = None,
    dev: Data | None = None,
    test: Data | None = None,
    *,
    columns: ColumnChoice = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    on_step: Callable[[training.Progress], None] | None = None,
    **settings: Any,
) -> RunResult:
    """Train `task` and save its best checkpoint. With no data, run the task's demo."""
    arguments = dict(zip(_DATA_KEYS, (train, dev, test, columns, out), strict=True)) | settings
    given = read_config(config) if config else {}
    given |= {key: value for key, value in arguments.items() if value is not None}
    train, dev, test, columns, out = (given.pop(key, None) for key in _DATA_KEYS)

    values = registry().task_defaults(task, demo=train is None) | given
    choices = choose(task, values)
    machine = pick(MachineSettings, values)
    recipe = pick(TrainingSettings, {"tokenizer": choices.task.tokenizer_name, **values})
    refuse_unknown(given, [machine, recipe, *choices.all_settings()], training=True)
    folder = RunFolder.for_new_run(out, task)
    if train is None:
        logger.info("No --train: this is the demo, on synthetic data.")
    splits = read_splits(choices.task, train, dev, test, columns)
    backend_name, backend = start_backend(machine)
    logger.info("Backend: %s, on the %s, in %s.", backend_name, backend.device, backend.precision)

    model = Model(prepare_task(choices, recipe, backend, splits.train), choices)
    rows, dev_rows = model.examples(splits.train), model.examples(splits.dev)
    model.task.fit(rows)
    examples = model.task.encode(rows)
    cut = sum(example.cut for example in examples)
    logger.info("Training %s on %d examples; dev has %d.", task, len(rows), len(dev_rows))
    if cut:
        logger.warning("%d of them are too long and were cut: see the length settings.", cut)

    folder.begin()
    resolved = flatten([*choices.all_settings(), recipe])
    best: Evaluation | None = None
    best_step, tokens, seconds = 0, 0, 0.0
    for progress in training.train(model.task, examples, recipe):
        tokens, seconds = tokens + progress.tokens, seconds + progress.seconds
        folder.log(step=progress.step, epoch=progress.epoch, loss=progress.loss, lr=progress.lr)
        if on_step:
            on_step(progress)
        if _is_due(progress, recipe):
            if best is None:  # so that an evaluation that fails or is stopped loses nothing
                folder.save(task, model.task, resolved)
            evaluation = model.evaluate_rows(dev_rows)
            folder.log(step=progress.step, metrics=evaluation.metrics)
            scores = ", ".join(f"{name} {value:.3f}" for name, value in evaluation.metrics.items())
            logger.info("Dev at step %d: %s", progress.step, scores)
            if best is None or evaluation.merit >= best.merit:
                if best is not None:
                    folder.save(task, model.task, resolved)
                best, best_step = evaluation, progress.step
    assert best is not None

    tested = None
    if splits.test:
        if best_step != progress.step:
            model = load(folder.path, **machine.model_dump())
        tested = model.evaluate_rows(model.examples(splits.test))
    result = RunResult(
        path=folder.path,
        steps=progress.step,
        best_step=best_step,
        loss=progress.loss,
        tokens_per_second=tokens / seconds,
        cut=cut,
        synthetic=train is None,
        dev=best,
        test=tested,
    )
    folder.save_metrics(result.summary())
    return result


def prepare_task(
    choices: Choices, recipe: TrainingSettings, backend: Backend, rows: Sequence[Row]
) -> Task:
    """The task on its pretrained backbone, with a tokenizer made for these rows."""
    tokenizer_kind = registry().load("tokenizer", recipe.tokenizer)
    source = find_backbone(recipe.backbone)
    if RunFolder(source).exists():
        earlier = RunFolder(source).read()
        checkpoint, state = earlier.backbone, TaskState(earlier.state.weights)
    else:
        checkpoint, state = read_checkpoint(source), TaskState()
    backbone_kind = registry().load("backbone", checkpoint.config["model_type"])
    tokenizer = tokenizer_kind.fit(source, (text for row in rows for text in row))
    needed = max(map(max, tokenizer.origins)) + 1 if tokenizer.origins else len(tokenizer)
    if needed > checkpoint.config.get("vocab_size", needed):
        raise NlpkitError(
            f"The tokenizer in {source} has more tokens than the model's vocab_size. "
            "Check that both come from the same model."
        )
    backbone = backbone_kind(
        checkpoint, backend, layers=recipe.layers, dropout=recipe.dropout, origins=tokenizer.origins
    )
    return choices.task(choices.task_settings, backbone, tokenizer, choices.decoder, state)


def _is_due(progress: training.Progress, recipe: TrainingSettings) -> bool:
    if progress.step == progress.steps:
        return True
    return progress.step % recipe.eval_steps == 0 if recipe.eval_steps else progress.ends_epoch
