"""Linear layers for predicting on a CPU, with their weights made ready once.

The oneDNN operations are private to torch, and not every build or CPU has them in every precision.
So each class is tried before it is used, and the public operations stand behind it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from nlpkit.core.backend import Tensor

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}
_FUSED_ACTIVATIONS = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "relu": ("relu", ""),
    "silu": ("swish", ""),
    "tanh": ("tanh", ""),
}


class PackedLinear:
    """oneDNN otherwise rearranges the weight on every call. The activation is fused."""

    about = "packed weights with fused activations"

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: Any) -> None:
        self._dtype = dtype
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), None)
        self._bias = None if bias is None else bias.to(dtype)
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor, activation: str | None) -> Tensor:
        name, algorithm = _FUSED_ACTIVATIONS[activation]
        return self._multiply(x.to(self._dtype), self._weight, self._bias, name, [], algorithm)


class Int8Linear:
    """Each token and each output has its own scale, so a result doesn't depend on its batch."""

    about = "int8 matrix products"

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: Any) -> None:
        self._scales = weight.abs().amax(1).clamp_(min=1e-12) / 127
        whole = (weight / self._scales[:, None]).round_().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(whole, None)
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        self._bias = None if bias is None else bias.detach()
        self._rounder = torch.full(weight.shape[1:], 1.5 * 2**23 + 128)
        self._multiply = torch.ops.onednn.qlinear_pointwise.default

    def __call__(self, x: Tensor, activation: str | None) -> Tensor:
        x = x.float()
        scales = torch.maximum(x.amax(1, True), -x.amin(1, True)).clamp_(min=1e-12).div_(127)
        # Adding this rounds a float, and leaves 128 + the result in its lowest byte.
        shifted = torch.addcmul(self._rounder, x, scales.reciprocal())
        whole = shifted.view(torch.int32).to(torch.uint8)
        weights = self._weight, self._scales, self._zeros
        y = self._multiply(whole, 1.0, 128, *weights, None, 1.0, 0, torch.float32, "none", [], "")
        y = y.mul_(scales) if self._bias is None else torch.addcmul(self._bias, y, scales, out=y)
        return ACTIVATIONS[activation](y)


def works(kind: type[PackedLinear | Int8Linear], dtype: Any) -> bool:
    """Without VNNI, oneDNN's int8 sums saturate, which the largest values show."""
    ones = torch.ones(2, 64)
    try:
        return bool(((kind(ones, None, dtype)(ones, None) - 64).abs() < 0.1).all())
    except (AttributeError, RuntimeError, TypeError):
        return False
