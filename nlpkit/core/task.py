"""The Task interface: token layout, head, loss and outputs. Its data hooks are in data.py."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from nlpkit.core import settings
from nlpkit.core.backbone import Backbone, Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.data import Column as Column
from nlpkit.core.data import Row as Row
from nlpkit.core.data import TaskData
from nlpkit.core.decoder import Decoder
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array


@dataclass(frozen=True)
class Example:
    data: Any
    """Whatever the task's `loss` needs."""
    tokens: int
    """Tokens through the backbone. Batches group examples of like size."""
    weight: int = 1
    """Terms that it adds to the loss."""
    cut: bool = False


@dataclass(frozen=True)
class TaskState:
    """What a task learned beside the backbone."""

    weights: dict[str, Array] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    """Values such as the labels, as JSON can hold them."""
    trained: bool = False
    """Whether it is ready for use, so that no weight may be missing."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that a published model comes with."""
    unsupported: dict[str, Any] = field(default_factory=dict)
    """A published model's settings that nlpkit can't apply, each with the value that turns it off.

    The model is refused until the user gives that value.
    """
    weight_folders: tuple[str, ...] = ()
    """A published model's subfolders whose weights the engine adds to `weights`, as FOLDER.NAME."""


class Task(TaskData, ABC):
    """A task needs `columns`, `metrics` and the abstract methods. The rest is optional."""

    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    metrics: tuple[str, ...]
    """The default metrics. The first picks the best checkpoint."""
    needs: ClassVar[str] = "states"
    """The backbone's ability: states, source-to-target, infilling or masking."""
    special_tokens: ClassVar[tuple[str, ...]] = ("end",)
    """Roles that are added to a tokenizer that lacks them."""
    task_ids: ClassVar[int] = 0
    tokenizer_name: ClassVar[str] = "pretrained"
    decoder_name: ClassVar[str | None] = None
    baseline_name: str = "baseline"
    output_kind: str | None = None
    """The kind of an output, if it isn't the reference column's. With neither, it is a label.

    "rewrite" and "continuation" are texts that the page shows beside their input.
    """
    couples_examples = False
    """Whether `loss` compares examples. Its batch is then never split, by process or by pass."""
    passes = 1
    """Set by the trainer: in how many parts such a `loss` should encode its batch."""

    def __init__(
        self,
        settings: Any,
        backbone: Backbone,
        tokenizer: Tokenizer,
        decoder: Decoder | None,
        state: TaskState,
    ) -> None:
        self.settings = settings
        self.backbone = backbone
        self.backend = backbone.backend
        self.tokenizer = tokenizer
        self.decoder = decoder
        self.facts = dict(state.facts)
        self.parameters: dict[str, Tensor] = {}
        self.input_columns = self.columns[:-1]
        self._saved = state
        self._warnings: set[str] = set()
        self.build()

    def build(self) -> None:
        """Declare the head with `add_parameter`."""

    def add_parameter(self, name: str, initial: Array) -> Tensor:
        """A weight of the head. It takes the state's value where there is one of this shape."""
        saved = self._saved.weights.get(name)
        if saved is None or saved.shape != initial.shape:
            if self._saved.trained:
                raise NlpkitError(f"The model's weight '{name}' is missing or misshapen.")
            saved = initial
        self.parameters[name] = self.backend.parameter(saved.astype(np.float32))
        return self.parameters[name]

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logging.getLogger(__name__).warning("%s", message)

    def state(self) -> TaskState:
        weights = {name: self.backend.numpy(value) for name, value in self.parameters.items()}
        return TaskState(weights, self.facts, trained=True)

    @classmethod
    def predicts_tokens(cls) -> bool:
        """Whether it needs the backbone's vocabulary projection."""
        return cls.needs != "states"

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        """What this task can use of a published model, beside its backbone."""
        return TaskState()

    @classmethod
    def default_tokenizer(cls, family: str) -> str:
        return cls.tokenizer_name

    @classmethod
    def special_tokens_for(cls, tokenizer: Tokenizer) -> tuple[str, ...]:
        return cls.special_tokens

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        """Facts from the training rows, found before the task is built."""
        return {}

    @classmethod
    def inherit(cls, earlier: TaskState, facts: dict[str, Any]) -> TaskState:
        """The state to start training from, given the backbone's and the facts from `study`."""
        # A trained model embeds a long text in windows. A published one lacks this fact, and cuts.
        return TaskState(earlier.weights, earlier.facts | {"long_texts": "windows"} | facts)

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> list[Example]: ...

    def vary(self, example: Example, rng: np.random.Generator, progress: float) -> Example:
        """The example for one step, such as with noise. `progress` runs from 0 to 1."""
        return example

    @abstractmethod
    def loss(self, examples: Sequence[Example]) -> Tensor:
        """The sum of the examples' loss terms."""

    @abstractmethod
    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        """One output per input, in order: a value of the task's kind, or a dict.

        A dict holds that value under "label" or the reference column's name, beside fields such
        as "score". A dict with neither is itself the value.
        """

    def text_pieces(self, inputs: Row) -> Iterator[str] | None:
        """`predict`'s text for one input as it is generated, or None if only the whole is final."""
        return None

    @property
    def joins_batches(self) -> bool:
        """Whether `predict` adds its inputs to the `shared_batches` that are already running."""
        return False

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        """How many characters `predict` reads of each input, or None where it reads them all."""
        return [None] * len(inputs)

    def require_predictions(self) -> None:
        """Raise NlpkitError if the outputs can be scored, but aren't fit to give to a user."""

    def questions(self, rows: Sequence[Row]) -> tuple[list[Row], list[Any]]:
        """Inputs and references to evaluate on."""
        return [row[:-1] for row in rows], [row[-1] for row in rows]

    def calibrate(self, outputs: list[Any], references: Sequence[Any]) -> list[Any]:
        """In training only: fit `facts` such as a threshold on dev, and revise the outputs."""
        return outputs

    def best_output(self, output: Any) -> Any:
        """The part of an output that metrics score."""
        return output

    def baseline(self, inputs: Sequence[Row]) -> list[Any] | None:
        """Outputs that need no model, to score beside the model's."""
        return None

    def export(self, peer: str) -> "Export":
        raise NlpkitError(f"This task has no counterpart in {peer}.")


