"""Linear layers through oneDNN, for predicting on a CPU that nlpkit's kernels don't serve.

Its operations are private to torch, and not every build or CPU has them in every precision. So they
are tried before they are used, and the public operations stand behind them.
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

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: Any) -> None:
        self._dtype = dtype
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), None)
        self._bias = None if bias is None else bias.to(dtype, copy=True)
        self._multiply = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor, activation: str | None) -> Tensor:
        name, algorithm = _FUSED_ACTIVATIONS[activation]
        return self._multiply(x.to(self._dtype), self._weight, self._bias, name, [], algorithm)


def can_pack(dtype: Any) -> bool:
    ones = torch.ones(2, 64)
    try:
        return bool((PackedLinear(ones, None, dtype)(ones, None) == 64).all())
    except (AttributeError, RuntimeError, TypeError):
        return False
