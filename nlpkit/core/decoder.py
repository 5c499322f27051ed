"""The Decoder interface, and the Step that is all that a decoder sees of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from nlpkit.core import settings
from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.tokens import Array


@dataclass(frozen=True)
class SamplingParams:
    """How to sample one source's output, where those of a batch may differ."""

    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    seed: Sequence[int] = (0,)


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
    sampling: Sequence[SamplingParams] = ()
    """For each source, if a server's requests have chosen their own."""
    on_device = False
    """Whether `advance`, `reorder` and `rewind` take the backend's `arrays`, and never read them.

    Call `prepare` before giving it those. NumPy arrays always work, and need no `prepare`.
    """

    @property
    def end_ids(self) -> list[int]:
        return [self.end_id, *self.other_end_ids]

    @property
    def key(self) -> Hashable:
        """Steps of equal keys and shapes do the same operations, and may share recordings."""
        return self

    @abstractmethod
    def start(self) -> Tensor:
        """Scores for the first token: [rows, vocabulary]."""

    @abstractmethod
    def advance(self, tokens: Array) -> Tensor:
        """Append [rows, n] tokens, and give the scores after each: [rows * n, vocabulary]."""

    @abstractmethod
    def select(self, rows: Array) -> None:
        """Reorder, repeat or drop rows."""

    @abstractmethod
    def rewind(self, counts: Array) -> None:
        """Straight after `advance`, take back that many of each row's new tokens."""

    def reorder(self, parents: Array) -> None:
        """`select`, where each row takes the place of a row of the same source and length."""
        self.select(parents)

    def prepare(self, n: int, steps: int) -> None:
        """Do the host's part of the next steps, each of which will append n tokens to each row."""

    def join(self, other: Self) -> None:
        """Append the rows of another step of the same model."""
        raise NotImplementedError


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


@dataclass(frozen=True)
class SharedBatches:
    """How calls of `predict` that take turns on one thread, as a server's do, decode together."""

    wait: Callable[[Callable[[], None]], None]
    """Returns once the given function, a step for all who wait on it, has been called."""
    batches: dict[Hashable, Any] = field(default_factory=dict)


shared_batches: ContextVar[SharedBatches | None] = ContextVar("shared_batches", default=None)
