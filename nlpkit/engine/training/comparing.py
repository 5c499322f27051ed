"""Train each combination of backbone, tokenizer and seed once, and score it with each decoder."""

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Row
from nlpkit.engine.data.formats.python_rows import iterate_rows
from nlpkit.engine.data.readers import Data
from nlpkit.engine.evaluation import report
from nlpkit.engine.evaluation.intervals import bootstrap
from nlpkit.engine.files import refuse_occupied, user_path, write_json
from nlpkit.engine.inference.model import load
from nlpkit.engine.models.checkpoints import weight_files
from nlpkit.engine.models.run_folder import METRICS
from nlpkit.engine.models.vocabulary import tokenizer_model
from nlpkit.engine.settings import MachineSettings, ReadingSettings, choose, flatten, keys
from nlpkit.engine.training.plans import Plan, make_plan, merge_settings
from nlpkit.engine.training.resuming import FREE_TO_CHANGE, refuse_changed_models, run_identity
from nlpkit.engine.training.runs import run
from nlpkit.engine.training.step import Progress
from nlpkit.engine.training.workspace import Workspace
from nlpkit.helpers.model_files import read_json

logger = logging.getLogger(__name__)

_VARIED = ("backbone", "tokenizer", "seed", "decoder")
_SETS = ("train", "dev", "test")
_IDENTITY = "comparison.json"
_SCORES_FORMAT = 2  # Scores saved in an earlier format are measured again.
_TIMED_INPUTS = 128


@dataclass(frozen=True)
class Comparison:
    path: Path
    results: list[dict[str, Any]]
    """Each combination's settings, metrics, confidence intervals, speed and size."""


