"""The Backend interface: tensors, operations, gradients and the optimizer step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from nlpkit.core import settings
from nlpkit.core.arrays import Arrays, Values
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array, Tokens

Tensor: TypeAlias = Any
"""The framework's own tensor. Portable code uses only `shape`, `reshape` and arithmetic on it."""


@dataclass(frozen=True)
class Heads:
    count: int
    scale: float
    bias: Tensor | None = None
    """A relative position bias, [buckets, heads], which is added to the scores."""
    bucket: Callable[[Array], Array] | None = None
    """Maps a key's position minus the query's to a row of `bias`."""
    key_count: int | None = None
    """The heads of the keys and of the values, if each serves a group of the queries' heads."""
    window: int | None = None
    """The greatest distance, in positions, at which a token is seen."""

    @property
    def keys(self) -> int:
        return self.key_count or self.count

    def within_window(self, queries: Values, keys: Values) -> Values:
        """Whether these positions are near enough. The two arrays are broadcast."""
        return (keys >= queries - self.window) & (keys <= queries + self.window)


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotary positions: each pair of a head's features turns by its frequency at each position."""

    frequencies: Array
    gain: float = 1.0
    """It multiplies the turned queries and keys."""
    interleaved: bool = False
    """Whether a pair is two neighbours, and not one feature from each half of the head."""


class HeadNorms(NamedTuple):
    """The weights of RMSNorms over each head of the queries and of the keys."""

    queries: Tensor
    keys: Tensor
    eps: float


class Cache(ABC):
    """Every layer's keys and values for some rows, written by position."""

    lengths: Array
    """Each row's cached tokens. A forward pass writes after them; add to this to keep its work."""

    @abstractmethod
    def select(self, rows: Array) -> None:
        """Keep these rows, in this order. A row may repeat."""


class Optimizer(ABC):
    """AdamW with gradient clipping."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradients to those accumulated since the last step."""

    @abstractmethod
    def clear(self) -> None:
        """Discard the accumulated gradients."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Update the parameters, clear the gradients, and return their norm before clipping.

        The gradients of every process are summed first.
        """

    @abstractmethod
    def state(self) -> dict[str, Array]: ...

    @abstractmethod
    def restore(self, state: dict[str, Array]) -> None: ...


