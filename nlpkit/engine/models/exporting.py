"""Write a model as a folder that a peer library loads."""

from pathlib import Path
from typing import Any

from nlpkit.core.errors import unknown_name
from nlpkit.core.registry import registry
from nlpkit.core.task import Export, Task
from nlpkit.engine.files import refuse_occupied, scratch_folder, user_path, write_json, writing
from nlpkit.engine.models.checkpoints import write_checkpoint
from nlpkit.engine.models.loading import load_task
from nlpkit.engine.models.pickles import write_paddle_file
from nlpkit.helpers.model_files import read_json


def export(model: str | Path, to: str, out: str | Path | None = None, **settings: Any) -> Path:
    """Write `model` for the library `to`, and return the folder: `out`, or else MODEL-LIBRARY."""
    if to not in (peers := registry().data["peers"]):
        raise unknown_name("library", to, peers)
    name = user_path(model).resolve() if user_path(model).is_dir() else None
    folder = user_path(out or f"{name or Path(model).name}-{to}")
    refuse_occupied(folder)
    given = {key: value for key, value in settings.items() if value is not None}
    task, _, _ = load_task(model, **{"device": "cpu", "precision": "fp32", **given})
    exported, place = task.export(to), folder.resolve()
    with writing(folder), scratch_folder(place.parent, f".{place.name}.") as partial:
        _write(task, exported, to, partial)
        partial.replace(place)
    return folder


def _write(task: Task, exported: Export, peer: str, folder: Path) -> None:
    task.tokenizer.export(folder, peer, exported.closes_texts)
    options = read_json(folder / "tokenizer_config.json")
    segments = ["token_type_ids"] * (task.backbone.segment_count > 1)
    options["model_input_names"] = ["input_ids", *segments, "attention_mask"]
    options["model_max_length"] = getattr(task, "max_length", task.backbone.max_positions)
    for path, value in (exported.json_files | {"tokenizer_config.json": options}).items():
        write_json(folder / path, value)
    if exported.checkpoint.transposed:
        write_json(folder / "config.json", exported.checkpoint.config)
        write_paddle_file(exported.checkpoint.weights, folder / "model_state.pdparams")
    else:
        write_checkpoint(exported.checkpoint, folder)
