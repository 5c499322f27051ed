"""A run folder while it is being trained, with its lock, its log and its resume checkpoint."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.files import LOCK, refuse_occupied, take_lock, write_json, writing
from nlpkit.engine.models.checkpoints import read_weights, write_weights
from nlpkit.engine.models.run_folder import LOG, METRICS, STAGING, UNFINISHED, RunFolder
from nlpkit.engine.training.resuming import Identity
from nlpkit.helpers.model_files import read_json

_RESUME = "resume.safetensors"
# With --overwrite, the new run trains in this subfolder until it has finished.
_REPLACEMENT = ".replacement"
# The partial files that a killed process leaves: nlpkit's, and safetensors', which may be huge.
_LEFTOVERS = (".*.partial", ".tmp" + "[0-9A-Za-z]" * 6)
_WAYS_OUT = "Choose another --out, or add --overwrite to replace it."


class Workspace(RunFolder):
    def __init__(self, path: str | Path, replaces: "Workspace | None" = None) -> None:
        super().__init__(path)
        self._replaces = replaces

    @classmethod
    def new(cls, task: str) -> Self:
        stem = f"runs/{task}-{datetime.now():%Y%m%d-%H%M%S}"
        with writing(Path("runs")):
            Path("runs").mkdir(exist_ok=True)
            path, numbers = Path(stem), count(2)
            while True:
                # Creating the folder keeps it from a run that began in the same second.
                with suppress(FileExistsError):
                    path.mkdir()
                    return cls(path)
                path = Path(f"{stem}-{next(numbers)}")

    @classmethod
    def find(cls, identity: Identity) -> Self | None:
        """The latest folder under runs/ that the command resumes."""
        paths = sorted(Path("runs").glob(f"*/{UNFINISHED}"), reverse=True)
        return next(
            (own for path in paths if (own := cls(path.parent)).is_resumed_by(identity)), None
        )

    @property
    def is_finished(self) -> bool:
        """A replacement isn't finished until it has taken the old run's place."""
        return super().is_finished and not self._replaces

    @property
    def has_checkpoint(self) -> bool:
        return self.exists() or (self.path / _RESUME).exists()

    def record(self) -> dict[str, Any]:
        return dict(read_json(self.path / UNFINISHED))

    def is_resumed_by(self, identity: Identity) -> bool:
        with suppress(NlpkitError):
            return self.is_under_way and not identity.differences(self.record())
        return False

    def workspace_for(self, identity: Identity, overwrite: bool) -> "Workspace":
        """The workspace to train in: this one, or a subfolder if its run is being replaced."""
        if overwrite and self.has_checkpoint and not self.is_resumed_by(identity):
            return Workspace(self.path / _REPLACEMENT, replaces=self)
        return self

    def refuse_if_taken(self, overwrite: bool) -> None:
        if self.is_under_way:
            return
        if not self.exists():
            refuse_occupied(self.path)
        elif not overwrite:
            raise NlpkitError(f"{self.path} already holds a finished run. {_WAYS_OUT}")
        else:
            self.description()  # Another program's run.json is refused.

    @contextmanager
    def locked(
        self, identity: Identity, record: dict[str, Any], overwrite: bool
    ) -> Iterator["Workspace"]:
        """Lock the folder, and yield the workspace to train in."""
        with writing(self.path):
            busy = f"Another run is using {self.path}. Wait for it, or choose another --out."
            lock = take_lock(self.path / LOCK, busy)
        try:
            self.refuse_if_taken(overwrite)
            place = self.workspace_for(identity, overwrite)
            if place is not self and not place.is_resumed_by(identity):
                place._discard()
            elif place.has_checkpoint and (changed := identity.differences(place.record())):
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
        """The record is removed first, so that a half-deleted run is never resumed."""
        _remove(self.path / UNFINISHED, self.path)

    def log(self, **record: Any) -> None:
        with writing(self.path / LOG), (self.path / LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def save_for_resuming(self, arrays: dict[str, Array], notes: dict[str, Any]) -> None:
        """Write the checkpoint as one file, so that it is replaced whole or not at all."""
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
        """Return the last checkpoint, or empty dicts, and cut the log back to that point."""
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
            home.replace_with(self.path)
        _remove(home.path / _RESUME, home.path / UNFINISHED)


def _remove(*paths: Path) -> None:
    for path in paths:
        with writing(path):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
