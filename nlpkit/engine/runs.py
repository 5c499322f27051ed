"""A whole run: read, train, keep the best checkpoint, evaluate."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine import training
from nlpkit.engine.data import Data
from nlpkit.engine.headers import ColumnChoice
from nlpkit.engine.loading import load, prepare_task, start_backend, with_default_metrics
from nlpkit.engine.model import Evaluation, Model
from nlpkit.engine.run_folder import RunFolder
from nlpkit.engine.settings import (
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
    for key in ("train", "dev", "test", "out"):
        if not isinstance(given.get(key, ""), str):
            raise NlpkitError(f"In {config}, {key} must be one path.")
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

    rows = choices.task.expand(splits.train, choices.task_settings)
    built = prepare_task(choices, recipe, backend, rows)
    choices = with_default_metrics(task, built, values)
    model = Model(built, choices, str(folder.path), folder.path)
    # Dev and test rows that the model can't be scored on are refused before training.
    dev_size, *_ = [len(model.questions(part)[0]) for part in (splits.dev, splits.test) if part]
    examples = built.encode(rows)
    cut = sum(example.cut for example in examples)
    logger.info("Training %s on %d examples; dev has %d.", task, len(examples), dev_size)
    if cut:
        logger.warning("%d of them are too long and were cut: see the length settings.", cut)

    folder.begin()
    resolved = flatten([*choices.all_settings(), recipe])
    best: Evaluation | None = None
    best_step, tokens, seconds = 0, 0, 0.0
    for progress in training.train(built, examples, recipe):
        tokens, seconds = tokens + progress.tokens, seconds + progress.seconds
        folder.log(step=progress.step, epoch=progress.epoch, loss=progress.loss, lr=progress.lr)
        if on_step:
            on_step(progress)
        if _is_due(progress, recipe):
            if best is None:  # so that an evaluation that fails or is stopped loses nothing
                folder.save(task, built, resolved)
            evaluation = model.evaluate_rows(splits.dev, calibrate=True)
            folder.log(step=progress.step, metrics=evaluation.metrics)
            scores = ", ".join(f"{name} {value:.3f}" for name, value in evaluation.metrics.items())
            logger.info("Dev at step %d: %s", progress.step, scores)
            if best is None or evaluation.merit >= best.merit:
                folder.save(task, built, resolved)
                best, best_step = evaluation, progress.step
    assert best is not None

    tested = None
    if splits.test:
        if best_step != progress.step:
            model = load(folder.path, **machine.model_dump())
        tested = model.evaluate_rows(splits.test)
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


def _is_due(progress: training.Progress, recipe: TrainingSettings) -> bool:
    if progress.step == progress.steps:
        return True
    return progress.step % recipe.eval_steps == 0 if recipe.eval_steps else progress.ends_epoch
