"""The conformance check for tasks."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.backbone import ABILITIES
from nlpkit.core.registry import registry
from nlpkit.core.task import Row, Task
from nlpkit.engine.data.cells import cell_text
from nlpkit.engine.data.readers import labelled_rows
from nlpkit.engine.inference.model import Model, load
from nlpkit.engine.models.loading import prepare_task
from nlpkit.engine.models.run_folder import RunFolder
from nlpkit.engine.settings import TrainingSettings, choose, flatten, pick, refuse_unknown
from nlpkit.engine.training.step import Trainer, named_parameters
from nlpkit.testing.expecting import (
    backend_names,
    exact_backend,
    expect,
    expect_alike,
    expect_all_trained,
)
from nlpkit.testing.tiny import tiny_model

_ROWS = 8


def check_task(
    name: str,
    rows: Sequence[Row] | None = None,
    *,
    model_types: Sequence[str] = ("bert", "t5", "gpt2"),
    backends: Sequence[str] | None = None,
    device: str = "cpu",
    **settings: Any,
) -> dict[tuple[str, str], dict[str, float]]:
    """Train on a few rows, by default the demo's, on each model type that suits the task.

    Returns the scores on those same rows, by model type and backend.
    """
    kind: type[Task] = registry().load("task", name)
    rows = labelled_rows(rows or kind.demo()[:_ROWS], kind)
    recipe = {"max_steps": 20, "batch_size": len(rows), "lr": 5e-3, "weight_decay": 0, "dropout": 0}
    families = {name: registry().load("backbone", name).family for name in model_types}
    suited = [name for name, family in families.items() if kind.needs in ABILITIES[family]]
    expect(suited, f"one of the model types {list(model_types)} can do {kind.needs}")
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in suited:
            texts = (cell_text(cell) for row in rows for cell in row)
            backbone = tiny_model(Path(scratch) / model_type, model_type, texts)
            first_losses = []
            for backend in backend_names(backends):
                values = {**recipe, "backbone": backbone, **settings}
                out = Path(scratch) / f"{model_type}-{backend}"
                model, first_loss = _train(name, rows, values, backend, device, out)
                first_losses.append(first_loss)
                scores[model_type, backend] = _check_use(model, rows, backend_names(backends))
            expect_alike(first_losses[1:], first_losses[:-1], "the backends give the same loss")
    return scores


def _train(
    name: str, rows: list[Row], values: dict[str, Any], backend: str, device: str, out: Path
) -> tuple[Model, float]:
    choices, recipe = choose(name, values), pick(TrainingSettings, values)
    refuse_unknown(values, [recipe, *choices.all_settings()], training=True)
    expanded, ops = choices.task.expand(rows, choices.task_settings), exact_backend(backend, device)
    task, vocabulary = prepare_task(choices, recipe, ops, expanded)
    examples = task.encode(expanded)
    fixed = [task.vary(example, np.random.default_rng(0), 0.0) for example in examples]

    def loss(batch: Sequence[Any]) -> float:
        with ops.inference():
            return float(ops.numpy(task.loss(batch)).item())

    first_loss = loss(fixed)
    if not task.couples_examples:
        alone = sum(loss([example]) for example in fixed)
        expect_alike(first_loss, alone, "a batch's loss is the sum of its examples' losses")
    with expect_all_trained(ops, named_parameters(task)):
        list(Trainer(task, examples, recipe))
    expect(loss(fixed) < first_loss, "training lowers the loss")

    model = Model(task, choices, str(out), out)
    model.evaluate_rows(rows, calibrate=True)
    stored = flatten(model.choices.all_settings())
    RunFolder(out).save(task, {"task": name, "settings": stored, "tokenizer": vocabulary.loader})
    return model, first_loss


def _check_use(model: Model, rows: list[Row], backends: Sequence[str]) -> dict[str, float]:
    def results(own: Model) -> Any:
        if own.task.self_supervised:
            return own.evaluate_rows(rows).metrics
        return own.predict(own.questions(rows)[0])

    together, device = results(model), model.task.backend.device
    if not model.task.self_supervised:
        inputs = model.questions(rows)[0]
        expect(len(together) == len(inputs), "there is one output for each input")
        alone = [model.predict([row])[0] for row in inputs[:3]]
        expect_alike(together[:3], alone, "an input has the same output in a batch as alone")
    for backend in backends:
        loaded = load(model.folder, backend=backend, device=device, precision="fp32")
        promise = f"saved and loaded on {backend}, outputs stay the same"
        expect_alike(results(loaded), together, promise)
    return model.evaluate_rows(rows).metrics
