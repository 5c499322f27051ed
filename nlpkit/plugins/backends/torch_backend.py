"""The torch backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from nlpkit.core.backend import Optimizer, Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.eager import EagerBackend, PaddedRows
from nlpkit.plugins.backends.host import keep_few_kernels
from nlpkit.plugins.backends.optimizer import ClippedAdamW

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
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


class TorchAdamW(ClippedAdamW):
    def __init__(
        self, groups: Sequence[tuple[list[Tensor], float]], clip: float, precision: str
    ) -> None:
        super().__init__(clip, precision)
        self._parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self._adamw = torch.optim.AdamW(
            [{"params": parameters, "weight_decay": decay} for parameters, decay in groups],
            fused=True,
        )

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _gradient_norm(self) -> float:
        return float(torch.nn.utils.get_total_norm(self._gradients()))

    def _update(self, lr: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            for gradient in self._gradients():
                gradient.mul_(gradient_factor)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()

    def _clear(self) -> None:
        self._adamw.zero_grad()


class TorchBackend(EagerBackend):
    gpu_advice = "Check that nvidia-smi sees one, and that this is a CUDA build of torch."
    _dtypes: ClassVar = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        super().__init__(device, precision)
        keep_few_kernels()
        self._place = torch.device("cuda" if self.device == "gpu" else "cpu")
        self._packs_weights = self.device == "cpu" and self._can_pack_weights()

    def _can_pack_weights(self) -> bool:
        """These operations are private, and not every build or CPU has them in every precision."""
        ones = torch.ones(2, 2)
        try:
            return bool((self._packed_linear(self._lower(ones), ones, None, None) == 2).all())
        except (AttributeError, RuntimeError):
            return False

    def _has_gpu(self) -> bool:
        return bool(torch.cuda.is_available())

    def _fastest_precision(self) -> str:
        if self.device == "gpu":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        features = torch.cpu.get_capabilities()
        return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"

    def _cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x.to(dtype)

    def _gradients(self, enabled: bool) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = torch.set_grad_enabled(enabled)
        return context

    def _seed_gpu(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def _native_dropout(self, x: Tensor, rate: float) -> Tensor:
        return functional.dropout(x, rate)

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self._place)

    def parameter(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self._place, requires_grad=True)

    def numpy(self, x: Tensor) -> Array:
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return np.asarray(x.detach().to("cpu", dtype, copy=True).numpy())

    def optimizer(self, groups: Sequence[tuple[list[Tensor], float]], clip: float) -> Optimizer:
        return TorchAdamW(groups, clip, self.precision)

    def take(self, table: Tensor, rows: Array) -> Tensor:
        return table.index_select(0, self.tensor(rows.ravel())).view(*rows.shape, table.shape[1])

    def put(self, table: Tensor, rows: Array, values: Tensor, add: bool = False) -> Tensor:
        write = table.index_add_ if add else table.index_copy_
        return write(0, self.tensor(rows), values)

    def _split(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        return list(x.split(sizes))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        bias = None if bias is None else self._lower_weight(bias)
        if self._packs_weights and not torch.is_grad_enabled():
            return self._packed_linear(self._lower(x), weight, bias, activation)
        y = functional.linear(self._lower(x), self._lower_weight(weight), bias)
        return _ACTIVATIONS[activation](y) if activation else y

    def _packed_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        """oneDNN otherwise rearranges the weight on every call."""
        packed = self._prepared(
            weight, lambda: torch.ops.mkldnn._reorder_linear_weight(self._lower(weight), None)
        )
        name, algorithm = _FUSED_ACTIVATIONS[activation]
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, name, [], algorithm)

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        b = self._lower(b)
        return self._lower(a) @ (b.mT if transpose_b else b)

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        x = x.float() if residual is None else x.float() + residual
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def _split_heads(self, qkv: Tensor, group: PaddedRows) -> tuple[Tensor, Tensor, Tensor]:
        if len(qkv) != group.padded.size:
            qkv = self.take(qkv, group.padded)
        queries, keys, values = qkv.view(*group.padded.shape, 3, group.heads, -1).unbind(2)
        return queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)

    def _merge_heads(self, x: Tensor, group: PaddedRows) -> Tensor:
        x = x.transpose(1, 2).reshape(group.padded.size, -1)
        return x if len(x) == len(group.packed) else self.take(x, group.packed)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, dropout: float
    ) -> Tensor:
        if self.device == "cpu":  # where plain matmuls beat the fused kernel, most of all backward
            return super()._attend(queries, keys, values, mask, dropout)
        rate = 0.0 if self._rng is None else dropout
        return functional.scaled_dot_product_attention(queries, keys, values, mask, rate)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1, dtype=torch.float32)

    def cross_entropy(self, logits: Tensor, labels: Array) -> Tensor:
        return functional.cross_entropy(logits.float(), self.tensor(labels), reduction="none")

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def sum(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.sum(axis)

    def max(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.amax(axis)

    def top_k(self, x: Tensor, k: int) -> tuple[Array, Array]:
        values, columns = x.topk(k)
        return self.numpy(values), self.numpy(columns)
