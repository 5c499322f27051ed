"""A run folder while it is being trained: who may write to it, its log, and where to resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.checkpoints import read_weights, write_weights
from nlpkit.engine.files import LOCK, refuse_occupied, user_path, write_json, writing
from nlpkit.engine.run_folder import DESCRIPTION, RunFolder
from nlpkit.helpers.json_files import read_json

LOG, METRICS, REPORT = "log.jsonl", "metrics.json", "report.html"
_IDENTITY, _RESUME = "unfinished.json", "resume.safetensors"
_OURS = (METRICS, _RESUME, DESCRIPTION, "model.safetensors", "config.json", REPORT, LOG)
# What a kill leaves of a file: ours, and safetensors' own, which may be gigabytes.
_LEFTOVERS = (".*.partial", ".tmp" + "[0-9A-Za-z]" * 6)
_WAYS_OUT = "Choose another --out, or add --overwrite to replace it."


class Workspace:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.folder = RunFolder(self.path)

    @classmethod
    def default(cls, task: str, identity: dict[str, Any]) -> Self:
        """An unfinished run of the same settings and data, or else a new folder."""
        for path in sorted(Path("runs").glob(f"*/{_IDENTITY}"), reverse=True):
            if cls(path.parent)._awaits(identity):
                return cls(path.parent)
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

    @property
    def is_finished(self) -> bool:
        return (self.path / METRICS).exists() and self.folder.exists()

    @property
    def is_under_way(self) -> bool:
        return (self.path / _IDENTITY).exists() and not self.is_finished

    def _awaits(self, identity: dict[str, Any]) -> bool:
        with suppress(NlpkitError):
            return bool(read_json(self.path / _IDENTITY) == identity and not self.is_finished)
        return False

    def refuse_if_taken(self, overwrite: bool) -> None:
        if self.is_under_way:
            return
        if not self.folder.exists():
            refuse_occupied(self.path)
        elif not overwrite:
            raise NlpkitError(f"{self.path} already holds a finished run. {_WAYS_OUT}")

    @contextmanager
    def claimed(self, identity: dict[str, Any], overwrite: bool) -> Iterator[None]:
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
            # The command that began by overwriting must be able to resume too.
            if overwrite and not self._awaits(identity):
                self._empty()
            elif self.folder.exists() or (self.path / _RESUME).exists():
                self._refuse_another_run(identity)
            for pattern in _LEFTOVERS:
                for leftover in filter(Path.is_file, self.path.glob(pattern)):
                    leftover.unlink()
            write_json(self.path / _IDENTITY, identity)
            yield
        finally:
            if self.is_finished:
                (self.path / LOCK).unlink(missing_ok=True)
            lock.release()

    def _empty(self) -> None:
        """Only what a run wrote: the folder may hold its owner's files too."""
        tokenizer = self.folder.description().get("files", []) if self.folder.exists() else []
        write_json(self.path / _IDENTITY, {})
        for name in (*_OURS, *(Path(name).name for name in tokenizer)):
            (self.path / name).unlink(missing_ok=True)

    def _refuse_another_run(self, identity: dict[str, Any]) -> None:
        earlier = read_json(self.path / _IDENTITY)
        if changed := [k for k in {**earlier, **identity} if earlier.get(k) != identity.get(k)]:
            what = ", ".join(
                key if key.endswith("data") else f"{key} (it was {earlier.get(key)!r:.40})"
                for key in changed[:5]
            )
            raise NlpkitError(
                f"{self.path} holds an unfinished run with other settings or data: {what}. "
                f"To resume it, give the same ones. {_WAYS_OUT}"
            )

    def log(self, **record: Any) -> None:
        with writing(self.path / LOG), (self.path / LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def save_for_resuming(self, arrays: dict[str, Array], notes: dict[str, Any]) -> None:
        """One file, so that it is replaced whole or not at all."""
        notes = {**notes, "log_bytes": (self.path / LOG).stat().st_size}
        text = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        write_weights({**arrays, "notes": text}, self.path / _RESUME)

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
        for name in (_RESUME, _IDENTITY):
            (self.path / name).unlink(missing_ok=True)