class Backend(ABC):
    """Parameters are float32. `linear`, `matmul` and `attention` compute in `precision`."""

    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    settings: Any
    device: str
    precision: str
    rank: int = 0
    world: int = 1
    """The number of processes that share the work."""

    @abstractmethod
    def __init__(self, device: str = "auto", precision: str = "auto", settings: Any = None) -> None:
        """Resolve "auto", and raise NlpkitError for what this machine can't do."""

    def __str__(self) -> str:
        name = type(self).__name__.removesuffix("Backend").lower()
        return f"{name}, on the {self.device}, in {self.precision}"

    @cached_property
    def arrays(self) -> Arrays:
        """The functions on ids, indices and masks. `take` and `put` accept their arrays."""
        return Arrays(self)

    def describe(self) -> dict[str, Any]:
        """The facts that `nlpkit doctor` shows."""
        return {"device": self.device, "precision": self.precision}

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def join(self, rank: int, world: int, local_rank: int) -> None:
        """Connect to the other processes that a launcher started, before any tensor is made."""
        raise NlpkitError("This backend runs on one device. Leave out --devices.")

    def exchange(self, value: Any) -> list[Any]:
        """All-gather a Python object: return every process's value, in order of rank."""
        return [value]

    def gather(self, x: Tensor | None) -> Tensor:
        """Concatenate every process's rows. Only this process's rows get gradients."""
        if self.world == 1:
            return x
        parts = enumerate(self.exchange(None if x is None else self.numpy(x)))
        return self.concat(
            [x if n == self.rank else self.tensor(part) for n, part in parts if part is not None], 0
        )

    def interleave(self, x: Tensor, count: int) -> Tensor:
        """`count` rows, of which each process holds `[rank::world]` at the start of its `x`.

        Only this process's rows get gradients. One with no rows of its own gives a spare one.
        """
        order = np.argsort(np.arange(count) % self.world, kind="stable")
        return self.take(self.gather(x), np.argsort(order))

    def update(
        self, optimizer: Optimizer, lr: float, tallies: Sequence[Tensor | float]
    ) -> Callable[[], list[float]]:
        """Start the optimizer's step. The result gives each tally's sum over the processes.

        A device may still be working when this returns. Collecting the result then waits for this
        step alone, and raises what `Optimizer.step` would.
        """
        mine = [x if isinstance(x, int | float) else self.numpy(x).item() for x in tallies]
        sums = [float(sum(own)) for own in zip(*self.exchange(mine), strict=True)]
        optimizer.step(lr)
        return lambda: sums

    @abstractmethod
    def tensor(self, array: Array) -> Tensor: ...

    @abstractmethod
    def parameter(self, array: Array) -> Tensor: ...

    @abstractmethod
    def assign(self, parameter: Tensor, array: Array) -> None: ...

    @abstractmethod
    def numpy(self, x: Tensor) -> Array:
        """Copy the tensor to the host."""

    def read_later(self, x: Tensor) -> Callable[[], Array]:
        """Start `numpy(x)`. Collecting the result doesn't wait for any later work."""
        values = self.numpy(x)
        return lambda: values

    @abstractmethod
    def float32(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def lower(self, x: Tensor) -> Tensor:
        """Cast the tensor to the type that `matmul` computes in."""

    @abstractmethod
    def training(self, seed: int) -> AbstractContextManager[None]:
        """Record gradients and apply dropout, drawn from `seed`."""

    @abstractmethod
    def draw_seed(self) -> int | None:
        """In training, return a new seed derived from the step's seed. Otherwise return None."""

    @abstractmethod
    def inference(self) -> AbstractContextManager[None]:
        """Record no gradients."""

    @abstractmethod
    def optimizer(self, groups: Sequence[tuple[list[Tensor], float]], clip: float) -> Optimizer:
        """`groups` pairs parameters with their weight decay. A `clip` of 0 never clips."""

    @abstractmethod
    def take(self, table: Tensor, rows: Array | Tensor) -> Tensor:
        """`table[rows]` of a matrix, for `rows` of any shape."""

    @abstractmethod
    def put(self, table: Tensor, rows: Array, values: Tensor, add: bool = False) -> Tensor:
        """Set `table[rows]` to `values`, or add them. It may work in place; no gradients."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...

    def split(self, x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """A matrix's rows, in runs of these sizes."""
        runs = np.split(np.arange(x.shape[0]), np.cumsum(sizes)[:-1])
        return [self.take(x, rows) for rows in runs]

    @abstractmethod
    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        """`x @ weight.T + bias` for a matrix x, then gelu, gelu_tanh, relu, silu or tanh."""

    def add_linear(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, dropout: float
    ) -> Tensor:
        return residual + self.float32(self.dropout(self.linear(x, weight, bias), dropout))

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor: ...

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """With no bias this is RMSNorm: it divides by the root mean square, and doesn't centre.

        The result may be in `precision`, if x is or in training.
        """

    def layers(self, layers: Sequence[Callable[..., Tensor]], x: Tensor, *plans: Any) -> Tensor:
        """Chain `x = layer(x, *plans)`. A backend may recompute the layers."""
        for layer in layers:
            x = layer(x, *plans)
        return x

    def step_layers(
        self, layers: Sequence[Callable[..., Tensor]], x: Tensor, *plans: Any
    ) -> Tensor:
        """`layers`, for a cached step. They do the same at each step, and have no other effect."""
        return self.layers(layers, x, *plans)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        """`a * b`, for matrices of one shape."""
        return a * b

    def recomputed(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function(x)`, whose activations a backend may drop, and compute again for gradients."""
        return function(x)

    def cache_gradient(self, encode: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """`encode(batch)`, whose activations a backend may drop (GradCache; Gao et al., 2021).

        `Optimizer.backward` then encodes the batch again, with the same dropout, and passes the
        result's gradient back through it.
        """
        return encode(batch)

    @abstractmethod
    def dropout(self, x: Tensor, rate: float) -> Tensor: ...

    @abstractmethod
    def cache(self, rows: int) -> Cache: ...

    @abstractmethod
    def plan_attention(self, tokens: Tokens, heads: Heads, cache: Cache | None = None) -> Any:
        """Work out once what every layer's `attention` needs for this batch."""

    @abstractmethod
    def attention(self, qkv: Tensor, plan: Any, layer: int, dropout: float = 0.0) -> Tensor:
        """Scaled dot-product self-attention: [tokens, 3 * width] → [tokens, width].

        With grouped heads, the keys and the values are narrower than the queries.
        """

    def plan_rotation(self, positions: Values, rotary: Rotary) -> Any:
        """Work out once what every layer's `rotate` needs.

        A backend that has this also honours `Heads.key_count` and `Heads.window`.
        """
        raise NlpkitError("This backend has no rotary positions. Use --backend torch or paddle.")

    def rotate(self, qkv: Tensor, plan: Any, heads: Heads, norms: HeadNorms | None) -> Tensor:
        """Normalize the queries and keys, if there are norms, and turn them. It may overwrite."""
        raise NotImplementedError

    def gated(self, x: Tensor, activation: str) -> Tensor:
        """The first half of each row, activated, times the second half."""
        raise NotImplementedError

    @abstractmethod
    def plan_cross_attention(
        self, lengths: Array, memory_lengths: Array | None, heads: Heads, cache: Cache | None = None
    ) -> Any:
        """Each sequence sees all of its memory, the encoder's output, which a cache then keeps."""

    @abstractmethod
    def cross_attention(
        self, queries: Tensor, memory: Tensor | None, plan: Any, layer: int, dropout: float = 0.0
    ) -> Tensor:
        """`memory` is keys and values, [memory tokens, 2 * width], or None once it is cached."""

    def dot_product(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        scale: float,
        dropout: float = 0.0,
    ) -> Tensor:
        """Attention over [rows, heads, tokens, head width]. The mask is added to the scores."""
        scores = self.matmul(queries if scale == 1 else queries * scale, keys, transpose_b=True)
        if mask is not None:
            scores += mask
        return self.matmul(self.dropout(self.softmax(scores), dropout), values)

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Normalize over the last axis."""

    @abstractmethod
    def log_softmax(self, x: Tensor) -> Tensor:
        """Normalize each row of a matrix, in float32."""

    @abstractmethod
    def cross_entropy(self, logits: Tensor, labels: Array) -> Tensor:
        """One float32 loss per row. The labels may come from `arrays.upload`."""

    def label_and_uniform_losses(self, logits: Tensor, labels: Array) -> tuple[Tensor, Tensor]:
        """Each row's cross-entropy with its label, and with a uniform label, for smoothing."""
        logits, (rows, width) = self.float32(logits), logits.shape
        labels = self.arrays.asarray(labels)
        losses, cells = (
            self.cross_entropy(logits, labels),
            self.arrays.arange(rows) * width + labels,
        )
        own = self.take(logits.reshape([-1, 1]), cells).reshape([-1])
        return losses, losses + own - self.sum(logits) / width

    @abstractmethod
    def log(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sum(self, x: Tensor, axis: int = -1) -> Tensor: ...

    @abstractmethod
    def max(self, x: Tensor, axis: int = -1) -> Tensor: ...

    def argmax(self, x: Tensor) -> Tensor:
        """The column of each row's largest value, on the device."""
        return self.tensor(self.top_k(x, 1)[1][:, 0])

    @abstractmethod
    def top_k(self, x: Tensor, k: int) -> tuple[Array, Array]:
        """Each row's k largest values, largest first, and their columns, on the host."""
