"""What the torch and paddle backends share: precision, dropout, recomputation and processes."""

import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from nlpkit.core.arrays import Arrays, Values
from nlpkit.core.backend import Backend, Cache, HeadNorms, Heads, Optimizer, Rotary, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.tokens import Array, Tokens
from nlpkit.helpers.mapped import StoredWeight
from nlpkit.plugins.backends.arrays import DeviceArrays, HostArrays
from nlpkit.plugins.backends.attention import Attention, Plan
from nlpkit.plugins.backends.cache import LaneCache
from nlpkit.plugins.backends.cached import CachedAttention
from nlpkit.plugins.backends.host import cpu_flags, has_bf16, reuse_freed_memory
from nlpkit.plugins.backends.optimizer import ClippedAdamW
from nlpkit.plugins.backends.padded import PaddedAttention
from nlpkit.plugins.backends.precision import MixedPrecision
from nlpkit.plugins.backends.rotary import Rotation, ungrouped

if TYPE_CHECKING:
    from nlpkit.plugins.backends.gpu.attention import Spans
    from nlpkit.plugins.backends.kernels.operations import CpuKernels

_DROPOUT_OFFSETS = 1 << 20
MOST_PINNED_BYTES = 1 << 23
"""A copy from pinned memory doesn't wait for the GPU. Larger arrays are weights, which may wait."""


class FrameworkSettings(Settings):
    recompute: bool = Field(
        False,
        description="Activation checkpointing: keep one tensor a layer in training, and compute "
        "the rest again. It saves most of a batch's memory, for about a third more time",
    )
    kernels: bool = Field(
        True, description="On an x86 CPU, predict with nlpkit's kernels, not the framework's"
    )
    replay: bool = Field(
        False,
        description="On a GPU, record the work for each size of batch as a CUDA graph, and replay "
        "it. It has never run on one",
    )


class Adapted(NamedTuple):
    """A weight for `linear`: a frozen one plus `scale * up @ down`.

    With `columns` in place of `up`, the rows of `down` are added to those outputs' own.
    """

    frozen: Tensor
    down: Tensor
    up: Tensor = None
    scale: float = 1.0
    columns: Tensor = None


