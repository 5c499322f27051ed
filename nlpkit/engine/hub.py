"""Find a model's folder from a short name, a hub name or a path."""

import logging
import os
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.checkpoints import weight_files
from nlpkit.engine.configs import model_folders, read_model_config
from nlpkit.engine.files import user_path
from nlpkit.helpers.json_files import read_json

logger = logging.getLogger(__name__)

_CONFIGS = ["config.json", "model_config.json"]
_VOCABULARIES = [
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "sentencepiece*.model",
]
_MODULES = "modules.json"
_DESCRIPTIONS = [
    *(*_VOCABULARIES, "merges.txt", "generation_config.json"),
    *("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *(_MODULES, "[0-9]_*/config.json", "*sentence*.json"),
]
# A repository may hold the same weights in several formats. The first that it has is fetched.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", "model_state*.pdparams*")
_SECONDS_TO_ASK = 3


def find_model(name: str | Path, weights: bool = True) -> Path:
    """Without `weights`, only the config and the tokenizer need be there."""
    path = user_path(name)
    if path.is_dir():
        return path
    name = str(name)
    is_local = path.is_absolute() or name.startswith(".") or ("/" in name and path.parent.is_dir())
    if path.exists() or is_local or name.count("/") > 1:
        mend = _suggestion(name) or "Give a run folder, or the folder that holds config.json."
        raise NlpkitError(f"{name} is not a folder. {mend}")
    repository = registry().data["backbones"].get(name, name)
    folder = _cached(repository)
    if not folder or not _is_described(folder) or (weights and _lacks_modules(repository, folder)):
        logger.info("Fetching %s from the Hugging Face Hub.", repository)
        # The config comes last, so that a download that was stopped isn't taken for a whole one.
        folder = _download(repository, _CONFIGS, _download(repository, _DESCRIPTIONS).name)
    if weights and not _has_weights(folder):
        logger.info("Fetching the weights of %s.", repository)
        for pattern in _WEIGHTS:
            if any(_download(repository, [pattern], folder.name).glob(pattern)):
                break
    return folder


def _suggestion(name: str) -> str:
    """The short name or the model's folder that a name is nearly."""
    short, path = registry().data["backbones"], user_path(name)
    folders = [folder for parent in (Path("runs"), path.parent) for folder in model_folders(parent)]
    meant = {key.lower(): key for key in short} | {f.name.lower(): str(f) for f in folders}
    close = get_close_matches(path.name.lower(), meant, n=1, cutoff=0.85)
    return f"Did you mean {meant[close[0]]}?" if close and name not in short.values() else ""


def _cache_root() -> Path:
    """Where huggingface_hub keeps its files. Importing it to ask takes a tenth of a start."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    hub = Path(os.environ.get("HF_HOME", cache)) / "hub"
    return user_path(os.environ.get("HF_HUB_CACHE", hub))


def _cached(repository: str) -> Path | None:
    """Its snapshot, whichever program fetched it, and however little of it."""
    stored = _cache_root() / f"models--{repository.replace('/', '--')}"
    with suppress(OSError):
        return stored / "snapshots" / (stored / "refs" / "main").read_text().strip()
    return None


def _is_described(folder: Path) -> bool:
    modules = read_json(folder / _MODULES) if (folder / _MODULES).exists() else []
    poolings = [f"{m['path']}/config.json" for m in modules if m["type"].endswith("Pooling")]
    return all((folder / name).exists() for name in poolings) and all(
        any(path for pattern in either for path in folder.glob(pattern))
        for either in (_CONFIGS, _VOCABULARIES)
    )


def _has_weights(folder: Path) -> bool:
    try:
        return all(path.exists() for path in weight_files(folder))
    except NlpkitError:
        return False


def _lacks_modules(repository: str, folder: Path) -> bool:
    """transformers caches a sentence model without its pooling, and the vectors would be wrong."""
    stored, commit = folder.parents[1], folder.name
    known_absent = stored / ".no_exist" / commit / _MODULES
    if (folder / _MODULES).exists() or known_absent.exists():
        return False
    if (listing := stored / "trees" / f"{commit}.json").exists():
        return _MODULES in read_json(listing).get("files", ())
    architectures = read_model_config(folder).get("architectures") or []
    is_headless = any(name.endswith("Model") and "LMHead" not in name for name in architectures)
    if not (is_headless or repository.startswith("sentence-transformers/")):
        return False
    from huggingface_hub import model_info

    try:
        files = model_info(repository, revision=commit, timeout=_SECONDS_TO_ASK).siblings or []
    except Exception:  # the hub's errors share no base with its HTTP client's
        logger.warning(
            "The cache doesn't say whether %s has a pooling of its own, and the Hub can't be "
            "asked. Its vectors are the mean of its states.",
            repository,
        )
        return False
    if any(file.rfilename == _MODULES for file in files):
        return True
    with suppress(OSError):  # a read-only cache
        known_absent.parent.mkdir(parents=True, exist_ok=True)
        known_absent.touch()
    return False


def _download(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        mend = (
            f"{_suggestion(repository)} Check the name (`nlpkit list backbones` has the short ones)"
            " and the network, set HF_ENDPOINT to a mirror, or download it and give the folder."
        ).lstrip()
        raise NlpkitError(
            f"{repository} is not a folder here, and can't be fetched: "
            f"{str(error).strip().partition(chr(10))[0]}\n{mend}"
        ) from error
