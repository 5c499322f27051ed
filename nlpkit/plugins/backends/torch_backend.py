"""The torch backend."""

import atexit
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional
from torch.optim.adamw import adamw
from torch.utils.checkpoint import checkpoint

from nlpkit.core.backend import Optimizer, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.attention import Group, Padding
from nlpkit.plugins.backends.eager import EagerBackend
from nlpkit.plugins.backends.host import keep_few_kernels
from nlpkit.plugins.backends.optimizer import BETAS, EPSILON, ClippedAdamW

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
    def _drop_gradient(self, parameter: Tensor) -> None:
        parameter.grad = None

    def _norm(self, gradients: list[Tensor]) -> float:
        flat = (gradient.reshape(-1) for gradient in gradients)
        return float(torch.stack([torch.dot(part, part) for part in flat]).sum().sqrt())

    def _update(self, gradients: dict[int, Tensor], lr: float, gradient_factor: float) -> None:
        ops = self._backend
        counts = ops.tensor(self._counts.astype(np.float32) - 1)
        for decay in set(self._decays):
            chosen = [n for n in gradients if self._decays[n] == decay]
            with torch.no_grad():
                adamw(
                    *(
                        [tensors[n] for n in chosen]
                        for tensors in (self._parameters, gradients, self._means, self._squares)
                    ),
                    max_exp_avg_sqs=[],
                    state_steps=[counts[n] for n in chosen],
                    fused=True,
                    grad_scale=ops.tensor(np.array([1 / gradient_factor], np.float32))[0],
                    amsgrad=False,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    lr=lr,
                    weight_decay=decay,
                    eps=EPSILON,
                    maximize=False,
                )


class TorchBackend(EagerBackend):
    gpu_advice = "Check that nvidia-smi sees one, and that this is a CUDA build of torch."
    _dtypes: ClassVar = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

    def __init__(self, device: str = "auto", precision: str = "auto", settings: Any = None) -> None:
        super().__init__(device, precision, settings)
        keep_few_kernels()
        self._place = torch.device("cuda" if self.device == "gpu" else "cpu")
        self._packs_weights = self.device == "cpu" and self._can_pack_weights()

    def _can_pack_weights(self) -> bool:
        """These operations are private, and not every build or CPU has them in every precision."""
        ones = torch.ones(2, 2)
        try:
            return bool((self._packed_linear(self.lower(ones), ones, None, None) == 2).all())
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

    def _recomputed(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return checkpoint(function, x, use_reentrant=False)

    def is_out_of_memory(self, error: Exception) -> bool:
        on_cpu = "DefaultCPUAllocator" in str(error)
        return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)

    def join(self, rank: int, world: int, local_rank: int) -> None:
        if self.device == "gpu":
            if local_rank >= torch.cuda.device_count():
                raise NlpkitError(f"There are only {torch.cuda.device_count()} GPUs here.")
            self._place = torch.device("cuda", local_rank)
            torch.cuda.set_device(self._place)
        if not torch.distributed.is_initialized():
            meeting = os.environ.get("NLPKIT_MEETING_FILE")
            torch.distributed.init_process_group(
                "nccl" if self.device == "gpu" else "gloo",
                Path(meeting).as_uri() if meeting else "env://",
                rank=rank,
                world_size=world,
            )
            atexit.register(torch.distributed.destroy_process_group)
        self.rank, self.world = rank, world

    def _sum_across(self, x: Tensor) -> None:
        torch.distributed.all_reduce(x)

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self._place)

    def parameter(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self._place, requires_grad=True)

    def assign(self, parameter: Tensor, array: Array) -> None:
        parameter.detach().copy_(self.tensor(array))
        self.forget_prepared_weights()

    def numpy(self, x: Tensor) -> Array:
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return np.asarray(x.detach().to("cpu", dtype, copy=True).numpy())

    def optimizer(self, groups: Sequence[tuple[list[Tensor], float]], clip: float) -> Optimizer:
        return TorchAdamW(self, groups, clip)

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
            return self._packed_linear(self.lower(x), weight, bias, activation)
        y = functional.linear(self.lower(x), self._lower_weight(weight), bias)
        return _ACTIVATIONS[activation](y) if activation else y

    def _packed_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        """oneDNN otherwise rearranges the weight on every call."""
        packed = self._prepared(
            weight,
            "packed",
            lambda: torch.ops.mkldnn._reorder_linear_weight(self.lower(weight), None),
        )
        name, algorithm = _FUSED_ACTIVATIONS[activation]
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, name, [], algorithm)

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        b = self.lower(b)
        return self.lower(a) @ (b.mT if transpose_b else b)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if bias is None:
            return functional.rms_norm(x.float(), weight.shape, weight, eps)
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps)

    def _padding(self, padded: Array, packed: Array, heads: int, parts: int) -> Padding:
        shape = (padded.shape[0], heads, padded.shape[1])
        if np.array_equal(packed, np.arange(padded.size)):
            return Padding(len(packed), shape, None, None)
        return Padding(len(packed), shape, self.tensor(padded.ravel()), self.tensor(packed))

    def _split_heads(self, x: Tensor, padding: Padding, parts: int) -> list[Tensor]:
        rows, heads, longest = padding.shape
        x = x if padding.pad is None else x.index_select(0, padding.pad)
        return [part.transpose(1, 2) for part in x.view(rows, longest, parts, heads, -1).unbind(2)]

    def _merge_heads(self, x: Tensor, padding: Padding) -> Tensor:
        x = x.transpose(1, 2).reshape(x.shape[0] * x.shape[2], -1)
        return x if padding.unpad is None else x.index_select(0, padding.unpad)

    def _scatter(self, table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return table.index_copy_(0, rows, values)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, dropout: float
    ) -> Tensor:
        if self.device == "cpu":  # where plain matmuls beat the fused kernel, most of all backward
            return super()._attend(queries, keys, values, group, dropout)
        rate = 0.0 if self._rng is None else dropout
        return functional.scaled_dot_product_attention(
            queries, keys, values, group.mask, rate, scale=group.scale
        )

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
