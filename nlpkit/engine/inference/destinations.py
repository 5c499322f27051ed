"""Refuse an --output that would destroy the input, a model, a run or an index."""

import os
import re
from contextlib import suppress
from pathlib import Path

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.files import real_file, user_path
from nlpkit.engine.models.run_folder import RunFolder

# A folder that has such a file belongs to a model, a run, a comparison or an index.
_MARK = re.compile(
    r"(run|unfinished|comparison|modules)\.json|.*\.(safetensors|pdparams|usearch)"
    r"|pytorch_model.*\.bin|rows\.sqlite"
)
_OWN = re.compile(
    rf"{_MARK.pattern}|log\.jsonl|report\.html|.*(config|\.index|tokens|tokens_map)\.json"
    r"|(metrics|tokenizer|scores-\w{8})\.json|.*(vocab|merges|dict).*\.(txt|json)|.*\.model"
)


def refuse_overwriting(source: str | None, target: str) -> None:
    """`source` is the --input, and `target` the --output."""
    path = user_path(target)
    real = real_file(path)
    if source and _is_input(source, real):
        raise NlpkitError("--output would overwrite --input, or be within it. Choose another name.")
    # In the Hugging Face cache, a model's file is itself a link.
    hops = [path, *([path.parent / path.readlink()] if path.is_symlink() else []), real]
    if own := next(filter(_is_a_models_file, hops), None):
        raise NlpkitError(
            f"--output would overwrite {own.name}, which belongs to the model, run or index in "
            f"{own.parent}. Choose another name."
        )


def _is_input(source: str, path: Path) -> bool:
    if source != "-":
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(user_path(source)))
    with suppress(OSError):  # either may be absent
        return os.path.samestat(os.fstat(0), path.stat())
    return False


def _is_a_models_file(path: Path) -> bool:
    folder, run = path.parent, RunFolder(path.parent)
    with suppress(NlpkitError):
        if run.exists() and path.name in run.description().get("files", ()):
            return True
    if path.name == "config.json" and (folder.parent / "modules.json").exists():
        return True  # a sentence model keeps its pooling in a folder below
    is_own = _OWN.fullmatch(path.name)
    return bool(is_own) and any(_MARK.fullmatch(file.name) for file in folder.glob("*"))
