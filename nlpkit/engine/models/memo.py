"""Remember a slow result between commands, for as long as the files behind it are unchanged."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.files import write_json

# File times can be this coarse, so a file that is newer could change again unnoticed.
_SETTLED_SECONDS = 2


def remembered(key: str, compute: Callable[[], str], files: Callable[[str], Iterable[Path]]) -> str:
    """The result of `compute`, or its earlier result if `files(result)` haven't changed since."""
    name = hashlib.sha256(ascii(key).encode()).hexdigest()
    note = Path(constants.HF_ASSETS_CACHE, "nlpkit", f"{name}.json")
    with suppress(OSError, ValueError, TypeError):
        result, stamps = json.loads(note.read_bytes())
        if stamps == _stamps(files(result)):
            return str(result)
    settled, found = time.time() - _SETTLED_SECONDS, compute()
    with suppress(OSError, NlpkitError):  # The cache may be read-only.
        stamps = _stamps(files(found))
        if all(changed < settled for changed, *_ in stamps.values()):
            write_json(note, [found, stamps])
    return found


def _stamps(paths: Iterable[Path]) -> dict[str, list[float]]:
    stats = {ascii(str(path)): path.stat() for path in paths}
    return {name: [s.st_ctime, s.st_mtime, s.st_size, s.st_ino] for name, s in stats.items()}
