"""The run folder: everything needed to use a trained model, on any backend, from anywhere."""

import tempfile
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Task, TaskState
from nlpkit.engine.checkpoints import read_checkpoint, write_checkpoint
from nlpkit.engine.files import replacing, user_path, write_json
from nlpkit.helpers.json_files import read_json

FORMAT = 1
DESCRIPTION = "run.json"
HEAD = "task."


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)

    def save(self, task: Task, description: dict[str, Any]) -> None:
        """`description` has the task's name, its settings, and the tokenizer that reads it back."""
        backbone, state = task.backbone.checkpoint(), task.state()
        head = {HEAD + name: value for name, value in state.weights.items()}
        files = self._save_tokenizer(task)
        write_checkpoint(Checkpoint(backbone.config, backbone.weights | head), self.path)
        described = {"format": FORMAT, **description, "facts": state.facts, "files": files}
        write_json(self.path / DESCRIPTION, described)

    def _save_tokenizer(self, task: Task) -> list[str]:
        """Through a scratch folder, so that no file here is ever half written."""
        with tempfile.TemporaryDirectory() as scratch:
            task.tokenizer.save(Path(scratch))
            paths = [path for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
            for path in paths:
                with replacing(self.path / path.relative_to(scratch)) as partial:
                    partial.write_bytes(path.read_bytes())
            return [path.relative_to(scratch).as_posix() for path in paths]

    def exists(self) -> bool:
        return (self.path / DESCRIPTION).is_file()

    def description(self) -> dict[str, Any]:
        described = read_json(self.path / DESCRIPTION)
        if not isinstance(described, dict) or "format" not in described:
            raise NlpkitError(f"{self.path / DESCRIPTION} doesn't describe an nlpkit run.")
        if described["format"] != FORMAT:
            raise NlpkitError(
                f"{self.path} has format {described['format']}, and this nlpkit reads "
                f"format {FORMAT}. Upgrade nlpkit."
            )
        if missing := {"task", "settings", "facts"} - described.keys():
            raise NlpkitError(f"{self.path / DESCRIPTION} lacks {', '.join(sorted(missing))}.")
        return described

    def read(self) -> tuple[Checkpoint, TaskState]:
        described, checkpoint = self.description(), read_checkpoint(self.path)
        head = {
            name.removeprefix(HEAD): checkpoint.weights.pop(name)
            for name in list(checkpoint.weights)
            if name.startswith(HEAD)
        }
        return checkpoint, TaskState(head, described["facts"], True, described["settings"])
