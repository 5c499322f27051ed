"""Write a model as a folder that a peer library loads."""

import logging
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.registry import registry
from nlpkit.core.task import Export, Task
from nlpkit.engine.files import refuse_occupied, scratch_folder, user_path, write_json, writing
from nlpkit.engine.models.adapters import BASE_CONFIG, as_peft
from nlpkit.engine.models.checkpoints import ADAPTER_CONFIG, write_checkpoint, write_weights
from nlpkit.engine.models.loading import load_task
from nlpkit.engine.models.pickles import write_paddle_file
from nlpkit.engine.models.run_folder import RunFolder
from nlpkit.engine.models.stored_model import StoredModel
from nlpkit.helpers.model_files import read_json

logger = logging.getLogger(__name__)

_PEFT = "peft"


def export(model: str | Path, to: str, out: str | Path | None = None, **settings: Any) -> Path:
    """Write `model` for the library `to`, and return the folder: `out`, or else MODEL-LIBRARY."""
    if to not in (peers := registry().data["peers"]):
        raise unknown_name("library", to, peers)
    name = user_path(model).resolve() if user_path(model).is_dir() else None
    folder = user_path(out or f"{name or Path(model).name}-{to}")
    refuse_occupied(folder)
    given = {key: value for key, value in settings.items() if value is not None}
    task, _, stored = load_task(model, **{"device": "cpu", "precision": "fp32", **given})
    if to == _PEFT and not (stored.run and "base" in stored.run):
        raise NlpkitError(f"{model} has no adapter of nlpkit's. Train one with --set lora=16.")
    exported, place = task.export(to), folder.resolve()
    with writing(folder), scratch_folder(place.parent, f".{place.name}.") as partial:
        _write_descriptions(task, exported, to, partial)
        if to == _PEFT:
            _write_adapter(stored, type(task), exported.checkpoint, partial)
        else:
            _write_weights(exported.checkpoint, partial)
        for path, weights in exported.weight_files.items():
            write_weights(weights, partial / path)
        partial.replace(place)
    return folder


def _write_descriptions(task: Task, exported: Export, peer: str, folder: Path) -> None:
    task.tokenizer.export(folder, "transformers" if peer == _PEFT else peer, exported.closes_texts)
    options = read_json(folder / "tokenizer_config.json")
    segments = ["token_type_ids"] * (task.backbone.segment_count > 1)
    options["model_input_names"] = ["input_ids", *segments, "attention_mask"]
    options["model_max_length"] = getattr(task, "max_length", task.backbone.max_positions)
    options |= exported.json_files.get("tokenizer_config.json", {})
    for path, value in (exported.json_files | {"tokenizer_config.json": options}).items():
        write_json(folder / path, value)


def _write_weights(checkpoint: Checkpoint, folder: Path) -> None:
    if checkpoint.transposed:
        write_json(folder / "config.json", checkpoint.config)
        write_paddle_file(checkpoint.weights, folder / "model_state.pdparams")
    else:
        write_checkpoint(checkpoint, folder)


def _write_adapter(
    stored: StoredModel, task: type[Task], exported: Checkpoint, folder: Path
) -> None:
    base, kind, merged = stored.base, stored.backbone_class, stored.read(task)[0]
    assert base and stored.run
    if merged.transposed or base.base:
        raise NlpkitError(
            f"transformers can't load {base.name}, the adapter's base. "
            "Merge them with --to transformers."
        )
    settings, weights = as_peft(
        RunFolder(stored.folder).read()[0], merged, exported, kind.bare_name
    )
    settings |= {
        "base_model_name_or_path": base.hub_name or base.lasting_name,
        "revision": base.revision if base.hub_name else None,
        "fan_in_fan_out": getattr(kind, "stores_transposed", False),
    }
    write_json(folder / ADAPTER_CONFIG, settings)
    write_weights(weights, folder / "adapter_model.safetensors")
    size, old_size = exported.config["vocab_size"], base.config["vocab_size"]
    write_json(folder / BASE_CONFIG, exported.config | {"vocab_size": old_size})
    if size != old_size:
        logger.warning("Call resize_token_embeddings(%d) on the base before loading this.", size)
