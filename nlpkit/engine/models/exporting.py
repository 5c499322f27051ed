"""Write a model as a folder that a peer library loads."""

import tempfile
from pathlib import Path
from typing import Any

from nlpkit.core.errors import unknown_name
from nlpkit.core.task import Export, Task
from nlpkit.engine.files import refuse_occupied, user_path, write_json, writing
from nlpkit.engine.models.checkpoints import write_checkpoint
from nlpkit.engine.models.loading import load_task
from nlpkit.engine.models.paddle_pickle import write_paddle_file
from nlpkit.engine.models.run_folder import tokenizers_os_errors
from nlpkit.helpers.json_files import read_json

PEERS = ("transformers", "sentence-transformers", "paddlenlp")


def export(model: str | Path, to: str, out: str | Path | None = None, **settings: Any) -> Path:
    """Returns the new folder, which is MODEL-PEER unless `out` is given."""
    if to not in PEERS:
        raise unknown_name("library", to, PEERS)
    name = user_path(model).resolve() if user_path(model).is_dir() else None
    folder = user_path(out or f"{name or Path(model).name}-{to}")
    refuse_occupied(folder)
    given = {key: value for key, value in settings.items() if value is not None}
    task, _, _ = load_task(model, **{"device": "cpu", "precision": "fp32", **given})
    exported, place = task.export(to), folder.resolve()
    with writing(folder):
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{place.name}.", place.parent) as scratch:
            # The scratch folder is private, and one inside it follows the umask.
            (partial := Path(scratch) / "model").mkdir()
            _write(task, exported, to, partial)
            partial.replace(place)
    return folder


def _write(task: Task, exported: Export, peer: str, folder: Path) -> None:
    with tokenizers_os_errors():
        task.tokenizer.export(folder, peer, exported.closes_texts)
    options = read_json(folder / "tokenizer_config.json")
    segments = ["token_type_ids"] * (task.backbone.segment_count > 1)
    options["model_input_names"] = ["input_ids", *segments, "attention_mask"]
    options["model_max_length"] = getattr(task, "max_length", task.backbone.max_positions)
    for path, value in (exported.json_files | {"tokenizer_config.json": options}).items():
        write_json(folder / path, value)
    if exported.checkpoint.paddle:
        write_json(folder / "config.json", exported.checkpoint.config)
        write_paddle_file(exported.checkpoint.weights, folder / "model_state.pdparams")
    else:
        write_checkpoint(exported.checkpoint, folder)
