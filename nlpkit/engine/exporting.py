"""Write a model as a folder that a peer library loads."""

import shutil
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.engine.checkpoints import write_checkpoint
from nlpkit.engine.files import write_json, writing
from nlpkit.engine.loading import load
from nlpkit.engine.paddle_pickle import write_paddle_file
from nlpkit.helpers.json_files import read_json

PEERS = ("transformers", "sentence-transformers", "paddlenlp")


def export(model: str | Path, to: str, out: str | Path | None = None, **settings: Any) -> Path:
    """Returns the new folder, which is MODEL-PEER unless `out` is given."""
    if to not in PEERS:
        raise unknown_name("library", to, PEERS)
    name = Path(model).expanduser().resolve() if Path(model).expanduser().is_dir() else None
    folder = Path(out or f"{name or Path(model).name}-{to}").expanduser()
    if folder.is_file() or any(folder.glob("*")):
        raise NlpkitError(f"{folder} already holds something. Choose another --out, or delete it.")
    given = {key: value for key, value in settings.items() if value is not None}
    task = load(model, **{"device": "cpu", "precision": "fp32", **given}).task
    exported = task.export(to)
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        with writing(folder):
            partial.mkdir(parents=True, exist_ok=True)
            task.tokenizer.export(partial, to, exported.closes_texts)
            options = read_json(partial / "tokenizer_config.json")
            segments = ["token_type_ids"] * (task.backbone.segment_count > 1)
            options["model_input_names"] = ["input_ids", *segments, "attention_mask"]
            options["model_max_length"] = getattr(task, "max_length", task.backbone.max_positions)
            for path, value in (exported.json_files | {"tokenizer_config.json": options}).items():
                write_json(partial / path, value)
            if exported.checkpoint.paddle:
                write_json(partial / "config.json", exported.checkpoint.config)
                write_paddle_file(exported.checkpoint.weights, partial / "model_state.pdparams")
            else:
                write_checkpoint(exported.checkpoint, partial)
            partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder
