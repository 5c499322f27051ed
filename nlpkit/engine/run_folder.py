"""The run folder: everything needed to use a trained model, on any backend, from anywhere."""

import json
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.json_files import read_json
from nlpkit.core.task import Task, TaskState
from nlpkit.engine.checkpoints import read_checkpoint, write_checkpoint
from nlpkit.engine.files import write_json

FORMAT = 1
_HEAD = "task."
_LOG = "log.jsonl"


@dataclass(frozen=True)
class StoredRun:
    task: str
    settings: dict[str, Any]
    backbone: Checkpoint
    state: TaskState


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @classmethod
    def for_new_run(cls, out: str | Path | None, task: str) -> "RunFolder":
        if out is None:
            stem = f"runs/{task}-{datetime.now():%Y%m%d-%H%M%S}"
            names = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
            return cls(next(name for name in names if not Path(name).exists()))
        folder = cls(out)
        # A log alone is what a run leaves if it stops before its first checkpoint.
        if folder.path.is_file() or any(file.name != _LOG for file in folder.path.glob("*")):
            raise NlpkitError(f"{out} already holds something. Choose another --out, or delete it.")
        return folder

    def begin(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _LOG).write_text("")
        except OSError as error:
            raise NlpkitError(f"Can't write to {self.path}: {error.strerror}.") from error

    def log(self, **record: Any) -> None:
        with (self.path / _LOG).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def save(self, task_name: str, task: Task, settings: dict[str, Any]) -> None:
        backbone, state = task.backbone.checkpoint(), task.state()
        head = {_HEAD + name: value for name, value in state.weights.items()}
        task.tokenizer.save(self.path)
        write_checkpoint(Checkpoint(backbone.config, backbone.weights | head), self.path)
        description = {"task": task_name, "settings": settings, "facts": state.facts}
        write_json(self.path / "run.json", {"format": FORMAT, **description})

    def save_metrics(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "metrics.json", summary)

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def read(self) -> StoredRun:
        description = read_json(self.path / "run.json")
        if description.get("format") != FORMAT:
            raise NlpkitError(
                f"{self.path} has format {description.get('format')}, and this nlpkit reads "
                f"format {FORMAT}. Upgrade nlpkit."
            )
        checkpoint = read_checkpoint(self.path)
        head = {
            name.removeprefix(_HEAD): checkpoint.weights.pop(name)
            for name in list(checkpoint.weights)
            if name.startswith(_HEAD)
        }
        state = TaskState(head, description["facts"], trained=True)
        return StoredRun(description["task"], description["settings"], checkpoint, state)
