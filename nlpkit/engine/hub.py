"""Find a model's folder from a short name, a hub name or a path."""

import logging
from contextlib import suppress
from pathlib import Path

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.checkpoints import weight_files

logger = logging.getLogger(__name__)

_DESCRIPTIONS = [
    *("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"),
    *("modules.json", "[0-9]_*/config.json", "*sentence*.json"),
]
# A repository may hold the same weights in both formats. The first that it has is fetched.
_WEIGHTS = (["model*.safetensors*"], ["pytorch_model*.bin*"])


def find_model(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    name = str(name)
    is_local = path.is_absolute() or name.startswith(".") or ("/" in name and path.parent.is_dir())
    if path.exists() or is_local or name.count("/") > 1:
        raise NlpkitError(f"{name} is not a folder. Give the folder that holds config.json.")
    if reason := registry().data["unavailable-backbones"].get(name):
        raise NlpkitError(f"The backbone {name} can't be loaded. {reason}")
    return _download(registry().data["backbones"].get(name, name))


def _download(repository: str) -> Path:
    from huggingface_hub import cached_assets_path, hf_hub_download, snapshot_download

    def receipt(folder: Path) -> Path:
        """Another program may have cached a part of the snapshot, and left out its pooling."""
        return cached_assets_path("nlpkit", "fetched") / folder.name

    with suppress(Exception):  # not downloaded yet, or only in part
        folder = Path(hf_hub_download(repository, "config.json", local_files_only=True)).parent
        if receipt(folder).exists() and all(file.exists() for file in weight_files(folder)):
            return folder
    logger.info("Fetching %s from the Hugging Face Hub.", repository)
    for patterns in _WEIGHTS:
        try:
            folder = Path(snapshot_download(repository, allow_patterns=_DESCRIPTIONS + patterns))
        except Exception as error:  # the hub's errors share no base with its HTTP client's
            raise NlpkitError(
                f"{repository} is not a folder here, and can't be fetched: "
                f"{str(error).strip().partition(chr(10))[0]}\n"
                "Check the name (`nlpkit list backbones` has the short ones) and the network, "
                "set HF_ENDPOINT to a mirror, or download it and give the folder."
            ) from error
        if any(folder.glob(patterns[0])):
            break
    with suppress(OSError):  # a read-only cache
        receipt(folder).touch()
    return folder
