"""Find a model's folder from a short name, a hub name or a path."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.checkpoints import weight_files

logger = logging.getLogger(__name__)

_DESCRIPTIONS = [
    *("config.json", "model_config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece*.model"),
    *("modules.json", "[0-9]_*/config.json", "*sentence*.json"),
]
# A repository may hold the same weights in several formats. The first that it has is fetched.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", "model_state*.pdparams*")


def find_model(name: str | Path, weights: bool = True) -> Path:
    """Without `weights`, only the config and the tokenizer need be there."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    name = str(name)
    is_local = path.is_absolute() or name.startswith(".") or ("/" in name and path.parent.is_dir())
    if path.exists() or is_local or name.count("/") > 1:
        raise NlpkitError(f"{name} is not a folder. Give the folder that holds config.json.")
    repository = registry().data["backbones"].get(name, name)
    folder = _cached(repository, weights)
    if folder is None:
        logger.info("Fetching %s from the Hugging Face Hub.", repository)
        folder = _download(repository, _DESCRIPTIONS)
        with suppress(OSError):  # a read-only cache
            _receipt(folder).parent.mkdir(parents=True, exist_ok=True)
            _receipt(folder).touch()
        for pattern in _WEIGHTS if weights else ():
            if any((folder := _download(repository, [*_DESCRIPTIONS, pattern])).glob(pattern)):
                break
    return folder


def _cache_root() -> Path:
    """Where huggingface_hub keeps its files. Importing it to ask takes a tenth of a start."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    hub = Path(os.environ.get("HF_HOME", cache)) / "hub"
    return Path(os.environ.get("HF_HUB_CACHE", hub)).expanduser()


def _receipt(folder: Path) -> Path:
    """Another program may have cached a part of the snapshot, and left out its pooling."""
    return _cache_root().parent / "assets" / "nlpkit" / "described" / folder.name


def _cached(repository: str, weights: bool) -> Path | None:
    stored = _cache_root() / f"models--{repository.replace('/', '--')}"
    with suppress(OSError, NlpkitError):  # not downloaded yet, or only in part
        folder = stored / "snapshots" / (stored / "refs" / "main").read_text().strip()
        needed = [_receipt(folder), folder, *(weight_files(folder) if weights else [])]
        if all(path.exists() for path in needed):
            return folder
    return None


def _download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        raise NlpkitError(
            f"{repository} is not a folder here, and can't be fetched: "
            f"{str(error).strip().partition(chr(10))[0]}\n"
            "Check the name (`nlpkit list backbones` has the short ones) and the network, "
            "set HF_ENDPOINT to a mirror, or download it and give the folder."
        ) from error