class FrameworkBackend(Backend):
    """A backend that holds an attention strategy and, on an x86 CPU, nlpkit's kernels.

    The kernels take over attention, linear layers and norms whenever no gradient is recorded.
    """

    Settings: ClassVar[type[Settings]] = FrameworkSettings
    framework: ClassVar[Any]
    """The `torch` or `paddle` module, for the functions that the two spell alike."""
    gpu_advice: ClassVar[str]
    device_arrays: ClassVar[type[DeviceArrays]]

    def __init__(self, device: str = "auto", precision: str = "auto", settings: Any = None) -> None:
        self.settings = settings or self.Settings()
        if device == "gpu" and not self._has_gpu():
            raise NlpkitError(f"No GPU was found. {self.gpu_advice} Or use --device cpu.")
        self.device = device if device != "auto" else "gpu" if self._has_gpu() else "cpu"
        self.precision = precision if precision != "auto" else self._fastest_precision()
        self.training_precision = self.precision
        names = {"fp32": "float32", "int8": "float32", "bf16": "bfloat16", "fp16": "float16"}
        self.dtype = getattr(self.framework, names[self.precision])
        """What the framework's own operations compute in."""
        functional = self.framework.nn.functional
        self._activations: dict[str | None, Callable[[Tensor], Tensor]] = {
            None: lambda x: x,
            "gelu_tanh": partial(functional.gelu, approximate="tanh"),
            **{name: getattr(functional, name) for name in ("gelu", "relu", "silu", "tanh")},
        }
        self._rng: np.random.Generator | None = None
        """The source of dropout. It is None outside training."""
        self._is_recomputable = False
        """Whether this is within `recomputed`."""
        self._dropout_pools: dict[tuple[float, Any], Tensor] = {}
        self._prepared: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self.weights_version = 0
        """It changes whenever the prepared weights are dropped."""
        self._deferred: list[tuple[Tensor, Callable[[Tensor], None], object]] = []
        """The arguments of `deferring_backward` whose gradients are still to come."""
        self._attention = self._choose_attention()
        self._wants_kernels = self._prefers_kernels()
        if self.precision == "int8" and not self._kernels:
            raise NlpkitError(
                "int8 is for predicting on an x86 CPU with AVX2, on Linux, with kernels=true. "
                "Use --precision auto."
            )
        if self.device == "cpu":
            reuse_freed_memory()

    @abstractmethod
    def _has_gpu(self) -> bool: ...

    @abstractmethod
    def _gpu_has_bf16(self) -> bool: ...

    @abstractmethod
    def _seed_gpu(self, seed: int) -> None: ...

    @abstractmethod
    def cast(self, x: Tensor, dtype: Any) -> Tensor: ...

    @abstractmethod
    def _checkpoint(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function(x)`, whose activations are computed again in the backward pass."""

    def _choose_attention(self) -> Attention:
        """The strategy for this device, for when the kernels don't run."""
        return PaddedAttention(self)

    @abstractmethod
    def leaf(self, x: Tensor) -> Tensor:
        """A tensor on the same memory, which has no history and collects a gradient."""

    @abstractmethod
    def drop_gradients(self, leaves: Iterable[Tensor]) -> None: ...

    @abstractmethod
    def copy_all(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Overwrite each target, in its own type, with no gradient."""

    @abstractmethod
    def add_all(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Add to each float32 target, in place."""

    @abstractmethod
    def float32_copies(self, tensors: list[Tensor]) -> list[Tensor]: ...

    @abstractmethod
    def has_flash_attention(self, head_width: int) -> bool:
        """Whether this GPU can now run `flash_attention`, in this precision."""

    @abstractmethod
    def flash_attention(
        self,
        parts: list[Tensor],
        queries: "Spans",
        keys: "Spans",
        scale: float,
        dropout: float,
        is_causal: bool,
    ) -> Tensor:
        """Attention with no mask. The queries, keys and values are [tokens, heads, head width]."""

    @abstractmethod
    def record(self, function: Callable[[], None], pool: Any = None) -> Callable[[], None]:
        """Capture a function's work on the GPU, without doing it, and return its replay.

        The function has run before, so that libraries are warm. It neither uploads nor reads, and
        the caller keeps alive every tensor that it uses. Recordings of one `pool` share their
        temporary memory, so replaying one overwrites what another has left there.
        """

    @abstractmethod
    def recording_pool(self) -> Any:
        """A new pool for `record`. It can't be used again once all its recordings are freed."""

    @abstractmethod
    def openmp(self) -> tuple[str, Callable[[], int]]:
        """A library that links to the framework's OpenMP, and a function that counts threads."""

    @abstractmethod
    def host_view(self, x: Tensor) -> Array:
        """The tensor in float32 and C order. It shares the memory of one that already is."""

    @cached_property
    def arrays(self) -> Arrays:
        return self.device_arrays(self) if self.device == "gpu" else HostArrays(self)

    @cached_property
    def mixed(self) -> MixedPrecision:
        return MixedPrecision(self, self.dtype)

    def host_empty(self, rows: int, columns: int) -> Tensor:
        return self.framework.empty([rows, columns], dtype=self.framework.float32)

    def _fastest_precision(self) -> str:
        if self.device == "gpu":
            return "bf16" if self._gpu_has_bf16() else "fp16"
        return "bf16" if has_bf16() else "fp32"

    def _prefers_kernels(self) -> bool:
        return self.device == "cpu" and self.settings.kernels and "avx2" in cpu_flags()

    @cached_property
    def _kernels(self) -> "CpuKernels | None":
        """Numba is slow to import, so the kernels are loaded when they are first needed."""
        if not self._wants_kernels:
            return None
        from nlpkit.plugins.backends.kernels.operations import load_kernels

        return load_kernels(self)

    def _active_kernels(self) -> "CpuKernels | None":
        is_predicting = self._wants_kernels and not self.framework.is_grad_enabled()
        return self._kernels if is_predicting else None

    def packs_weights(self) -> bool:
        """Whether `linear` now packs its weight, which may then be a `StoredWeight`."""
        return self._active_kernels() is not None

    def __str__(self) -> str:
        """The line that a training run logs."""
        return f"{self.framework.__name__}, on the {self.device}, in {self.training_precision}"

    def describe(self) -> dict[str, Any]:
        paths = ["no padding in linear layers", "fused AdamW"]
        paths += ["pooled dropout masks"] * (self.device == "cpu")
        paths += ["compiled kernels, to predict"] * bool(self._kernels)
        return super().describe() | {"fast_paths": paths, "version": self.framework.__version__}

    def sum_across_processes(self, x: Tensor) -> None:
        with _reporting_lost_processes():
            self.framework.distributed.all_reduce(x)

    def interleave(self, x: Tensor, count: int) -> Tensor:
        # Each process fills its own rows of a table of zeros, so the sum is the whole table.
        rows, width = -(-count // self.world), x.shape[1]
        own = self.concat([x, x.new_zeros([1, width])], 0)[:rows].reshape([rows, 1, width])
        before, after = (
            x.new_zeros([rows, n, width]) for n in (self.rank, self.world - self.rank - 1)
        )
        self.sum_across_processes(table := self.concat([before, own.detach(), after], 1))
        table = self.concat([table[:, : self.rank], own, table[:, self.rank + 1 :]], 1)
        return table.reshape([-1, width])[:count]

    def update(
        self, optimizer: Optimizer, lr: float, tallies: Sequence[Tensor | float]
    ) -> Callable[[], list[float]]:
        if not isinstance(optimizer, ClippedAdamW):
            return super().update(optimizer, lr, tallies)
        outcome = optimizer.start_step(lr, tallies)
        return lambda: outcome()[1:]

    def exchange(self, value: Any) -> list[Any]:
        if self.world == 1:
            return [value]
        values = [None] * self.world
        with _reporting_lost_processes():
            self.framework.distributed.all_gather_object(values, value)
        return values[-self.world :]  # torch fills the list, and Paddle appends to it

    def float32(self, x: Tensor) -> Tensor:
        return self.cast(x, self.framework.float32)

    def lower(self, x: Tensor) -> Tensor:
        return self.cast(x, self.framework.float32 if self._active_kernels() else self.dtype)

    def frozen(self, weight: StoredWeight, dtype: Any) -> Tensor:
        """Read a weight into a tensor, without ever holding all of it in float32."""
        whole, step = (
            self.tensor(np.zeros(1, np.float32)).new_empty(weight.shape, dtype=dtype),
            weight.block_rows,
        )
        for start in range(0, weight.shape[0], step):
            rows = slice(start, min(start + step, weight.shape[0]))
            self.copy_all([whole[rows]], [self.tensor(weight[rows])])
        return whole

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.linear(x, weight, bias, activation)
        x = self.cast(x, self.dtype)
        bias = None if bias is None else self.mixed.lowered(bias)
        if not isinstance(weight, Adapted):
            return self._activations[activation](self._linear(x, self._operand(weight), bias))
        y, narrow = self._two_linears(
            x, self._operand(weight.frozen), bias, self._operand(weight.down)
        )
        if weight.up is None:
            y = self._add_columns(y, weight.columns, narrow)
        else:
            y = self._add_product(y, narrow, self._operand(weight.up), weight.scale)
        return self._activations[activation](y)

    def _two_linears(
        self, x: Tensor, frozen: Tensor, bias: Tensor | None, down: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._linear(x, frozen, bias), self._linear(x, down, None)

    def _operand(self, weight: Tensor) -> Tensor:
        return weight if self.dtype == self.framework.float32 else self.mixed.lowered(weight)

    @abstractmethod
    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With float32 states the weight may be a frozen one in bf16, which is kept only so."""

    @abstractmethod
    def _add_product(self, y: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
        """`y + scale * x @ weight.T`, perhaps in place."""

    @abstractmethod
    def _add_columns(self, y: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        """`y[:, columns] += values`, perhaps in place."""

    def prepared(self, form: str, prepare: Callable[..., Any], *parts: Any) -> Any:
        """`prepare(*parts)`, kept until the optimizer's next step changes the weights.

        The result is dropped when any of the tensors is freed, so it must not refer to them.
        """
        key, ready = (form, *map(id, parts)), self._prepared
        if key not in ready:
            tensors = (part for part in parts if part is not None)
            watchers = [weakref.ref(tensor, lambda _: ready.pop(key, None)) for tensor in tensors]
            ready[key] = watchers, prepare(*parts)
        return ready[key][1]

    def forget_prepared_weights(self) -> None:
        self._prepared.clear()
        self.weights_version += 1

    @contextmanager
    def training(self, seed: int) -> Iterator[None]:
        if self.precision == "int8":
            raise NlpkitError("int8 is for predicting. Train with another --precision.")
        try:
            with self._dropout_from(seed), self.framework.set_grad_enabled(True):
                yield
        finally:
            self._deferred.clear()

    @property
    def is_training(self) -> bool:
        return self._rng is not None

    @contextmanager
    def _dropout_from(self, seed: int, reseeds_gpu: bool = True) -> Iterator[None]:
        outer, self._rng = self._rng, np.random.default_rng(seed)
        if self.device == "gpu" and reseeds_gpu:
            self._seed_gpu(seed)
        try:
            yield
        finally:
            self._rng = outer

    def cache_gradient(self, encode: Callable[[Any], Tensor], batch: Any) -> Tensor:
        if (seed := self.draw_seed()) is None:
            return encode(batch)
        # Gradients stay on, or the CPU kernels would take over, and they apply no dropout.
        earlier = len(self._deferred)
        with self._dropout_from(seed):
            result = self.float32(encode(batch))
        del self._deferred[earlier:]

        def encode_again(gradient: Tensor) -> None:
            with self._dropout_from(seed):
                (self.float32(encode(batch)) * gradient).sum().backward()

        return self.deferring_backward(result, encode_again)

    def deferring_backward(
        self, x: Tensor, pass_back: Callable[[Tensor], None], owner: object = None
    ) -> Tensor:
        """`x`, cut from its history. `backward` gives its gradient to `pass_back`."""
        self._deferred.append((leaf := self.leaf(x), pass_back, owner))
        return leaf

    def awaits_backward(self, owner: object) -> bool:
        return any(own is owner for *_, own in self._deferred)

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        self.mixed.collect()
        while self._deferred:
            leaf, pass_back, _ = self._deferred.pop()
            if leaf.grad is not None:
                pass_back(leaf.grad.detach())
                self.mixed.collect()

    def draw_seed(self) -> int | None:
        return None if self._rng is None else int(self._rng.integers(2**31))

    def inference(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self.framework.set_grad_enabled(False)
        return context

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if self._rng is None or not rate:
            return x
        if self.device == "gpu":
            return self.framework.nn.functional.dropout(x, rate)
        # On a CPU, drawing a mask costs far more than applying it, so take a slice of a stored one.
        size = math.prod(x.shape)
        pool = self._dropout_pools.get((rate, x.dtype))
        if pool is None or pool.shape[0] < size + _DROPOUT_OFFSETS:
            draws = np.random.default_rng(0).random(size * 5 // 4 + _DROPOUT_OFFSETS, np.float32)
            pool = self.cast(self.tensor((draws >= rate) / np.float32(1 - rate)), x.dtype)
            self._dropout_pools[rate, x.dtype] = pool
        offset = int(self._rng.integers(_DROPOUT_OFFSETS))
        return x * pool[offset : offset + size].reshape(x.shape)

    def layers(self, layers: Sequence[Callable[..., Tensor]], x: Tensor, *plans: Any) -> Tensor:
        if self._rng is None or not self.settings.recompute:
            return super().layers(layers, x, *plans)

        for layer in layers:
            x = self.recomputed(partial(_with_plans, layer, plans), x)
        return x

    def recomputed(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if (seed := self.draw_seed()) is None:
            return function(x)

        def seeded(x: Tensor) -> Tensor:
            outer, self._is_recomputable = self._is_recomputable, True
            try:  # Both passes must drop the same units. On a GPU, the framework sees to that.
                with self._dropout_from(seed, reseeds_gpu=False):
                    return function(x)
            finally:
                self._is_recomputable = outer

        return self._checkpoint(seeded, x)

    def cache(self, rows: int) -> Cache:
        return self._active_attention(True).cache(rows)

    def plan_attention(self, tokens: Tokens, heads: Heads, cache: Cache | None = None) -> Plan:
        strategy = self._attention_for(cache)
        return Plan(strategy, strategy.plan(tokens, heads, cache), heads)

    def attention(self, qkv: Tensor, plan: Plan, layer: int, dropout: float = 0.0) -> Tensor:
        if plan.heads.keys < plan.heads.count and not plan.strategy.groups_heads:
            qkv = ungrouped(self, qkv, plan.heads)
        return plan.strategy.attend(qkv, plan.layout, layer, dropout if self._rng else 0.0)

    def plan_rotation(self, positions: Values, rotary: Rotary) -> Rotation:
        return Rotation(self, positions, rotary)

    def rotate(self, qkv: Tensor, plan: Rotation, heads: Heads, norms: HeadNorms | None) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.rotate(qkv, plan, heads, norms)
        return plan.apply(qkv, heads, norms)

    def turn(self, x: Tensor, heads: int, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        """Rotate the pairs in the first `heads` of [tokens, all heads, head width]."""
        x, others = x.split([heads, x.shape[1] - heads], 1)
        if interleaved:
            partners = x.reshape([x.shape[0], -1, 2]).flip([2]).reshape(x.shape)
        else:
            partners = x.roll(x.shape[2] // 2, 2)
        return self.concat([x * cos + partners * sin, others], 1)

    def gated(self, x: Tensor, activation: str) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.gated(x, activation)
        activated, gate = x.chunk(2, 1)
        return self.gate(activated, activation, gate)

    def gate(self, x: Tensor, activation: str, factors: Tensor) -> Tensor:
        """`activation(x) * factors`. Given both, a backend needn't keep the activation."""
        return self._activations[activation](x) * factors

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return kernels.gated(a, None, b) if (kernels := self._active_kernels()) else a * b

    def step_layers(
        self, layers: Sequence[Callable[..., Tensor]], x: Tensor, *plans: Any
    ) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.repeat_layers(layers, x, plans)
        return self.layers(layers, x, *plans)

    def plan_cross_attention(
        self, lengths: Array, memory_lengths: Array | None, heads: Heads, cache: Cache | None = None
    ) -> Plan:
        strategy = self._attention_for(cache)
        return Plan(strategy, strategy.plan_cross(lengths, memory_lengths, heads, cache), heads)

    def cross_attention(
        self, queries: Tensor, memory: Tensor | None, plan: Plan, layer: int, dropout: float = 0.0
    ) -> Tensor:
        rate = dropout if self._rng else 0.0
        return plan.strategy.attend_cross(queries, memory, plan.layout, layer, rate)

    def _attention_for(self, cache: Cache | None) -> Attention:
        """A cache that was made outside `inference` holds tensors, which the kernels can't use."""
        if type(cache) is LaneCache:
            return CachedAttention(self)
        return self._active_attention(cache is not None)

    def _active_attention(self, caches: bool) -> Attention:
        if kernels := self._active_kernels():
            return kernels.attention
        return CachedAttention(self) if caches else self._attention

    def _indices(self, rows: Array | Tensor) -> Tensor:
        return self.tensor(rows) if isinstance(rows, np.ndarray) else rows

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.framework.concat(list(parts), axis)

    def split(self, x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        return list(x.split(list(sizes)))

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def sum(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.sum(axis)

    def max(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.amax(axis)

    def argmax(self, x: Tensor) -> Tensor:
        return x.argmax(-1)

    def top_k(self, x: Tensor, k: int) -> tuple[Array, Array]:
        if (kernels := self._active_kernels()) and k <= kernels.most_top_k:
            return kernels.top_k(x, k)
        values, columns = x.topk(k)
        return self.numpy(values), self.numpy(columns)


def _with_plans(layer: Callable[..., Tensor], plans: Sequence[Any], x: Tensor) -> Tensor:
    return layer(x, *plans)


@contextmanager
def _reporting_lost_processes() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        raise NlpkitError(
            "Another process of this run has stopped. See its messages, then run the same "
            "command again to resume."
        ) from error
