"""The Backbone interface: an architecture and the names of its weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.tokens import Array, Tokens


@dataclass(frozen=True)
class Checkpoint:
    """A config and weights, both spelled as Hugging Face does."""

    config: dict[str, Any]
    weights: dict[str, Array]


class Backbone(ABC):
    generates: ClassVar[bool] = False
    """Whether this family's checkpoints were trained to generate."""

    backend: Backend
    parameters: dict[str, Tensor]
    width: int
    dropout: float
    vocabulary_size: int
    max_positions: int
    segment_count: int

    @abstractmethod
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        *,
        layers: int | None = None,
        dropout: float | None = None,
        origins: Sequence[Sequence[int]] | None = None,
        lm_head: bool = True,
    ) -> None:
        """Keep the first `layers` layers, and move to a new vocabulary with `carry_over`."""

    @abstractmethod
    def forward(self, tokens: Tokens, cache: Cache | None = None) -> Tensor:
        """The last layer's states: [tokens, width]."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """The language-model head: [n, width] → [n, vocabulary]."""

    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """The current weights, in a form that the constructor reads."""


def carry_over(table: Array, origins: Sequence[Sequence[int]]) -> Array:
    """A table for a new vocabulary, whose row i is the mean of the old rows `origins[i]`.

    Tokens with the same origins get a little fixed noise, or the model couldn't tell them apart.
    """
    rows = table[[old[0] for old in origins]]
    spread = 0.5 * float(table[:2000].std()) if table.ndim > 1 else 0.0
    rng = np.random.default_rng(0)
    seen: set[tuple[int, ...]] = set()
    for new, old in enumerate(map(tuple, origins)):
        if len(old) > 1:
            rows[new] = table[list(old)].mean(axis=0)
        if old in seen:
            rows[new] += rng.normal(0, spread, table.shape[1:])
        seen.add(old)
    return rows
