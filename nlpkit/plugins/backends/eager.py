"""What the torch and paddle backends share: attention over packed tokens, dropout, precision."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array, Tokens, grid
from nlpkit.plugins.backends.cache import BlockCache
from nlpkit.plugins.backends.host import reuse_freed_memory

_DROPOUT_OFFSETS = 1 << 20
_CELLS_WORTH_A_GROUP = {"cpu": 8_000, "gpu": 1_000_000}


@dataclass(frozen=True)
class PaddedRows:
    """Neighbouring rows of like length, padded for attention alone."""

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
        self._ready: dict[int, tuple[Tensor, Tensor]] = {}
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
    def _split(self, x: Tensor, sizes: list[int]) -> list[Tensor]: ...

    @abstractmethod
    def _split_heads(self, qkv: Tensor, group: PaddedRows) -> tuple[Tensor, Tensor, Tensor]:
        """[tokens, 3 * width] → three of [rows, heads, longest, head width]."""

    @abstractmethod
    def _merge_heads(self, x: Tensor, group: PaddedRows) -> Tensor:
        """[rows, heads, longest, head width] → [tokens, width]."""

    def float32(self, x: Tensor) -> Tensor:
        return self._cast(x, self._dtypes["fp32"])

    def _lower(self, x: Tensor) -> Tensor:
        return self._cast(x, self._dtype)

    def _lower_weight(self, weight: Tensor) -> Tensor:
        if self._rng is not None or weight.dtype == self._dtype:
            return self._lower(weight)
        return self._prepared(weight, lambda: self._lower(weight))

    def _prepared(self, weight: Tensor, prepare: Callable[[], Tensor]) -> Tensor:
        """Between training steps weights don't change, so each is made ready once."""
        if id(weight) not in self._ready:
            self._ready[id(weight)] = weight, prepare()
        return self._ready[id(weight)][1]

    @contextmanager
    def training(self, seed: int) -> Iterator[None]:
        self._ready.clear()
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
    ) -> list[PaddedRows]:
        if cache is not None:
            assert isinstance(cache, BlockCache)
            return [self._pad(tokens, heads, cache)]
        bounds = _like_lengths(tokens.lengths.tolist(), _CELLS_WORTH_A_GROUP[self.device])
        return [self._pad(tokens.rows(*pair), heads, None) for pair in pairwise(bounds)]

    def _pad(self, tokens: Tokens, heads: int, cache: BlockCache | None) -> PaddedRows:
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
        mask = self._mask(np.where(sees[:, None], np.float32(0), np.float32(-np.inf)), heads)
        return PaddedRows(heads, padded, np.flatnonzero(real), mask, cache, cells)

    def _mask(self, mask: Array, heads: int) -> Tensor:
        return self._lower(self.tensor(mask))

    def attention(
        self, qkv: Tensor, plan: list[PaddedRows], layer: int, dropout: float = 0.0
    ) -> Tensor:
        parts = self._split(qkv, [len(group.packed) for group in plan]) if plan[1:] else [qkv]
        outputs = []
        for part, group in zip(parts, plan, strict=True):
            queries, keys, values = self._split_heads(part, group)
            if group.cache is not None and group.cache_cells is not None:
                keys = group.cache.write((layer, "keys"), keys, group.cache_cells)
                values = group.cache.write((layer, "values"), values, group.cache_cells)
            attended = self._attend(queries, keys, values, group.mask, dropout)
            outputs.append(self._merge_heads(attended, group))
        return self.concat(outputs, axis=0) if outputs[1:] else outputs[0]

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, dropout: float
    ) -> Tensor:
        scores = self.matmul(queries * queries.shape[-1] ** -0.5, keys, transpose_b=True)
        return self.matmul(self.dropout(self.softmax(scores + mask), dropout), values)


def _like_lengths(lengths: list[int], tolerance: int) -> list[int]:
    """Bounds of runs of rows, each of which wastes at most `tolerance` scores on padding."""
    bounds, longest, needed = [0], 0, 0
    for row, length in enumerate(lengths):
        longest, needed = max(longest, length), needed + length**2
        if (row + 1 - bounds[-1]) * longest**2 - needed > tolerance:
            bounds.append(row)
            longest, needed = length, length**2
    return [*bounds, len(lengths)]
