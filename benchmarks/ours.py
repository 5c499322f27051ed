"""nlpkit's contenders. Each returns a function that takes a turn, and its precision."""

import math
import subprocess
from pathlib import Path

import numpy as np

import nlpkit
from nlpkit.core.registry import registry
from nlpkit.core.tokens import grid
from nlpkit.engine.models.loading import prepare_task
from nlpkit.engine.settings import TrainingSettings, choose
from nlpkit.engine.training.step import Trainer
from nlpkit.testing.expecting import backend_names, exact_backend


def tokenizer(folder):
    return registry().load("tokenizer", "pretrained").load(Path(folder))


def load(case, **settings):
    machine = {key: case.get(key) for key in ("backend", "device", "precision")}
    return nlpkit.load(case["model"], **machine, **settings, **case.get("settings", {}))


def turns(case, model, compute):
    def turn(warming):
        texts = case["texts"][: 4 if warming else None]
        results = [compute([text])[0] for text in texts] if case.get("singly") else compute(texts)
        return np.stack(results) if isinstance(results[0], np.ndarray) else results

    return turn, model.task.backend.precision


def embed(case):
    return turns(case, model := load(case, long_texts="cut"), model.embed)


def predict(case):
    return turns(case, model := load(case), model.predict)


def generate(case):
    rules = {"min_length": case["out"], "no_repeat_ngram": 0, "prefix": ""}
    lengths = {"max_length": case["most_in"], "max_target_length": case["out"]}
    decoder = {"decoder": "greedy"}
    if case["beams"] > 1:
        decoder = {"decoder": "beam", "beams": case["beams"]}
    model = load(case, task="pegasus", **rules, **lengths, **decoder)
    model.task.tokenizer.decode = list
    return turns(case, model, model.predict)


def training_task(case, backend):
    """Unless the case asks for nlpkit's defaults, the task does exactly the peer's work."""
    defaults, name = case.get("defaults"), case["task"]
    recipe = TrainingSettings(
        backbone=case["model"],
        tokenizer=None if defaults else "pretrained",
        batch_size=case["batch"],
        lr=2e-7,
    )
    settings = (
        registry().task_defaults(name)
        if defaults
        else {"copy": False, "long_texts": "cut", "max_length": 256 + 256 * (name != "pegasus")}
    )
    rows = [row for batch in case["rows"] for row in batch]
    return prepare_task(choose(name, settings), recipe, backend, rows)[0], recipe


def train(case):
    kind = registry().load("backend", case.get("backend", backend_names()[0]))
    backend = kind(case["device"], "auto", kind.Settings(**case.get("settings", {})))
    task, recipe = training_task(case, backend)
    batches = [sorted(task.encode(rows), key=lambda own: own.tokens) for rows in case["rows"]]
    trainer = Trainer(task, batches[0], recipe)

    def turn(warming):
        waiting, trainer.steps = iter(batches), 1 if warming else len(batches)
        trainer._batch = lambda *_: next(waiting)
        first, *_ = trainer
        return first.loss

    return turn, backend.training_precision


def padded_batches(case):
    """The same examples as a peer takes them, and one example's operations in the linear layers."""
    task, _ = training_task(case, exact_backend(backend_names()[0]))
    sizes = {name: math.prod(value.shape) for name, value in task.backbone.parameters.items()}

    def weights(prefix):
        return sum(
            n
            for name, n in sizes.items()
            if name.startswith(prefix) and name[len(prefix)].isdigit()
        )

    batches, operations = [], 0
    for examples in map(task.encode, case["rows"]):
        if case["task"] == "sentence-transformer":
            operations += weights("") * sum(example.tokens for example in examples)
            continue
        sources = task.enclosed([example.data.source for example in examples])
        labels = [[*example.data.target, task.end_id] for example in examples]
        operations += sizes["words.weight"] * sum(map(len, labels))
        if case["task"] == "pegasus":
            batches.append({"sources": sources, "labels": labels})
            operations += weights("encoder.") * 14 / 12 * sum(map(len, sources))
            operations += weights("decoder.") * 14 / 16 * sum(map(len, labels))
            continue
        tokens, predicting = task.layout.whole(sources, [own[:-1] for own in labels])
        index, real = grid(tokens.starts, tokens.lengths)
        batch = {
            name: getattr(tokens, name)[index] * real for name in ("ids", "positions", "segments")
        }
        batch["mask"] = np.where(tokens.visibility(), 0, -1e4).astype("f4")[:, None]
        batch |= {"predicting": np.flatnonzero(real)[predicting], "labels": np.concatenate(labels)}
        # As lists, which PaddleNLP's older NumPy can read too.
        batches.append({name: value.tolist() for name, value in batch.items()})
        operations += weights("") * len(tokens.ids)
    return batches, 6 * operations / case["items"]


def command(case):
    def turn(warming):
        subprocess.run(list(map(str, case["command"])), check=True, capture_output=True)

    return turn, None
