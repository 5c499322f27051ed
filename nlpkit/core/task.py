"""The Task interface: columns, token layout, head and loss."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from nlpkit.core import settings
from nlpkit.core.backbone import Backbone
from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Decoder
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array

Row: TypeAlias = tuple[str, ...]
"""One value per column: the inputs, then the reference."""


@dataclass(frozen=True)
class Column:
    name: str
    aliases: tuple[str, ...] = ()
    """Other headers that mean this column, in lower case."""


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
    """Values found in the training data, as JSON can hold them."""
    trained: bool = False
    """Whether it is this very task's, so that no weight may be missing."""


class Task(ABC):
    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    columns: ClassVar[tuple[Column, ...]]
    """The inputs, then the reference."""
    metrics: ClassVar[tuple[str, ...]]
    """The default metrics. The first picks the best checkpoint."""
    tokenizer_name: ClassVar[str] = "pretrained"
    decoder_name: ClassVar[str | None] = None
    reads_documents: ClassVar[bool] = False
    """Whether a file of one column is accepted, and passed to `rows_from_document`."""
    baseline_name: ClassVar[str] = "baseline"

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
        self._saved = state

    def add_parameter(self, name: str, initial: Array) -> Tensor:
        """Declare a weight of the head. A trained task gets its saved value back."""
        if self._saved.trained and name not in self._saved.weights:
            raise NlpkitError(f"The weight '{name}' is missing from the run. Train it again.")
        value = self._saved.weights.get(name, initial).astype(np.float32)
        self.parameters[name] = self.backend.parameter(value)
        return self.parameters[name]

    def state(self) -> TaskState:
        weights = {name: self.backend.numpy(value) for name, value in self.parameters.items()}
        return TaskState(weights, self.facts, trained=True)

    @classmethod
    def demo(cls) -> list[Row]:
        """Distinct synthetic rows, for a run with no data."""
        raise NlpkitError("This task has no demo. Give it your data with --train FILE.")

    def rows_from_document(self, document: str) -> list[Row]:
        raise NotImplementedError

    def fit(self, rows: Sequence[Row]) -> None:  # noqa: B027 (optional)
        """Look at the training rows before training, to fill `facts`."""

    def baseline(self, inputs: Sequence[Row]) -> list[Any] | None:
        """Outputs that need no model, to score beside the model's."""
        return None

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> list[Example]: ...

    @abstractmethod
    def loss(self, examples: Sequence[Example], rng: np.random.Generator) -> Tensor:
        """The sum of the examples' loss terms."""

    @abstractmethod
    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        """One output per input, in order, computing at most `batch_size` rows at once."""

    def best_output(self, output: Any) -> Any:
        """The part of an output that metrics score."""
        return output
