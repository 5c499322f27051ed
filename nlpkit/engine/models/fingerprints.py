"""Identify a model by what its files hold, so that its folder may be moved or renamed."""

import fnmatch
import hashlib
from collections.abc import Mapping
from pathlib import Path

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.models.checkpoints import ADAPTER_CONFIG, CONFIG_FILES, weight_files
from nlpkit.engine.models.hub import VOCABULARY_FILES
from nlpkit.engine.models.memo import remembered
from nlpkit.engine.models.run_folder import DESCRIPTION, RunFolder

# tokenizer.json supersedes these, so a Hub cache that has it may gain them at any time.
_SUPERSEDED = (*VOCABULARY_FILES, "added_tokens.json", "special_tokens_map.json")
# The config, the tokenizer, and sentence-transformers' modules. A README or a log may change.
_DESCRIPTIONS = (
    *(*CONFIG_FILES, "tokenizer.json", "tokenizer_config.json", *_SUPERSEDED),
    *("modules.json", "[0-9]_*/config.json", ADAPTER_CONFIG),
    *("tokenizer.model", "spm*.model", "dict.wordseg.pickle", "chat_template.jinja"),
    *("sentence_*_config.json", "config_sentence_transformers.json"),
)


def fingerprint(folder: Path, weights: bool = True) -> dict[str, str]:
    """The SHA-256 of each file that decides what the model computes."""
    paths = [path for pattern in _DESCRIPTIONS for path in folder.glob(pattern)]
    if (run := RunFolder(folder)).exists():
        paths += [folder / DESCRIPTION, *run.tokenizer_files()]
    if weights:
        paths += [path for own in folder.glob("[0-9]_Dense") for path in weight_files(own)]
    found = {path: digest([path]) for path in paths}
    named = {path.relative_to(folder).as_posix(): found[path] for path in sorted(found)}
    return dict(sorted((named | (weight_digests(folder) if weights else {})).items()))


def weight_digests(folder: Path) -> dict[str, str]:
    return {path.name: _remembered_digest(path) for path in weight_files(folder)}


def _remembered_digest(path: Path) -> str:
    return remembered(f"SHA-256 of {path.resolve()}", lambda: digest([path]), lambda _: [path])


def digest(paths: list[Path], start: bytes = b"") -> str:
    found = hashlib.sha256(start)
    for path in paths:
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: found)
        except OSError as error:
            raise NlpkitError(f"Can't read {path}: {error.strerror}.") from error
    return found.hexdigest()


def differing_files(a: Mapping[str, str], b: Mapping[str, str]) -> str:
    """Name the files in which two fingerprints differ. The text is empty for the same model."""
    names = {name for name, _ in a.items() ^ b.items()}
    if "tokenizer.json" in a:
        in_one = a.keys() ^ b.keys()
        names -= {name for pattern in _SUPERSEDED for name in fnmatch.filter(in_one, pattern)}
    return ", ".join(sorted(names))
