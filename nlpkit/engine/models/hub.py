"""Find a model's folder from a short name, a hub name or a path."""

import logging
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants

from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.files import user_path
from nlpkit.engine.models.checkpoints import (
    ADAPTER_CONFIG,
    is_peft_adapter,
    model_folders,
    read_model_config,
    weight_files,
)
from nlpkit.engine.models.memo import remembered
from nlpkit.helpers.model_files import optional_json, read_json

logger = logging.getLogger(__name__)

_CONFIGS = ("config.json", "model_config.json", ADAPTER_CONFIG)
VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece*.model")
_TOKENIZER_OPTIONS = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
_TOKENIZER, _GENERATION, _MODULES = "tokenizer.json", "generation_config.json", "modules.json"
_CARD = "README.md"
_SENTENCE_OPTIONS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_DESCRIPTIONS = (
    *(*_CONFIGS, _TOKENIZER, *VOCABULARY_FILES, *_TOKENIZER_OPTIONS, _GENERATION),
    *(_MODULES, "[0-9]_*/config.json", "*sentence*.json", "chat_template.jinja"),
)
# A repository may hold the same weights in several formats. The first that it has is fetched.
_WEIGHTS = (
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "model_state*.pdparams*",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_GENERATORS = ("LMHeadModel", "ForCausalLM", "ForConditionalGeneration")
_RUNS = "runs"
_MIRROR = "set HF_ENDPOINT to a mirror (with HF_HUB_DISABLE_XET=1, or large files bypass it)"


def find_model(name: str | Path, weights: bool = True, revision: str | None = None) -> Path:
    """The model's folder, downloaded if need be. With `weights=False`, they aren't downloaded.

    A `revision` is one of the Hub's commits, branches or tags.
    """
    path = user_path(name)
    if path.is_dir():
        return path
    name = str(name)
    is_local = path.is_absolute() or name.startswith((".", f"{_RUNS}/")) or name.count("/") > 1
    if is_local or path.exists():
        advice = _suggestion(name) or "Give a run folder, or the folder that holds config.json."
        raise NlpkitError(f"{name} is not a folder. {advice}")
    repository = registry().data["backbones"].get(name, name)
    # Importing huggingface_hub's cache functions slows every start, so their answer is remembered
    # until something changes in the part of the cache around the snapshot.
    cache = Path(constants.HF_HUB_CACHE).resolve()
    key = f"{_DESCRIPTIONS} and {_CARD} of {repository}@{revision} in {cache}"
    found = remembered(
        key, lambda: _snapshot(repository, revision), lambda s: Path(s).parents[1].rglob("*")
    )
    folder = Path(found)
    if weights and not _has_weights(folder):
        logger.info("Fetching the weights of %s.", repository)
        for pattern in _WEIGHTS:
            if any(_download(repository, [pattern], folder.name).glob(pattern)):
                break
    for module in folder.glob("[0-9]_Dense") if weights else ():
        for pattern in _WEIGHTS:
            if not _has_weights(module):
                _download(repository, [f"{module.name}/{pattern}"], folder.name)
    return folder


def _snapshot(repository: str, revision: str | None) -> str:
    """The path of a snapshot that has every file that nlpkit reads, except perhaps the weights."""
    folder = _cached(repository, revision)
    if not folder or _unknown_files(repository, folder):
        logger.info("Fetching %s from the Hugging Face Hub.", repository)
        folder = _download(repository, _DESCRIPTIONS, revision)
    if (folder / _MODULES).exists() and not (folder / _CARD).exists():
        _fetch_card(repository, folder.name)
    return str(folder.absolute())


def _fetch_card(repository: str, commit: str) -> None:
    """Some sentence models give their prompts only in their card. A model loads without it."""
    if _CARD in (_listing(repository, commit) or [_CARD]):
        try:
            _download(repository, [_CARD], commit)
        except NlpkitError:
            logger.warning("Can't fetch %s's %s, which may give its prompts.", repository, _CARD)


def _suggestion(name: str) -> str:
    """Suggest the short name or the model folder of which `name` may be a misspelling."""
    short, path = registry().data["backbones"], user_path(name)
    folders = [folder for parent in (Path(_RUNS), path.parent) for folder in model_folders(parent)]
    meant = {key.lower(): key for key in short} | {f.name.lower(): str(f) for f in folders}
    close = get_close_matches(path.name.lower(), meant, n=1, cutoff=0.85)
    return f"Did you mean {meant[close[0]]}?" if close and name not in short.values() else ""


def _cached(repository: str, revision: str | None = None) -> Path | None:
    """The repository's snapshot, if any program has fetched its config."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        found = [try_to_load_from_cache(repository, name, revision=revision) for name in _CONFIGS]
    except HFValidationError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _listing(repository: str, commit: str) -> list[str] | None:
    """The repository's files. The cache lists them only after a `snapshot_download`."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    except CachedRepoTreeNotFoundError:
        return None


def _missing(folder: Path, listing: Iterable[str], patterns: Sequence[str]) -> list[str]:
    wanted = (name for name in listing if any(fnmatchcase(name, pattern) for pattern in patterns))
    return [name for name in wanted if not (folder / name).exists()]


def _unknown_files(repository: str, folder: Path) -> list[str]:
    """Files that could change the model's results, and are neither cached nor known not to exist.

    transformers fetches only what it reads, which leaves out a sentence model's pooling and, for a
    tokenizer, the generation settings. The cache does record the files that it found not to exist.
    """
    from huggingface_hub import try_to_load_from_cache

    if listing := _listing(repository, folder.name):
        return _missing(folder, listing, _DESCRIPTIONS)
    if is_peft_adapter(folder):  # What it lacks comes from its base.
        return []
    architectures = read_model_config(folder).get("architectures") or []
    generates = any(name.endswith(_GENERATORS) for name in architectures)
    needed = [_GENERATION if generates else _MODULES, _TOKENIZER, *_TOKENIZER_OPTIONS]
    if (folder / _MODULES).exists():
        modules = read_json(folder / _MODULES)
        configured = [m["path"] for m in modules if m["type"].endswith(("Pooling", "Dense"))]
        needed += [*_SENTENCE_OPTIONS, *(f"{path}/config.json" for path in configured)]
    if not (folder / _TOKENIZER).exists():
        held = [path.name for pattern in VOCABULARY_FILES for path in folder.glob(pattern)]
        if not held or held == ["merges.txt"]:
            return ["a vocabulary"]
        needed += ["merges.txt"] if "vocab.json" in held else []
    elif "added_tokens_decoder" in optional_json(folder / _TOKENIZER_OPTIONS[0]):
        needed = [name for name in needed if name not in _TOKENIZER_OPTIONS[1:]]  # superseded
    return [
        name
        for name in needed
        if try_to_load_from_cache(repository, name, revision=folder.name) is None
    ]


def _has_weights(folder: Path) -> bool:
    try:
        return all(path.exists() for path in weight_files(folder))
    except NlpkitError:
        return False


def _download(repository: str, patterns: Sequence[str], commit: str | None = None) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        folder = Path(snapshot_download(repository, revision=commit, allow_patterns=list(patterns)))
        # Where the Hub doesn't answer, that call returns whatever is cached, with no error.
        listing = _listing(repository, folder.name) or list_repo_files(repository, revision=commit)
        if missing := _missing(folder, listing, patterns):
            raise FileNotFoundError(f"{missing[0]} didn't arrive")
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        raise NlpkitError(_explain(repository, error)) from error
    return folder


def _explain(repository: str, error: Exception) -> str:
    """Say why a download failed, and what to do about it."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    errors, log_in = (error, error.__cause__), "log in with `hf auth login` or set HF_TOKEN"
    if any(isinstance(cause, GatedRepoError) for cause in errors):
        return f"{repository} is gated. Accept its terms on its page on the Hub, then {log_in}."
    reason = str(error).strip().partition("\n")[0]
    if (folder := _cached(repository)) and (unknown := _unknown_files(repository, folder)):
        return (
            f"Only part of {repository} is cached, and the rest can't be fetched: {reason}\n"
            f"Its results may depend on {', '.join(unknown)}. Load it once with the network, or "
            f"{_MIRROR}. If you know that it has no such files, give its folder: {folder}"
        )
    advice = f"Check the network, {_MIRROR}, or download it and give the folder."
    if any(isinstance(cause, RepositoryNotFoundError) for cause in errors):
        advice = f"If it is private, {log_in}."
    if not folder:
        advice = f"Check the name (`nlpkit list backbones` has the short ones). {advice}"
    advice = f"{_suggestion(repository)} {advice}".lstrip()
    return f"{repository} is not a folder here, and can't be fetched: {reason}\n{advice}"
