"""A model on disk: a published one, one that a bridge reaches, or a run folder."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nlpkit.core.backbone import Backbone, Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.task import Task, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.files import user_path
from nlpkit.engine.models.adapters import peft_settings, read_peft, with_adapter
from nlpkit.engine.models.checkpoints import (
    is_peft_adapter,
    read_checkpoint,
    read_model_config,
    read_weights,
    refuse_other_formats,
    weight_files,
)
from nlpkit.engine.models.fingerprints import differing_files, weight_digests
from nlpkit.engine.models.hub import VOCABULARY_FILES, find_model
from nlpkit.engine.models.run_folder import DESCRIPTION, HEAD, RunFolder

logger = logging.getLogger(__name__)


class StoredModel:
    """The config is read at once and the weights last, so that mistakes are found early."""

    def __init__(
        self, name: str | Path, revision: str | None = None, base: str | Path | None = None
    ) -> None:
        """`base` says where an adapter's base is, if not where the adapter names it."""
        self.name, self._revision, self._base_place = str(name), revision, base
        self._adapters_above: tuple[Path, ...] = ()
        # A folder wins over a short name, unless it holds no model, like a plugin's checkout.
        is_model = any(Path(name).glob("*config*.json")) or any(Path(name).glob("vocab*"))
        full = name if is_model else registry().data["backbones"].get(self.name, name)
        prefix, _, rest = str(full).partition(":")
        self._bridge = prefix if rest and registry().has("backbone", prefix) else None
        self._place = rest if self._bridge else full
        if self._bridge and not user_path(rest).is_dir():
            self._place = registry().load("backbone", prefix).locate(rest) or rest
        self.folder = find_model(self._place, weights=False, revision=revision)
        run = RunFolder(self.folder)
        self.run = run.description() if run.exists() else None
        self._is_peft = not self.run and is_peft_adapter(self.folder)
        if base and not (self._is_peft or "base" in (self.run or ())):
            raise NlpkitError(f"{name} is a whole model, and only an adapter takes a base.")
        if self._bridge and not self.backbone_class.is_needed_for(self.config):
            self._bridge = None
            del self.config, self.backbone_class
        if run.is_under_way:
            unfinished = f"{name} is an unfinished run, which the command that began it resumes."
            if not self.run:
                raise NlpkitError(f"{unfinished} It has no model until its first evaluation.")
            logger.warning("%s Its best checkpoint so far is used.", unfinished)

    @property
    def lasting_name(self) -> str:
        """A name that loads the model again from any working directory."""
        if not user_path(self._place).is_dir():
            return self.name
        return (f"{self._bridge}:" if self._bridge else "") + str(self.folder.resolve())

    @property
    def hub_name(self) -> str | None:
        return None if user_path(self._place).is_dir() else str(self._place)

    @property
    def revision(self) -> str | None:
        """The Hub's commit, after which its cache names the folder."""
        return self.hub_name and self.folder.name

    def as_base(self) -> dict[str, Any]:
        """How an adapter's run.json names this model."""
        name = self.hub_name or self.lasting_name
        return {"name": name, "revision": self.revision, "weights": self._digests()}

    def _digests(self) -> dict[str, str]:
        self.folder = find_model(self._place, revision=self._revision)
        below = self.base._digests() if self.base else {}
        return weight_digests(self.folder) | {f"base/{name}": own for name, own in below.items()}

    @cached_property
    def base(self) -> "StoredModel | None":
        """The model that this one is an adapter of."""
        if self._is_peft:
            settings = peft_settings(self.folder)
            name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        elif self.run and "base" in self.run:
            name, revision = self.run["base"].get("name"), self.run["base"].get("revision")
        else:
            return None
        advice = "Say where it is when you load the adapter: --set base=MODEL"
        if self._base_place:
            name, revision = self._base_place, None
        elif not name or not isinstance(name, str):
            raise NlpkitError(f"{self.name} is an adapter that doesn't name its base. {advice}")
        try:
            base = StoredModel(name, revision)
        except NlpkitError as error:
            raise NlpkitError(f"{self.name} is an adapter of {name}. {error}\n{advice}") from error
        base._adapters_above = (*self._adapters_above, self.folder.resolve())
        if base.folder.resolve() in base._adapters_above:
            raise NlpkitError(f"{self.name} names itself as its base. {advice}")
        return base

    @cached_property
    def config(self) -> dict[str, Any]:
        if self._is_peft and self.base:
            return self.base.config | ({"bridge": self._bridge} if self._bridge else {})
        if not (self.folder / "config.json").exists() and not any(self.folder.glob("*.pdparams")):
            refuse_other_formats(self.folder)
        config = read_model_config(self.folder)
        bridge = self._bridge or self._fallback_bridge(config["model_type"])
        return config | ({"bridge": bridge} if bridge else {})

    def _fallback_bridge(self, model_type: str) -> str | None:
        """A run keeps the backbone that it was trained on, so only a published model falls back."""
        if (
            self.run
            or registry().has("backbone", model_type)
            or any(self.folder.glob("*.pdparams"))
        ):
            return None
        name = registry().data["fallback_bridge"]
        is_installed = any(
            own.name == name and own.installed for own in registry().entries("backbone")
        )
        return name if is_installed else None

    @property
    def backbone_name(self) -> str:
        return str(self.config.get("bridge") or self.config["model_type"])

    @cached_property
    def backbone_class(self) -> type[Backbone]:
        self.require_plugin("backbone", name := self.backbone_name)
        if not registry().has("backbone", name):
            advice = registry().data["advice"]["bridge"].format(self.name)
            raise NlpkitError(
                f"nlpkit doesn't carry {self.name}'s architecture, '{name}'. {advice}"
            )
        kind: type[Backbone] = registry().load("backbone", name)
        return kind

    def require_plugin(self, kind: str, name: str) -> None:
        """If this is a run and the plugin is missing, raise an error that says what to install."""
        if not self.run or registry().has(kind, name):
            return
        package = self.run.get("plugins", {}).get(f"{kind} {name}")
        message = f"{self.name} needs the {kind} {name!r}, whose plugin is missing. Install "
        message += f"or upgrade the package {package!r}." if package else "the package that has it."
        if registry().failures:
            message += " If it is installed, `nlpkit doctor` says why it didn't load."
        if kind in ("decoder", "metric"):
            message += f" Or use another {kind}: --set {kind}=NAME"
        raise NlpkitError(message)

    @property
    def family(self) -> str:
        return self.backbone_class.family_of(self.config)

    def require_ability(self, task_name: str) -> None:
        task, abilities = (
            registry().load("task", task_name),
            self.backbone_class.abilities(self.config),
        )
        if task.needs not in abilities:
            fitting = [
                name for name, other in registry().usable("task") if other.needs in abilities
            ]
            raise NlpkitError(
                f"{task_name} needs a backbone that can do {task.needs}, and {self.name} can't. "
                f"It pairs with: {', '.join(fitting)}. {task_name} pairs with any native encoder, "
                f"such as {registry().data['default_backbone']}."
            )

    def _lends(self, *patterns: str) -> "StoredModel | None":
        """A published adapter's base, if the adapter has none of these files."""
        has_own = any(any(self.folder.glob(pattern)) for pattern in patterns)
        return self.base if self._is_peft and not has_own else None

    def tokenizer(self) -> Tokenizer:
        if lender := self._lends("tokenizer.json", *VOCABULARY_FILES):
            return lender.tokenizer()
        self.require_plugin("tokenizer", self.tokenizer_name)
        tokenizer: Tokenizer = registry().load("tokenizer", self.tokenizer_name).load(self.folder)
        return tokenizer

    @property
    def tokenizer_name(self) -> str:
        if self.run:
            return str(self.run.get("tokenizer") or self.run["settings"]["tokenizer"])
        try:
            return self.backbone_class.tokenizer_name
        except NlpkitError:  # A folder given as --tokenizer needs no usable config.
            return Backbone.tokenizer_name

    def read(self, task: type[Task]) -> tuple[Checkpoint, TaskState]:
        """The backbone's weights, and the run's task state or what `task` adopts of the model."""
        if self.run:
            return self._read_run()
        described = self._lends("modules.json", "generation_config.json") or self
        state = task.adopt(self.published, described.folder)
        more = {
            f"{folder}.{name}": value
            for folder in state.weight_folders
            for path in weight_files(described.folder / folder)
            for name, value in read_weights(path).items()
        }
        return self.published, replace(state, weights=state.weights | more)

    def _read_run(self) -> tuple[Checkpoint, TaskState]:
        checkpoint, state = RunFolder(self.folder).read()
        if not (self.run and self.base):
            return checkpoint, state
        trained_on = self.run["base"]
        if files := differing_files(trained_on.get("weights", {}), self.base._digests()):
            revision = f", revision {trained_on['revision']}" if trained_on.get("revision") else ""
            raise NlpkitError(
                f"{self.name} was trained on {trained_on.get('name')}{revision}, and "
                f"{self.base.folder} has other weights: {files}. An adapter fits only its own "
                "base. Say where that is: --set base=MODEL"
            )
        return with_adapter(self.base._checkpoint(), checkpoint, self.backbone_class), state

    def _checkpoint(self) -> Checkpoint:
        return self._read_run()[0] if self.run else self.published

    @cached_property
    def published(self) -> Checkpoint:
        """A published model's checkpoint, kept until `forget_weights`."""
        self.folder = find_model(self._place, revision=self._revision)
        if self._is_peft and self.base:
            base = self.base._checkpoint()
            return with_adapter(base, read_peft(self.folder, base), self.backbone_class)
        checkpoint = read_checkpoint(self.folder)
        if any(name.startswith(HEAD) for name in checkpoint.weights):
            raise NlpkitError(f"{self.name} is a run that lacks {DESCRIPTION}. Copy it whole.")
        if self.config.get("quantization_config"):
            raise NlpkitError(
                f"{self.name}'s weights are quantized in a form that nlpkit doesn't read. Use the "
                "model that they were made from, with --precision int8 if memory is short."
            )
        checkpoint = replace(checkpoint, config=self.config)
        return replace(checkpoint, config=self.backbone_class.published_config(checkpoint))

    def forget_weights(self) -> None:
        self.__dict__.pop("published", None)
        if base := self.__dict__.get("base"):
            base.forget_weights()
