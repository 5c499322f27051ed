"""Write files whole or not at all, and never into a folder that holds something else."""

import errno
import json
import os
import shutil
import stat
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


def real_file(path: Path) -> Path:
    """The file that writing to `path` replaces: a symbolic link's target, or `path` itself."""
    real = Path(os.path.realpath(path)) if path.is_symlink() else path
    if real.exists() and not real.is_file():
        kind = "a folder" if real.is_dir() else "not a regular file"
        raise NlpkitError(f"Can't write {path}: it is {kind}. Give a file's name.")
    return real


def create_like(path: Path, original: Path) -> None:
    """Create a scratch file that nobody can read who can't read `original`."""
    path.touch(stat.S_IMODE(original.stat().st_mode) | 0o600 if original.exists() else 0o666)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if nothing goes wrong.

    An existing file keeps its permissions, and a symbolic link stays a link to the new content.
    """
    with writing(path):
        real = real_file(path)
        partial = real.with_name(f".{real.name}.{os.getpid()}.partial")
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            create_like(partial, real)
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            if real.exists():
                shutil.copymode(real, partial)
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", "utf-8")
