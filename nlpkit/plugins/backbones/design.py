"""What an architecture says of itself: the keys of its config, and its layers' options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from nlpkit.core.backend import Rotary
from nlpkit.core.errors import NlpkitError


class Config(BaseModel):
    """The keys of config.json that an architecture reads. Other keys are kept as they are."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())
    layer_counts: ClassVar[tuple[str, ...]]
    dropouts: ClassVar[tuple[str, ...]]
    token_ids: ClassVar[tuple[str, ...]] = ()
    """Keys that hold ids, which a new vocabulary changes."""

    model_type: str
    vocab_size: int
    tie_word_embeddings: bool = True


@dataclass(frozen=True)
class Design:
    """What differs between architectures' layers, beyond which weights they have."""

    width: int
    heads: int
    max_positions: int
    activation: str
    eps: float
    dropout: float
    attention_dropout: float
    inner_dropout: float = 0.0
    final_dropout: float = 0.0
    pre_norm: bool = False
    segment_count: int = 1
    key_heads: int | None = None
    head_width: int | None = None
    centres: bool = False
    """Whether a norm without a bias is LayerNorm, and not RMSNorm."""
    rotary: Rotary | None = None
    local_layers: frozenset[int] = frozenset()
    """The layers in which a token sees no further than `window` positions."""
    window: int = 0
    local_rotary: Rotary | None = None
    """For those layers, if it isn't `rotary`."""


def local_layers(config: Any, count: int, by_default: Callable[[int], bool]) -> frozenset[int]:
    """The sliding-window layers in a config's `layer_types`, which is cut to the layers kept."""
    if config.layer_types is None:
        return frozenset(filter(by_default, range(count)))
    kinds = config.layer_types = config.layer_types[:count]
    if len(kinds) < count or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise NlpkitError("The model's layer_types must give each layer full or sliding attention.")
    return frozenset(n for n, kind in enumerate(kinds) if kind == "sliding_attention")
