"""A model on disk: a published one, one that a bridge reaches, or a run folder."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nlpkit.core.backbone import Backbone, Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Task, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.files import user_path
from nlpkit.engine.models.checkpoints import read_checkpoint, refuse_other_formats
from nlpkit.engine.models.configs import read_model_config
from nlpkit.engine.models.hub import find_model
from nlpkit.engine.models.run_folder import DESCRIPTION, HEAD, RunFolder

logger = logging.getLogger(__name__)


class Source:
    """Its weights are fetched and read last, so that a mistake is found before the wait."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        # A folder wins over a short name, unless it is no model's, such as a plugin's own source.
        is_model = any(Path(name).glob("*config*.json")) or any(Path(name).glob("vocab*"))
        full = name if is_model else registry().data["backbones"].get(self.name, name)
        prefix, _, rest = str(full).partition(":")
        self._bridge = prefix if rest and registry().has("backbone", prefix) else None
        self._place = rest if self._bridge else full
        if self._bridge and not user_path(rest).is_dir():
            self._place = registry().load("backbone", prefix).locate(rest) or rest
        self.folder = find_model(self._place, weights=False)
        if self._bridge and not self.kind.is_needed_for(self.config):
            self._bridge = None
            del self.config, self.kind
        run = RunFolder(self.folder)
        self.run = run.description() if run.exists() else None
        if run.is_under_way:
            unfinished = f"{name} is an unfinished run, which the command that began it resumes."
            if not self.run:
                raise NlpkitError(f"{unfinished} It has no model until its first evaluation.")
            logger.warning("%s Its best checkpoint so far is used.", unfinished)

    @classmethod
    def for_task(cls, name: str | Path, task_name: str) -> Self:
        source = cls(name)
        source.require(task_name)
        return source

    @property
    def lasting_name(self) -> str:
        """A name that loads it again from any working directory."""
        if not user_path(self._place).is_dir():
            return self.name
        return (f"{self._bridge}:" if self._bridge else "") + str(self.folder.resolve())

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").exists() and not any(self.folder.glob("*.pdparams")):
            refuse_other_formats(self.folder)
        return read_model_config(self.folder) | ({"bridge": self._bridge} if self._bridge else {})

    @cached_property
    def kind(self) -> type[Backbone]:
        name = self.config.get("bridge") or self.config["model_type"]
        if not registry().has("backbone", name):
            raise NlpkitError(
                f"nlpkit doesn't carry {self.name}'s architecture, '{name}'. Name it through a "
                f"bridge: transformers:{self.name} on torch, or paddlenlp:{self.name} on paddle."
            )
        kind: type[Backbone] = registry().load("backbone", name)
        return kind

    @property
    def family(self) -> str:
        return self.kind.family_of(self.config)

    def require(self, task_name: str) -> None:
        task, abilities = registry().load("task", task_name), self.kind.abilities(self.config)
        if task.needs not in abilities:
            fitting = [
                name for name, other in registry().usable("task") if other.needs in abilities
            ]
            raise NlpkitError(
                f"{task_name} needs a backbone that can do {task.needs}, and {self.name} can't. "
                f"It pairs with: {', '.join(fitting)}. {task_name} pairs with any native encoder, "
                "such as bert-base-chinese."
            )

    def tokenizer(self) -> Tokenizer:
        tokenizer: Tokenizer = registry().load("tokenizer", self.tokenizer_name).load(self.folder)
        return tokenizer

    @property
    def tokenizer_name(self) -> str:
        if self.run:
            return str(self.run.get("tokenizer") or self.run["settings"]["tokenizer"])
        try:
            return self.kind.tokenizer_name
        except NlpkitError:  # a folder that only lends its tokenizer needs no usable config
            return Backbone.tokenizer_name

    def read(self, task: type[Task]) -> tuple[Checkpoint, TaskState]:
        """The backbone's weights, and what the run learned or `task` can use of the model."""
        if self.run:
            return RunFolder(self.folder).read()
        return self.published, task.adopt(self.published, self.folder)

    @cached_property
    def published(self) -> Checkpoint:
        self.folder = find_model(self._place)
        checkpoint = read_checkpoint(self.folder)
        if any(name.startswith(HEAD) for name in checkpoint.weights):
            raise NlpkitError(f"{self.name} is a run that lacks {DESCRIPTION}. Copy it whole.")
        if self.config.get("quantization_config"):
            raise NlpkitError(
                f"{self.name}'s weights are quantized in a form that nlpkit doesn't read. Use the "
                "model that they were made from, with --precision int8 if memory is short."
            )
        checkpoint = replace(checkpoint, config=self.config)
        return replace(checkpoint, config=self.kind.published_config(checkpoint))

    def forget_weights(self) -> None:
        self.__dict__.pop("published", None)
