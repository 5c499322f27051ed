"""The interface of an attention strategy. A backend holds one, and hands all attention to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nlpkit.core.backend import Cache, Heads, Tensor
from nlpkit.core.tokens import Array, Tokens

HIDDEN = -30000.0
"""A mask's value, which fits in fp16. Fused kernels may give NaN for a block of minus infinity."""


class Attending(ABC):
    """Computes attention from a layout: whatever was worked out once for all of a batch's layers.

    Each method serves the `Backend` method of a like name. Outside training, `dropout` is always 0.
    """

    groups_heads = False
    """Whether it takes fewer heads of keys than of queries. Otherwise it is given copies."""

    @abstractmethod
    def attend(self, qkv: Tensor, layout: Any, layer: int, dropout: float) -> Tensor: ...

    @abstractmethod
    def attend_cross(
        self, queries: Tensor, memory: Tensor | None, layout: Any, layer: int, dropout: float
    ) -> Tensor: ...


class Attention(Attending):
    """A strategy that also plans a batch's layout from its tokens, and may keep a cache."""

    def cache(self, rows: int) -> Cache:
        raise NotImplementedError("This strategy keeps no cache.")

    @abstractmethod
    def plan(self, tokens: Tokens, heads: Heads, cache: Any) -> Any: ...

    @abstractmethod
    def plan_cross(
        self, lengths: Array, memory_lengths: Array | None, heads: Heads, cache: Any
    ) -> Any: ...


class Plan(NamedTuple):
    """A batch's layout, with the strategy that made it and can read it."""

    strategy: Attending
    layout: Any
    heads: Heads


def offset_buckets(
    bucket: Callable[[Array], Array], queries: Array, keys: Array
) -> tuple[int, Array]:
    """The least offset from a query's position to a key's, and each offset's bucket from there."""
    least = int(keys.min() - queries.max())
    return least, bucket(np.arange(least, keys.max() - queries.min() + 1))