def compare(
    task: str,
    train: Data | None = None,
    dev: Data | None = None,
    test: Data | None = None,
    *,
    config: str | Path | None = None,
    on_step: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> Comparison:
    """Take `run`'s arguments. `backbone`, `tokenizer`, `seed` and `decoder` may be lists."""
    given = merge_settings(config, {"train": train, "dev": dev, "test": test} | settings)
    given |= {key: _rereadable(given[key]) for key in given.keys() & _SETS}
    out, options = given.pop("out", None), {key: _listed(given.pop(key, None)) for key in _VARIED}
    decoders = options.pop("decoder")
    decoding = {name: _decoder_settings(name, given) for name in decoders}
    decoding_keys = {key for own in decoding.values() for key in own}
    common = {key: value for key, value in given.items() if key not in decoding_keys}
    first = decoding[decoders[0]]
    combinations = [
        {key: value for key, value in zip(options, values, strict=True) if value is not None}
        for values in product(*options.values())
    ]
    # A mistake in any combination is found before the first is trained.
    distinct = {own.get("backbone"): own for own in combinations}
    plans = {name: make_plan(task, common | own | first) for name, own in distinct.items()}
    for name in filter(None, options["tokenizer"]):
        if not registry().has("tokenizer", name):
            tokenizer_model(name)
    plan = next(iter(plans.values()))
    identity = _identity(plan, common)
    folder = _claim(out, task, identity)

    machine = {key: common[key] for key in common.keys() & {"backend", "device", "precision"}}
    results, details = [], []
    for n, combination in enumerate(combinations, 1):
        path = folder / _name(combination)
        own_plan = plans[combination.get("backbone")]
        if Workspace(path).is_finished:
            refuse_changed_models(path, own_plan, combination.get("tokenizer"))
        else:
            logger.info("Run %d of %d: %s", n, len(combinations), path.name)
            run(task, out=path, on_step=on_step, **common, **combination, **first)
        values = {k: v for k, v in own_plan.choices.values.items() if k not in decoding_keys}
        for name in decoders:
            own = machine | _spelled_out(task, values | combination | decoding[name])
            saved = path / f"scores-{_digest([_SCORES_FORMAT, own])}.json"
            if not saved.exists():
                write_json(saved, _measure(path, plan.splits.test or plan.splits.dev, own))
            measured = read_json(saved)
            details.append(measured.pop("mistakes"))
            results.append(measured | {"path": str(path)})
    report.write_comparison(folder, identity, results, details)
    write_json(folder / METRICS, {"results": results})
    return Comparison(folder, results)


def _rereadable(data: Data) -> Data:
    if not isinstance(data, str | Path):
        return list(iterate_rows(data))
    if data == "-" or Path(data).is_fifo():
        raise NlpkitError(
            f"Each run reads the data, and {data} can be read only once. Give a file."
        )
    return data


def _identity(plan: Plan, common: dict[str, Any]) -> dict[str, Any]:
    """The settings that every run shares. One that names a file is identified by its content."""
    stable = common.keys() - {
        *_SETS,
        *keys(MachineSettings),
        *keys(ReadingSettings),
        *FREE_TO_CHANGE,
    }
    resolved = run_identity(plan)
    return {
        "task": plan.task,
        **{key: str(common[key]) for key in sorted(stable)},
        **{key: value for key, value in resolved.items() if key.endswith(" data")},
        "tokens data": _digest(resolved["tokens"]),
    }


def _spelled_out(task: str, values: dict[str, Any]) -> dict[str, Any]:
    """Give all the decoder's settings, so that loading takes none from the saved run."""
    choices = choose(task, values)
    if not choices.decoder:
        return {}
    return {"decoder": choices.model.decoder, **flatten([choices.decoder.settings])}


def _listed(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    parts = (item.split(",") if isinstance(item, str) else [item] for item in items)
    return list(dict.fromkeys(part for own in parts for part in own)) or [None]


def _decoder_settings(name: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """Those of the given settings that this decoder declares."""
    if name is None:
        return {}
    taken = keys(registry().load("decoder", name).Settings)
    return {"decoder": name, **{key: given[key] for key in sorted(taken & given.keys())}}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:8]


def _name(combination: dict[str, Any]) -> str:
    words = [f"seed{v}" if k == "seed" else Path(str(v)).name for k, v in combination.items()]
    exact = {key: str(value) for key, value in combination.items()}
    return re.sub(r"[^\w.-]+", "-", "-".join([*words, _digest(exact)]))


def _claim(out: str | Path | None, task: str, identity: dict[str, Any]) -> Path:
    folder = user_path(out or f"runs/compare-{task}-{_digest(identity)}")
    if (folder / _IDENTITY).exists():
        if read_json(folder / _IDENTITY) != identity and any(folder.glob("*/*.safetensors")):
            raise NlpkitError(
                f"{folder} holds a comparison with other settings or data. Choose another --out."
            )
    else:
        refuse_occupied(folder)
    write_json(folder / _IDENTITY, identity)
    return folder


def _measure(path: Path, rows: list[Row], settings: dict[str, Any]) -> dict[str, Any]:
    model = load(path, **settings)
    trained, summary = Workspace(path).description()["settings"], read_json(path / METRICS)
    evaluation = model.evaluate_rows(rows)  # which also warms the model up
    inputs = model.questions(rows)[0][:_TIMED_INPUTS] if evaluation.examples else []
    started = time.perf_counter()
    if inputs:
        model.predict(inputs)
    examples = evaluation.examples
    metrics = model.metrics_for([example["reference"] for example in examples]) if examples else {}
    return {
        **{key: trained[key] for key in ("backbone", "tokenizer", "seed")},
        "decoder": model.choices.model.decoder,
        "metrics": evaluation.metrics,
        "intervals": bootstrap(metrics, examples),
        "merit": evaluation.merit,
        "rows": evaluation.rows,
        "training_tokens_per_second": summary["tokens_per_second"],
        "inputs_per_second": len(inputs) / (time.perf_counter() - started),
        "megabytes": sum(file.stat().st_size for file in weight_files(path)) / 1e6,
        "mistakes": model.mistakes(evaluation),
    }
