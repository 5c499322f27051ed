"""On an x86 CPU, both backends predict through nlpkit's kernels, in the framework's memory."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Cache, Heads, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.backends.eager import EagerBackend, EagerSettings
from nlpkit.plugins.backends.kernels import plans, scores
from nlpkit.plugins.backends.kernels.launching import use_threads_of
from nlpkit.plugins.backends.kernels.linear import Linear
from nlpkit.plugins.backends.kernels.norm import Norm
from nlpkit.plugins.backends.kernels.vectors import supports

_NO_MEMORY = np.empty((0, 0), np.float32)


class CompiledSettings(EagerSettings):
    kernels: bool = Field(
        True, description="On an x86 CPU, predict with nlpkit's kernels, not the framework's"
    )


class CompiledBackend(EagerBackend):
    Settings: ClassVar[type[Settings]] = CompiledSettings

    def __init__(self, device: str = "auto", precision: str = "auto", settings: Any = None) -> None:
        super().__init__(device, precision, settings)
        self._has_kernels = False
        if self.device == "cpu" and self.settings.kernels and self._gains_from_kernels():
            with suppress(AttributeError, OSError):  # a build without GNU OpenMP's interface
                use_threads_of(*self._openmp())
                self._has_kernels = True
        self._attends_in_bf16 = self.precision != "fp32" and supports("bf16")
        if self.precision == "int8" and not self._has_kernels:
            raise NlpkitError(
                "int8 is for predicting on a CPU with VNNI, on Linux, with kernels=true. "
                "Use --precision auto."
            )

    def _gains_from_kernels(self) -> bool:
        return supports(self.precision)

    @abstractmethod
    def _openmp(self) -> tuple[str, Callable[[], int]]:
        """A library that links to the framework's, and what counts its threads."""

    @abstractmethod
    def _records_gradients(self) -> bool: ...

    @abstractmethod
    def _view(self, x: Tensor) -> Array:
        """In float32 and C order, and never a copy of what `_empty` gives."""

    @abstractmethod
    def _empty(self, rows: int, columns: int) -> Tensor: ...

    @abstractmethod
    def _own_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor: ...

    @abstractmethod
    def _own_layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor: ...

    @abstractmethod
    def _own_log_softmax(self, x: Tensor) -> Tensor: ...

    @property
    def _uses_kernels(self) -> bool:
        return self._has_kernels and not self._records_gradients()

    def describe(self) -> dict[str, Any]:
        paths = ["no padding in linear layers", "fused AdamW"]
        paths += ["pooled dropout masks"] * (self.device == "cpu")
        paths += ["compiled kernels, to predict"] * self._has_kernels
        return super().describe() | {"fast_paths": paths}

    def lower(self, x: Tensor) -> Tensor:
        return self.float32(x) if self._uses_kernels else super().lower(x)

    def _made(self, kind: Callable[..., Any], weight: Tensor, bias: Tensor | None) -> Any:
        def make(*parts: Tensor | None) -> Any:
            return kind(*(None if part is None else self._view(part) for part in parts))

        return self._prepared("kernel", make, weight, bias)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        if self._uses_kernels:
            return self._fused_linear(x, weight, bias, activation, None)
        return self._own_linear(x, weight, bias, activation)

    def add_linear(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, dropout: float
    ) -> Tensor:
        if self._uses_kernels:
            return self._fused_linear(x, weight, bias, None, self._view(residual))
        return super().add_linear(residual, x, weight, bias, dropout)

    def _fused_linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None,
        residual: Array | None,
    ) -> Tensor:
        linear = self._made(partial(Linear, precision=self.precision), weight, bias)
        rows = self._view(x)
        out = self._empty(len(rows), linear.outputs)
        linear(self._view(out), rows, activation, residual)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if not self._uses_kernels:
            return self._own_layer_norm(x, weight, bias, eps)
        norm, rows = self._made(Norm, weight, bias), self._view(x)
        out = self._empty(*rows.shape)
        norm(self._view(out), rows, eps)
        return out

    def log_softmax(self, x: Tensor) -> Tensor:
        if not self._uses_kernels:
            return self._own_log_softmax(x)
        out = self._empty(*x.shape)
        scores.log_softmax(self._view(out), self._view(x))
        return out

    def top_k(self, x: Tensor, k: int) -> tuple[Array, Array]:
        if self._uses_kernels and k <= scores.MOST_KEPT:
            return scores.top_k(self._view(x), k)
        return super().top_k(x, k)

    def cache(self, rows: int) -> Cache:
        return plans.KernelCache(self, rows) if self._uses_kernels else super().cache(rows)

    def plan_attention(self, tokens: Tokens, heads: Heads, cache: Any = None) -> Any:
        if self._uses_kernels:
            return plans.plan_attention(self, tokens, heads, cache)
        return super().plan_attention(tokens, heads, cache)

    def attention(self, qkv: Tensor, plan: Any, layer: int, dropout: float = 0.0) -> Tensor:
        if not isinstance(plan, plans.Plan):
            return super().attention(qkv, plan, layer, dropout)
        rows = self._view(qkv)
        return self._fused_attention(plan, layer, rows, rows, rows.shape[1] // 3)

    def plan_cross_attention(
        self, lengths: Array, memory_lengths: Array | None, heads: Heads, cache: Any = None
    ) -> Any:
        if self._uses_kernels:
            return plans.plan_cross_attention(lengths, memory_lengths, heads, cache)
        return super().plan_cross_attention(lengths, memory_lengths, heads, cache)

    def cross_attention(
        self, queries: Tensor, memory: Tensor | None, plan: Any, layer: int, dropout: float = 0.0
    ) -> Tensor:
        if not isinstance(plan, plans.Plan):
            return super().cross_attention(queries, memory, plan, layer, dropout)
        seen = _NO_MEMORY if memory is None else self._view(memory)
        return self._fused_attention(plan, layer, self._view(queries), seen, queries.shape[1])

    def _fused_attention(
        self, plan: plans.Plan, layer: int, queries: Array, memory: Array, width: int
    ) -> Tensor:
        out = self._empty(len(queries), width)
        plan.attend(self._attends_in_bf16, layer, self._view(out), queries, memory)
        return out
