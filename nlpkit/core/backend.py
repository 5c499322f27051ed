"""The Backend interface: tensors, operations, gradients and the optimizer step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from nlpkit.core.tokens import Array, Tokens

Tensor: TypeAlias = Any
"""The framework's own tensor. Portable code uses only `shape`, `reshape` and arithmetic on it."""


class Cache(ABC):
    """Every layer's keys and values for some rows, written by position."""

    lengths: Array
    """Tokens kept per row. A forward pass writes after them; raise this to keep what it wrote."""

    @abstractmethod
    def select(self, rows: Array) -> None:
        """Keep these rows, in this order. A row may repeat."""


class Optimizer(ABC):
    """AdamW with gradient clipping."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradients to those gathered since the last step."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Update the parameters, clear the gradients, and return their norm before clipping."""


class Backend(ABC):
    """Parameters are float32. `linear`, `matmul` and `attention` compute in `precision`."""

    device: str
    precision: str

    @abstractmethod
    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        """Resolve "auto", and raise NlpkitError for what this machine can't do."""

    @abstractmethod
    def tensor(self, array: Array) -> Tensor: ...

    @abstractmethod
    def parameter(self, array: Array) -> Tensor: ...

    @abstractmethod
    def numpy(self, x: Tensor) -> Array:
        """A copy on the host."""

    @abstractmethod
    def float32(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def training(self, seed: int) -> AbstractContextManager[None]:
        """Record gradients and apply dropout, drawn from `seed`."""

    @abstractmethod
    def inference(self) -> AbstractContextManager[None]:
        """Record no gradients."""

    @abstractmethod
    def optimizer(self, groups: Sequence[tuple[list[Tensor], float]], clip: float) -> Optimizer:
        """`groups` pairs parameters with their weight decay. A `clip` of 0 never clips."""

    @abstractmethod
    def take(self, table: Tensor, rows: Array) -> Tensor:
        """`table[rows]` of a matrix, for `rows` of any shape."""

    @abstractmethod
    def put(self, table: Tensor, rows: Array, values: Tensor, add: bool = False) -> Tensor:
        """Set `table[rows]` to `values`, or add them. It may work in place; no gradients."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...

    @abstractmethod
    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        """[tokens, in] by [out, in], then gelu, gelu_tanh, relu, silu or tanh."""

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor: ...

    @abstractmethod
    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        """Normalise `x + residual`, in float32."""

    @abstractmethod
    def dropout(self, x: Tensor, rate: float) -> Tensor: ...

    @abstractmethod
    def cache(self, rows: int) -> Cache: ...

    @abstractmethod
    def plan_attention(self, tokens: Tokens, heads: int, cache: Cache | None = None) -> Any:
        """Work out once what every layer's `attention` needs for this batch."""

    @abstractmethod
    def attention(self, qkv: Tensor, plan: Any, layer: int, dropout: float = 0.0) -> Tensor:
        """Scaled dot-product self-attention: [tokens, 3 * width] → [tokens, width]."""

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Over the last axis."""

    @abstractmethod
    def log_softmax(self, x: Tensor) -> Tensor:
        """Over the rows of a matrix, in float32."""

    @abstractmethod
    def cross_entropy(self, logits: Tensor, labels: Array) -> Tensor:
        """One float32 loss per row."""

    @abstractmethod
    def log(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sum(self, x: Tensor, axis: int = -1) -> Tensor: ...

    @abstractmethod
    def max(self, x: Tensor, axis: int = -1) -> Tensor: ...

    @abstractmethod
    def top_k(self, x: Tensor, k: int) -> tuple[Array, Array]:
        """Each row's k largest values, in falling order, and their columns, on the host."""
