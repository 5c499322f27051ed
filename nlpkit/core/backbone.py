"""The Backbone interface: an architecture and the names of its weights."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array, Tokens

ABILITIES = {
    "encoder": frozenset({"states", "source-to-target", "infilling", "masking"}),
    "encoder-decoder": frozenset({"states", "source-to-target", "infilling"}),
    "decoder": frozenset({"states", "source-to-target", "infilling"}),
}
"""What each family can do for a task."""

Weights = dict[str, Array]

_TASK_HEAD = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice)$")


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a model's config.json, and its weights under their stored names."""

    config: dict[str, Any]
    weights: Weights
    transposed: bool = False
    """Whether linear weights are stored as [in, out], and not as [out, in]."""


@dataclass(frozen=True)
class Changes:
    """How a run wants the backbone to differ from its checkpoint."""

    layers: int | None = None
    """Keep only the first layers."""
    dropout: float | None = None
    origins: Sequence[Sequence[int]] | None = None
    """For each id of a new vocabulary, the old ids that it starts from. See `carry_over`."""
    lm_head: bool = True
    """Whether `logits` and a decoder are needed."""
    tasks: int = 0
    """The number of task ids that `Tokens` will carry."""
    random_seed: int | None = None
    """If given, start from random weights."""
    trains: bool = True
    """If the backbone won't be trained, its weights may share the checkpoint's memory."""
    lora: int | None = None
    """Freeze the weights, and train adapters of this rank on the layers' linear maps."""
    lora_alpha: float = 32


class Backbone(ABC):
    """An architecture. Tokens of level 0 are the source: an encoder-decoder gives them to its
    encoder and the other tokens to its decoder, and a decoder reads them causally."""

    family: str = "encoder"
    tokenizer_name: ClassVar[str] = "pretrained"
    """The tokenizer that reads this backbone's folders."""
    backend_name: ClassVar[str | None] = None
    """The one backend that it runs on, if it is a bridge."""

    extends_on_device = False
    """Whether `extend` takes the backend's `arrays`, and its cache is the backend's own."""

    trains_adapters: ClassVar[bool] = False
    """Whether it follows `Changes.lora`. Its `checkpoint` then holds only what it has trained."""

    backend: Backend
    parameters: dict[str, Tensor]
    width: int
    dropout: float
    vocabulary_size: int
    max_positions: int
    segment_count: int = 1
    decoder_start: int | None = None
    """An encoder-decoder's first target token."""

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, backend: Backend, changes: Changes) -> None: ...

    @classmethod
    def locate(cls, name: str) -> Path | None:
        """The folder of a model that a bridge knows by name, and that the hub doesn't have."""
        return None

    @classmethod
    def is_needed_for(cls, config: dict[str, Any]) -> bool:
        """False if a bridge leaves this model to the backbone that its `model_type` names."""
        return True

    @classmethod
    def upgrade_config(cls, config: dict[str, Any], path: Path, is_legacy: bool) -> dict[str, Any]:
        """Respell the config that was read from `path`, which may be in an older format."""
        return config

    @classmethod
    def published_config(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """A published model's config as its authors ran it. Raise NlpkitError if it can't run."""
        return checkpoint.config

    @classmethod
    def bare_name(cls, name: str) -> str:
        """A stored weight's name, without what a checkpoint may put before all of them."""
        return name

    @classmethod
    def family_of(cls, config: dict[str, Any]) -> str:
        return cls.family

    @classmethod
    def abilities(cls, config: dict[str, Any]) -> frozenset[str]:
        return ABILITIES[cls.family_of(config)]

    @property
    def cached_per_token(self) -> int:
        """About how many numbers a cache holds for each token. It limits the size of a batch."""
        return 2 * self.width * 12

    def cache(self, rows: int) -> Cache:
        return self.backend.cache(rows)

    @abstractmethod
    def forward(
        self, tokens: Tokens, cache: Cache | None = None, wanted: Array | None = None
    ) -> Tensor:
        """The last layer's float32 states, [tokens, width], or only those of `wanted` tokens."""

    def extend(self, tokens: Tokens, cache: Cache, wanted: Array | None = None) -> Tensor:
        """`forward` for a decoding step: target tokens that follow the cached ones.

        With `extends_on_device`, `wanted` and the tokens' ids, positions, segments and tasks may be
        on the device. Their levels, reaches and lengths stay on the host.
        """
        return self.forward(tokens, cache, wanted)

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """The language-model head: [n, width] → [n, vocabulary]."""

    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """The current weights, in a form that the constructor reads."""

    def export(self, head: str, peer: str, task_weights: Weights | None = None) -> Checkpoint:
        """The model as the library `peer` stores it. `head` is "", "lm", "classify" or "tag"."""
        raise NlpkitError("This backbone can't be exported.")


def task_head(config: dict[str, Any]) -> str | None:
    """The model's architecture, if it has a head that was trained on labels."""
    return next(filter(_TASK_HEAD.search, config.get("architectures") or []), None)


def carry_over(table: Array, origins: Sequence[Sequence[int]]) -> Array:
    """A table for a new vocabulary, whose row i is the mean of the old rows `origins[i]`.

    A token whose origins repeat an earlier token's gets a little fixed noise, so that the model
    can tell the two apart. Origins `[i, i]` mean: copy row i and add noise.
    """
    rows = table[[old[0] for old in origins]]
    spread = 0.5 * float(table[:2000].std()) if table.ndim > 1 else 0.0
    rng = np.random.default_rng(0)
    seen: set[tuple[int, ...]] = set()
    for new, old in enumerate(map(tuple, origins)):
        if len(old) > 1:
            rows[new] = table[list(old)].mean(axis=0)
        if old in seen or (old[1:] and len(set(old)) == 1):
            rows[new] += rng.normal(0, spread, table.shape[1:])
        seen.add(old)
    return rows