@dataclass(frozen=True)
class Export:
    """A model as another library stores it, without its tokenizer."""

    checkpoint: Checkpoint
    json_files: dict[str, Any] = field(default_factory=dict)
    closes_texts: bool = True
    weight_files: dict[str, dict[str, Array]] = field(default_factory=dict)
    """Further safetensors files, by their paths within the folder."""


class PretrainingTask(Task):
    """A task on raw documents. They stay on disk, and `encode` is given a batch at a time."""

    columns = (Column("text", ("content", "document", "body", "正文", "内容", "文本")),)
    self_supervised = True
    metrics = ()
    baseline_name = "before training"

    @abstractmethod
    def measure(self, examples: Sequence[Example]) -> dict[str, tuple[float, int]]:
        """Named sums and their counts, one of them "loss"."""

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def require_predictions(self) -> None:
        raise NlpkitError(
            "A pretrained model has nothing to predict yet. Train it for a task: "
            "nlpkit run TASK --backbone MODEL --train FILE"
        )

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        self.require_predictions()
        return []


@dataclass(frozen=True)
class Retrieval:
    answers: dict[str, list[str]]
    """Each query's right texts."""
    others: Sequence[str] = ()
    """Further texts to search among."""


class EmbeddingTask(Task):
    """A task that gives texts vectors of its own."""

    dimension: int
    similarity = "cosine"
    """How two vectors are scored: cosine, dot, or minus the euclidean or manhattan distance."""
    role_prompts: Mapping[str, str] = MappingProxyType({})
    """Prompts by role that come before the model's own. An index keeps those that made it."""

    @abstractmethod
    def embed(self, texts: Sequence[str], batch_size: int, role: str | None = None) -> Array:
        """[texts, dimension], in float32. A `role`, "query" or "document", may pick a prompt."""

    def characters_embedded(
        self, texts: Sequence[str], role: str | None = None
    ) -> list[int | None]:
        """How many characters `embed` reads of each text, or None where it reads them all."""
        return [None] * len(texts)

    def passages(self, texts: Sequence[str]) -> list[list[tuple[int, int]]]:
        """For each document, the start and end of each part that gets a vector in a search."""
        return [[(0, len(text))] for text in texts]

    def metrics_for(self, references: Sequence[Any], chosen: Sequence[str]) -> Sequence[str]:
        """The metrics to apply to these references, given those that the settings name."""
        return chosen

    def retrieval(self, rows: Sequence[Row], metrics: Sequence[str]) -> Retrieval | None:
        """The search by which these rows are scored, or None if they are scored by predicting.

        `metrics` are those that the user or the run has chosen, if any.
        """
        return None

    def calibrate_search(
        self, rows: Sequence[Row], embed: Callable[[Sequence[str], str | None], Array]
    ) -> None:
        """As `calibrate`, for rows that are scored by a search."""
