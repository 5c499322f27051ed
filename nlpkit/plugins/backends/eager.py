"""What the torch and paddle backends share: attention over packed tokens, dropout, precision."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array, Tokens, grid
from nlpkit.plugins.backends.cache import BlockCache
from nlpkit.plugins.backends.host import reuse_freed_memory

_DROPOUT_OFFSETS = 1 << 20


@dataclass(frozen=True)
class AttentionPlan:
    heads: int
    padded: Array
    """[rows, longest]: the token in each cell of the padded batch."""
    packed: Array
    """[tokens]: each token's cell."""
    mask: Tensor
    """Added to the scores: [rows, 1 or heads, longest, keys]."""
    cache: BlockCache | None
    cache_cells: Array | None


class EagerBackend(Backend):
    gpu_advice: ClassVar[str]
    _dtypes: ClassVar[dict[str, Any]]

    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        if device == "gpu" and not self._has_gpu():
            raise NlpkitError(f"No GPU was found. {self.gpu_advice} Or use --device cpu.")
        self.device = device if device != "auto" else "gpu" if self._has_gpu() else "cpu"
        self.precision = precision if precision != "auto" else self._fastest_precision()
        self._dtype = self._dtypes[self.precision]
        self._rng: np.random.Generator | None = None
        self._dropout_pools: dict[tuple[float, Any], Tensor] = {}
        self._lowered: dict[int, tuple[Tensor, Tensor]] = {}
        if self.device == "cpu":
            reuse_freed_memory()

    @abstractmethod
    def _has_gpu(self) -> bool: ...

    @abstractmethod
    def _fastest_precision(self) -> str: ...

    @abstractmethod
    def _cast(self, x: Tensor, dtype: Any) -> Tensor: ...

    @abstractmethod
    def _gradients(self, enabled: bool) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _seed_gpu(self, seed: int) -> None: ...

    @abstractmethod
    def _native_dropout(self, x: Tensor, rate: float) -> Tensor: ...

    @abstractmethod
    def _split_heads(self, qkv: Tensor, plan: AttentionPlan) -> tuple[Tensor, Tensor, Tensor]:
        """[tokens, 3 * width] → three of [rows, heads, longest, head width]."""

    @abstractmethod
    def _merge_heads(self, x: Tensor, plan: AttentionPlan) -> Tensor:
        """[rows, heads, longest, head width] → [tokens, width]."""

    def float32(self, x: Tensor) -> Tensor:
        return self._cast(x, self._dtypes["fp32"])

    def _lower(self, x: Tensor) -> Tensor:
        return self._cast(x, self._dtype)

    def _lower_weight(self, weight: Tensor) -> Tensor:
        """Between training steps weights don't change, so each is cast once."""
        if self._rng is not None or weight.dtype == self._dtype:
            return self._lower(weight)
        if id(weight) not in self._lowered:
            self._lowered[id(weight)] = weight, self._lower(weight)
        return self._lowered[id(weight)][1]

    @contextmanager
    def training(self, seed: int) -> Iterator[None]:
        self._lowered.clear()
        self._rng = np.random.default_rng(seed)
        if self.device == "gpu":
            self._seed_gpu(seed)
        try:
            with self._gradients(True):
                yield
        finally:
            self._rng = None

    def inference(self) -> AbstractContextManager[None]:
        return self._gradients(False)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if self._rng is None or not rate:
            return x
        if self.device == "gpu":
            return self._native_dropout(x, rate)
        # On a CPU, drawing a mask costs far more than applying it. Use a random window on one pool.
        size = math.prod(x.shape)
        pool = self._dropout_pools.get((rate, x.dtype))
        if pool is None or pool.shape[0] < size + _DROPOUT_OFFSETS:
            draws = np.random.default_rng(0).random(size * 5 // 4 + _DROPOUT_OFFSETS, np.float32)
            pool = self._cast(self.tensor((draws >= rate) / np.float32(1 - rate)), x.dtype)
            self._dropout_pools[rate, x.dtype] = pool
        offset = int(self._rng.integers(_DROPOUT_OFFSETS))
        return x * pool[offset : offset + size].reshape(x.shape)

    def cache(self, rows: int) -> Cache:
        return BlockCache(self, rows)

    def plan_attention(
        self, tokens: Tokens, heads: int, cache: Cache | None = None
    ) -> AttentionPlan:
        assert cache is None or isinstance(cache, BlockCache)
        padded, real = grid(tokens.starts, tokens.lengths)
        rows, longest = padded.shape
        sees, cells = tokens.visibility(), None
        if cache is not None:
            slots = cache.reserve(longest)[:, None, :]
            kept = np.arange(cache.capacity) < cache.lengths[:, None, None]
            among_new, sees = sees, kept.repeat(longest, axis=1)
            np.put_along_axis(sees, slots, among_new, axis=2)
            lanes = np.arange(rows * heads).reshape(rows, heads, 1)
            cells = (lanes * cache.capacity + slots).ravel()
        mask = np.where(sees[:, None], np.float32(0), np.float32(-np.inf))
        return AttentionPlan(
            heads, padded, np.flatnonzero(real), self._mask(mask, heads), cache, cells
        )

    def _mask(self, mask: Array, heads: int) -> Tensor:
        return self._lower(self.tensor(mask))

    def attention(
        self, qkv: Tensor, plan: AttentionPlan, layer: int, dropout: float = 0.0
    ) -> Tensor:
        queries, keys, values = self._split_heads(qkv, plan)
        if plan.cache is not None and plan.cache_cells is not None:
            keys = plan.cache.write((layer, "keys"), keys, plan.cache_cells)
            values = plan.cache.write((layer, "values"), values, plan.cache_cells)
        return self._merge_heads(self._attend(queries, keys, values, plan.mask, dropout), plan)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, dropout: float
    ) -> Tensor:
        scores = self.matmul(queries * queries.shape[-1] ** -0.5, keys, transpose_b=True)
        return self.matmul(self.dropout(self.softmax(scores + mask), dropout), values)
