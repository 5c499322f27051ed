"""The kernels as operations on a framework's tensors. They work in the tensors' own memory."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nlpkit.core.backend import HeadNorms, Heads, Tensor
from nlpkit.core.tokens import Array
from nlpkit.helpers.mapped import StoredWeight
from nlpkit.plugins.backends.kernels.launching import kernel, most_threads, use_threads_of
from nlpkit.plugins.backends.kernels.linear import ACTIVATIONS, Linear
from nlpkit.plugins.backends.kernels.plans import KernelAttention
from nlpkit.plugins.backends.kernels.replay import repeat_layers
from nlpkit.plugins.backends.kernels.rows import gate, log_softmax, norm, rotate, top_k
from nlpkit.plugins.backends.kernels.vectors import supports
from nlpkit.plugins.backends.rotary import Rotation

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

_NO_NORMS = np.empty((0, 0), np.float32)


class CpuKernels:
    most_top_k = 64
    """For a larger k, the framework's sorting is faster than the kernel's insertion."""

    def __init__(self, backend: "FrameworkBackend") -> None:
        self._backend, self._view, self._empty = backend, backend.host_view, backend.host_empty
        self.attention = KernelAttention(backend, backend.precision != "fp32")

    def linear(
        self,
        x: Tensor,
        weight: Tensor | StoredWeight,
        bias: Tensor | None,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        linear = self._backend.prepared("linear", self._pack_linear, weight, bias)
        rows, added = self._view(x), None if residual is None else self._view(residual)
        out = self._empty(len(rows), linear.outputs)
        linear(self._view(out), rows, activation, added)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        terms, rows = self._backend.prepared("norm", self._pack_norm, weight, bias), self._view(x)
        if rows.shape[1:] != terms.shape[1:]:
            raise ValueError(f"{rows.shape} doesn't fit a weight of {terms.shape[1:]}")
        out = self._empty(*rows.shape)
        kernel(norm)(most_threads(), (self._view(out), rows, terms, bias is not None, float(eps)))
        return out

    def rotate(self, qkv: Tensor, plan: Rotation, heads: Heads, norms: HeadNorms | None) -> Tensor:
        rows, (count, width), terms = self._view(qkv), plan.cos.shape, _NO_NORMS
        if norms:
            terms = self._backend.prepared("norm", self._pack_norm, norms.queries, norms.keys)
        is_fitting = rows.shape == (count, (heads.count + 2 * heads.keys) * width)
        if not is_fitting or (norms and terms.shape[1] != width):
            raise ValueError(f"{rows.shape} doesn't fit {count} tokens and heads of {width}")
        out, eps = self._empty(*rows.shape), float(norms.eps) if norms else 0.0
        sizes = heads.count, heads.keys, bool(plan.rotary.interleaved)
        kernel(rotate)(
            most_threads(), (self._view(out), rows, plan.cos, plan.sin, *sizes, terms, eps)
        )
        return out

    def gated(self, x: Tensor, activation: str | None, factors: Tensor | None = None) -> Tensor:
        """Without `factors`, the second half of each row has them."""
        rows = self._view(x)
        others = rows if factors is None else self._view(factors)
        if others.shape != rows.shape:
            raise ValueError(f"{rows.shape} doesn't fit {others.shape}")
        out = self._empty(len(rows), rows.shape[1] // (2 if factors is None else 1))
        kernel(gate)(most_threads(), (self._view(out), rows, others, ACTIVATIONS[activation]))
        return out

    def repeat_layers(
        self, layers: Sequence[Callable[..., Tensor]], x: Tensor, plans: Any
    ) -> Tensor:
        return repeat_layers(self._backend, layers, x, plans)

    def log_softmax(self, x: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        kernel(log_softmax)(most_threads(), (self._view(out), self._view(x)))
        return out

    def top_k(self, x: Tensor, k: int) -> tuple[Array, Array]:
        rows = self._view(x)
        if not 0 < k <= rows.shape[1]:
            raise ValueError(f"{k} of {rows.shape[1]} columns can't be chosen")
        values, columns = np.empty((len(rows), k), np.float32), np.empty((len(rows), k), np.int64)
        kernel(top_k)(most_threads(), (values, columns, rows))
        return values, columns

    def _pack_linear(self, weight: Tensor | StoredWeight, bias: Tensor | None) -> Linear:
        added = None if bias is None else self._view(bias)
        stored = weight if isinstance(weight, StoredWeight) else StoredWeight([self._view(weight)])
        return Linear(stored, added, self._backend.precision)

    def _pack_norm(self, weight: Tensor, bias: Tensor | None) -> Array:
        scales = self._view(weight)
        return np.stack([scales, np.zeros_like(scales) if bias is None else self._view(bias)])


def load_kernels(backend: "FrameworkBackend") -> CpuKernels | None:
    """Return None if the CPU lacks the instructions, or the framework lacks GNU OpenMP's API."""
    if not supports(backend.precision):
        return None
    try:
        use_threads_of(*backend.openmp())
    except (AttributeError, OSError):
        return None
    return CpuKernels(backend)
