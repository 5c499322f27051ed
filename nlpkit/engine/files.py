"""Write files whole or not at all, and never into a folder that holds something else."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError

LOCK = ".lock"


def user_path(path: str | Path) -> Path:
    """As a shell reads it: a ~name that is no user's stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def refuse_occupied(folder: Path, *ours: str) -> None:
    """Locks, half-written files and the names in `ours` are what a stopped command left."""
    held = (path for path in folder.glob("*") if path.name not in (LOCK, *ours))
    if folder.is_file() or any(not path.match(".*.partial") for path in held):
        raise NlpkitError(f"{folder} already holds something. Choose another --out.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "space" in str(error)
        mend = " Free some space, then run the same command again." * full
        raise NlpkitError(f"Can't write {path}: {error.strerror or error}.{mend}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if nothing goes wrong."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", "utf-8")
