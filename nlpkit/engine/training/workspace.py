"""A run folder while it is being trained: who may write to it, its log, and where to resume."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Protocol, Self

import filelock
import numpy as np
import safetensors

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.files import LOCK, refuse_occupied, user_path, write_json, writing
from nlpkit.engine.models.checkpoints import read_weights, write_weights
from nlpkit.engine.models.run_folder import LOG, METRICS, STAGING, UNFINISHED, RunFolder
from nlpkit.helpers.json_files import read_json

_RESUME = "resume.safetensors"
# With --overwrite, the new run trains in this subfolder until it has finished.
_REPLACEMENT = ".replacement"
# What a kill leaves of a file: ours, and safetensors' own, which may be gigabytes.
_LEFTOVERS = (".*.partial", ".tmp" + "[0-9A-Za-z]" * 6)
_WAYS_OUT = "Choose another --out, or add --overwrite to replace it."


class Command(Protocol):
    def differences(self, record: dict[str, Any]) -> list[str]:
        """Why it doesn't resume the run that has this record."""


class Workspace:
    def __init__(self, path: str | Path, replaces: "Workspace | None" = None) -> None:
        self.path = user_path(path)
        self.folder = RunFolder(self.path)
        self._replaces = replaces

    @classmethod
    def new(cls, task: str) -> Self:
        stem = f"runs/{task}-{datetime.now():%Y%m%d-%H%M%S}"
        with writing(Path("runs")):
            Path("runs").mkdir(exist_ok=True)
            path, numbers = Path(stem), count(2)
            while True:
                # Making it reserves it, against a run that began in the same second.
                with suppress(FileExistsError):
                    path.mkdir()
                    return cls(path)
                path = Path(f"{stem}-{next(numbers)}")

    @classmethod
    def find(cls, command: Command) -> Self | None:
        """The latest folder under runs/ that the command resumes."""
        paths = sorted(Path("runs").glob(f"*/{UNFINISHED}"), reverse=True)
        return next((own for path in paths if (own := cls(path.parent)).awaits(command)), None)

    @property
    def is_finished(self) -> bool:
        """A replacement isn't finished until it has taken the old run's place."""
        return self.folder.is_finished and not self._replaces

    @property
    def is_under_way(self) -> bool:
        return (self.path / UNFINISHED).exists() and not self.is_finished

    @property
    def holds_work(self) -> bool:
        return self.folder.exists() or (self.path / _RESUME).exists()

    def record(self) -> dict[str, Any]:
        return dict(read_json(self.path / UNFINISHED))

    def awaits(self, command: Command) -> bool:
        with suppress(NlpkitError):
            return self.is_under_way and not command.differences(self.record())
        return False

    def place_for(self, command: Command, overwrite: bool) -> "Workspace":
        """Where the command trains: here, or beside a run that it is to replace."""
        if overwrite and self.holds_work and not self.awaits(command):
            return Workspace(self.path / _REPLACEMENT, replaces=self)
        return self

    def refuse_if_taken(self, overwrite: bool) -> None:
        if self.is_under_way:
            return
        if not self.folder.exists():
            refuse_occupied(self.path)
        elif not overwrite:
            raise NlpkitError(f"{self.path} already holds a finished run. {_WAYS_OUT}")
        else:
            self.folder.description()  # Another program's run.json is refused.

    @contextmanager
    def claimed(
        self, command: Command, record: dict[str, Any], overwrite: bool
    ) -> Iterator["Workspace"]:
        """Lock the folder, and give the workspace to train in."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout as error:
                raise NlpkitError(
                    f"Another run is using {self.path}. Wait for it, or choose another --out."
                ) from error
        try:
            self.refuse_if_taken(overwrite)
            place = self.place_for(command, overwrite)
            if place is not self and not place.awaits(command):
                place._discard()
            elif place.holds_work and (changed := command.differences(place.record())):
                raise NlpkitError(
                    f"{self.path} holds an unfinished run with other settings or data: "
                    f"{', '.join(changed[:5])}. To resume it, give the same ones. {_WAYS_OUT}"
                )
            for folder in {self.path, place.path}:
                files = (path for pattern in _LEFTOVERS for path in folder.glob(pattern))
                _remove(*filter(Path.is_file, files), *folder.glob(f"{STAGING}*.partial"))
            write_json(place.path / UNFINISHED, record)
            yield place
        finally:
            if self.is_finished:
                (self.path / LOCK).unlink(missing_ok=True)
            lock.release()

    def _discard(self) -> None:
        """The record goes first, so that what a kill leaves is never resumed."""
        _remove(self.path / UNFINISHED, self.path)

    def log(self, **record: Any) -> None:
        with writing(self.path / LOG), (self.path / LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def save_for_resuming(self, arrays: dict[str, Array], notes: dict[str, Any]) -> None:
        """One file, so that it is replaced whole or not at all."""
        notes = {**notes, "log_bytes": (self.path / LOG).stat().st_size}
        text = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        write_weights({**arrays, "notes": text}, self.path / _RESUME)

    def saved_facts(self) -> dict[str, Any] | None:
        """The task's facts at the last checkpoint. `resume` reports a file that can't be read."""
        with (
            suppress(OSError, safetensors.SafetensorError),
            safetensors.safe_open(self.path / _RESUME, "numpy") as file,
        ):
            return dict(json.loads(file.get_tensor("notes").tobytes())["facts"])
        return None

    def resume(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """What was last saved, or nothing. The log goes back to that point."""
        arrays = read_weights(self.path / _RESUME) if (self.path / _RESUME).exists() else {}
        notes = json.loads(arrays.pop("notes").tobytes()) if arrays else {}
        with writing(self.path / LOG), (self.path / LOG).open("a+b") as file:
            file.seek(0)
            # After a power cut it may be shorter than it was, and end within a line.
            file.truncate(file.read(notes.pop("log_bytes", 0)).rfind(b"\n") + 1)
        return arrays, notes

    def finish(self, summary: dict[str, Any]) -> None:
        write_json(self.path / METRICS, summary)
        home = self._replaces or self
        if self._replaces:
            home.folder.replace_with(self.path)
        _remove(home.path / _RESUME, home.path / UNFINISHED)


def _remove(*paths: Path) -> None:
    for path in paths:
        with writing(path):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
