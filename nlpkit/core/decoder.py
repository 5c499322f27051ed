"""The Decoder interface, and the Step that is all that a decoder sees of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from nlpkit.core import settings
from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.tokens import Array


class Step(ABC):
    """Generation in progress, which begins with one row per source. Scores are float32 logits."""

    backend: Backend
    sources: Sequence[Sequence[int]]
    limits: Array
    """For each source, the most tokens to generate, the end token included."""
    end_id: int
    other_end_ids: Sequence[int] = ()
    """A published model may have several tokens that end an output."""
    banned_ids: Sequence[int] = ()
    prompts: Sequence[Sequence[int]] = ()
    """For each source, the ids before its output. The rules against repetition count them too."""
    takes_tensors = False
    """Whether `advance` takes tokens on the device, and `rewind` can undo several advances."""

    @property
    def end_ids(self) -> list[int]:
        return [self.end_id, *self.other_end_ids]

    @abstractmethod
    def start(self) -> Tensor:
        """Scores for the first token: [rows, vocabulary]."""

    @abstractmethod
    def advance(self, tokens: Array | Tensor) -> Tensor:
        """Append [rows, n] tokens, and give the scores after each: [rows * n, vocabulary]."""

    @abstractmethod
    def select(self, rows: Array) -> None:
        """Reorder, repeat or drop rows."""

    @abstractmethod
    def rewind(self, counts: Array) -> None:
        """Straight after `advance`, take back that many of each row's new tokens."""


class Decoder(ABC):
    Settings: ClassVar[type[settings.Settings]] = settings.Settings

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @property
    def results(self) -> int:
        """The number of outputs asked for, per source."""
        return 1

    @abstractmethod
    def decode(self, step: Step) -> list[list[list[int]]]:
        """For each source, its outputs' ids without the end token."""
