"""What the torch and paddle backends share: precision, dropout, recomputation, processes."""

import math
import pickle
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.attention import PlannedAttention
from nlpkit.plugins.backends.host import reuse_freed_memory

_DROPOUT_OFFSETS = 1 << 20


class EagerSettings(Settings):
    recompute: bool = Field(
        False,
        description="Activation checkpointing: keep one tensor a layer in training, and compute "
        "the rest again. It saves most of a batch's memory, for about a third more time",
    )


class EagerBackend(PlannedAttention):
    Settings: ClassVar[type[Settings]] = EagerSettings
    gpu_advice: ClassVar[str]
    _dtypes: ClassVar[dict[str, Any]]

    def __init__(self, device: str = "auto", precision: str = "auto", settings: Any = None) -> None:
        self.settings = settings or self.Settings()
        if device == "gpu" and not self._has_gpu():
            raise NlpkitError(f"No GPU was found. {self.gpu_advice} Or use --device cpu.")
        self.device = device if device != "auto" else "gpu" if self._has_gpu() else "cpu"
        self.precision = precision if precision != "auto" else self._fastest_precision()
        self._dtype = self._dtypes[self._float_precision()]
        self._rng: np.random.Generator | None = None
        self._dropout_pools: dict[tuple[float, Any], Tensor] = {}
        self._ready: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._cached: list[tuple[Tensor, int, Callable[[], Tensor]]] = []
        """Results of `cache_gradient` that await their gradients, with how each was made."""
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
    def _recomputed(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor: ...

    @abstractmethod
    def _sum_across(self, x: Tensor) -> None: ...

    def _float_precision(self) -> str:
        """What the framework's own operations compute in."""
        return "fp32" if self.precision == "int8" else self.precision

    def sum_across_processes(self, tensors: Sequence[Tensor]) -> None:
        try:
            for tensor in tensors:
                self._sum_across(tensor)
        except (RuntimeError, OSError, ValueError) as error:
            raise NlpkitError(
                "Another process of this run has stopped. See its messages, then run the same "
                "command again to resume."
            ) from error

    def exchange(self, value: Any) -> list[Any]:
        if self.world == 1:
            return [value]
        # Each process fills its own stretch of one buffer, so the sum holds them all.
        data = pickle.dumps(value)
        words = np.frombuffer(data + bytes(-len(data) % 4), np.int32)
        sizes = self.tensor((np.arange(self.world) == self.rank) * len(words))
        self.sum_across_processes([sizes])
        bounds = np.concatenate([[0], np.cumsum(self.numpy(sizes))])
        buffer = np.zeros(bounds[-1], np.int32)
        buffer[bounds[self.rank] : bounds[self.rank + 1]] = words
        shared = self.tensor(buffer)
        self.sum_across_processes([shared])
        return [pickle.loads(part.data) for part in np.split(self.numpy(shared), bounds[1:-1])]

    def float32(self, x: Tensor) -> Tensor:
        return self._cast(x, self._dtypes["fp32"])

    def lower(self, x: Tensor) -> Tensor:
        return self._cast(x, self._dtype)

    def _lower_weight(self, weight: Tensor) -> Tensor:
        if self._rng is not None or weight.dtype == self._dtype:
            return self.lower(weight)
        return self._prepared("lowered", self.lower, weight)

    def _prepared(self, form: str, prepare: Callable[..., Any], *parts: Any) -> Any:
        """Between optimizer steps weights don't change, so each is made ready once.

        The entry goes when any of the tensors does, so `prepare` must keep none of them.
        """
        key, ready = (form, *map(id, parts)), self._ready
        if key not in ready:
            tensors = (part for part in parts if part is not None)
            watchers = [weakref.ref(tensor, lambda _: ready.pop(key, None)) for tensor in tensors]
            ready[key] = watchers, prepare(*parts)
        return ready[key][1]

    def forget_prepared_weights(self) -> None:
        self._ready.clear()

    @contextmanager
    def training(self, seed: int) -> Iterator[None]:
        if self.precision == "int8":
            raise NlpkitError("int8 is for predicting. Train with another --precision.")
        try:
            with self._dropout_from(seed), self._gradients(True):
                yield
        finally:
            self._cached.clear()

    @contextmanager
    def _dropout_from(self, seed: int) -> Iterator[None]:
        outer, self._rng = self._rng, np.random.default_rng(seed)
        if self.device == "gpu":
            self._seed_gpu(seed)
        try:
            yield
        finally:
            self._rng = outer

    def cache_gradient(self, encode: Callable[[Any], Tensor], batch: Any) -> Tensor:
        if (seed := self.draw_seed()) is None:
            return encode(batch)
        # Gradients stay on, as predicting takes other kernels, which apply no dropout.
        with self._dropout_from(seed):
            result = self.parameter(self.numpy(encode(batch)))
        self._cached.append((result, seed, partial(encode, batch)))
        return result

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        while self._cached:
            result, seed, encode = self._cached.pop()
            if result.grad is not None:
                with self._dropout_from(seed):
                    (self.float32(encode()) * result.grad.detach()).sum().backward()

    def draw_seed(self) -> int | None:
        return None if self._rng is None else int(self._rng.integers(2**31))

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

    def layers(self, layers: Sequence[Callable[..., Tensor]], x: Tensor, *plans: Any) -> Tensor:
        if self._rng is None or not self.settings.recompute:
            return super().layers(layers, x, *plans)

        def seeded(layer: Callable[..., Tensor], seed: int | None, x: Tensor) -> Tensor:
            """Both passes through a layer must drop the same units."""
            outer, self._rng = self._rng, np.random.default_rng(seed)
            try:
                return layer(x, *plans)
            finally:
                self._rng = outer

        for layer in layers:
            x = self._recomputed(partial(seeded, layer, self.draw_seed()), x)
        return x

    def argmax(self, x: Tensor) -> Tensor:
        return x.argmax(-1)

    def _indices(self, rows: Array | Tensor) -> Tensor:
        return self.tensor(rows) if isinstance(rows, np.ndarray) else rows

    def top_k(self, x: Tensor, k: int) -> tuple[Array, Array]:
        rows, width = x.shape
        block = _block_size(width) if self.device == "cpu" else 0
        if 0 < 8 * k * block <= width:
            # Maxima vectorise and selection doesn't, so select among the best blocks only.
            blocks = x.reshape([-1, block])
            chosen = np.sort(self.numpy(self.max(blocks).reshape([rows, -1]).topk(k)[1]))
            best = self.take(blocks, chosen + np.arange(rows)[:, None] * (width // block))
            values, places = map(self.numpy, best.reshape([rows, -1]).topk(k))
            return values, np.take_along_axis(chosen, places // block, 1) * block + places % block
        values, columns = x.topk(k)
        return self.numpy(values), self.numpy(columns)


@cache
def _block_size(width: int) -> int:
    return next((size for size in range(160, 15, -1) if width % size == 0), 0)
