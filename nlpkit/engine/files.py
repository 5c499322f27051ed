"""Write files whole or not at all, and never into a folder that holds something else."""

import errno
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from nlpkit.core.errors import NlpkitError

LOCK = ".lock"


def user_path(path: str | Path) -> Path:
    """Expand ~ as a shell does: an unknown ~name stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def refuse_occupied(folder: Path, *ours: str) -> None:
    """Refuse a folder that holds more than a stopped command's lock, partial files or `ours`."""
    held = (path for path in folder.glob("*") if path.name not in (LOCK, *ours))
    if folder.is_file() or any(not path.match(".*.partial") for path in held):
        raise NlpkitError(f"{folder} already holds something. Choose another --out.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "space" in str(error)
        advice = " Free some space, then run the same command again." * full
        raise NlpkitError(f"Can't write {path}: {error.strerror or error}.{advice}") from error


def take_lock(path: Path, busy: str) -> filelock.BaseFileLock:
    """Lock `path` at once, or refuse with the message `busy`. The caller releases it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path).acquire(timeout=0).lock
    except filelock.Timeout as error:
        raise NlpkitError(busy) from error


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
    """Yield a scratch path to write to, which replaces `path` if nothing goes wrong.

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


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new folder to fill and then rename. It is removed if it is still there at the end."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", prefix, parent) as private:
        (folder := Path(private) / "model").mkdir()  # Unlike its parent, it follows the umask.
        try:
            yield folder
        except Exception as error:
            # The tokenizers library reports a failed write as a bare Exception.
            if type(error) is Exception and "os error" in str(error):
                raise OSError(str(error)) from error
            raise


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", "utf-8")
