"""The run folder: everything needed to use a trained model, on any backend, from anywhere.

A model is several files, which must be replaced together. So the new ones are written elsewhere,
and their folder is renamed to `.incoming` once it is whole. Whoever opens the run next moves them
into place, so a kill at any moment leaves the old model or the new one.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Task, TaskState
from nlpkit.engine.files import scratch_folder, user_path, write_json, writing
from nlpkit.engine.models.checkpoints import read_checkpoint, write_checkpoint
from nlpkit.helpers.model_files import read_json

FORMAT, ADAPTER_FORMAT = 1, 2
"""The second holds only what LoRA has trained, and names its base."""
DESCRIPTION = "run.json"
LOG, METRICS, REPORT = "log.jsonl", "metrics.json", "report.html"
UNFINISHED = "unfinished.json"
HEAD = "task."
STAGING = ".staging."
_INCOMING = ".incoming"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self._settle()

    @property
    def is_finished(self) -> bool:
        return (self.path / METRICS).exists() and self.exists()

    @property
    def is_under_way(self) -> bool:
        return (self.path / UNFINISHED).exists() and not self.is_finished

    def save(self, task: Task, description: dict[str, Any]) -> None:
        """Write the task's model. `description` is what run.json says of how it was trained."""
        backbone, state = task.backbone.checkpoint(), task.state()
        head = {HEAD + name: value for name, value in state.weights.items()}
        with writing(self.path), scratch_folder(self.path, STAGING) as staged:
            files = _save_tokenizer(task, staged)
            write_checkpoint(Checkpoint(backbone.config, backbone.weights | head), staged)
            version = ADAPTER_FORMAT if "base" in description else FORMAT
            described = {"format": version, **description, "facts": state.facts, "files": files}
            write_json(staged / DESCRIPTION, described)
            self.replace_with(staged)

    def replace_with(self, folder: Path) -> None:
        """Replace the run's files with those of a subfolder that holds a whole run."""
        with writing(self.path):
            folder.rename(self.path / _INCOMING)
        self._settle()

    def _settle(self) -> None:
        """Move the incoming files into place. Another process may be doing the same."""
        incoming = self.path / _INCOMING
        if not os.path.isdir(incoming):  # noqa: PTH112 (pathlib raises for a name that is too long)
            return
        with writing(self.path):
            names = [path.relative_to(incoming) for path in _files(incoming)]
            with suppress(NlpkitError):  # Either run.json may be missing or damaged.
                if (incoming / DESCRIPTION).exists():
                    obsolete = _tokenizer_names(self.path) - _tokenizer_names(incoming)
                    for name in obsolete:
                        (self.path / name).unlink(missing_ok=True)
            for name in names:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    (incoming / name).replace(self.path / name)
            for folder, _, _ in os.walk(incoming, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()

    def tokenizer_files(self) -> list[Path]:
        return [self.path / name for name in _tokenizer_names(self.path)]

    def exists(self) -> bool:
        return (self.path / DESCRIPTION).is_file()

    def description(self) -> dict[str, Any]:
        described = read_json(self.path / DESCRIPTION)
        if not isinstance(described, dict) or "format" not in described:
            raise NlpkitError(f"{self.path / DESCRIPTION} doesn't describe an nlpkit run.")
        if described["format"] not in (FORMAT, ADAPTER_FORMAT):
            raise NlpkitError(
                f"{self.path} has format {described['format']}, and this nlpkit reads "
                f"formats {FORMAT} and {ADAPTER_FORMAT}. Upgrade nlpkit."
            )
        needed = {"task", "settings", "facts", *["base"] * (described["format"] == ADAPTER_FORMAT)}
        if missing := needed - described.keys():
            raise NlpkitError(f"{self.path / DESCRIPTION} lacks {', '.join(sorted(missing))}.")
        settings = described["settings"] = with_current_decoder(described["settings"])
        if "fingerprints" not in described and settings.get("predict_batch_size") == 64:
            settings["predict_batch_size"] = None  # Version 0.1.0 wrote its default.
        return described

    def read(self) -> tuple[Checkpoint, TaskState]:
        described, checkpoint = self.description(), read_checkpoint(self.path)
        head = {
            name.removeprefix(HEAD): checkpoint.weights.pop(name)
            for name in list(checkpoint.weights)
            if name.startswith(HEAD)
        }
        return checkpoint, TaskState(head, described["facts"], True, described["settings"])


def with_current_decoder(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 had a decoder that was greedy search with another schedule."""
    if settings.get("decoder") != "lookahead":
        return settings
    return {k: v for k, v in settings.items() if k != "lookahead"} | {"decoder": "greedy"}


def _files(folder: Path) -> list[Path]:
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _tokenizer_names(folder: Path) -> set[Path]:
    """The tokenizer files that run.json lists, except any name that leads out of the folder."""
    names = map(Path, read_json(folder / DESCRIPTION).get("files", []))
    return {name for name in names if not name.anchor and ".." not in name.parts}


def _save_tokenizer(task: Task, folder: Path) -> list[str]:
    task.tokenizer.save(folder)
    for path in (paths := _files(folder)):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    return [path.relative_to(folder).as_posix() for path in paths]
