"""The torch backend."""

import atexit
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch.nn import functional

from nlpkit.core.backend import Cache, Heads, Optimizer, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.backends.attention import Group, Padding
from nlpkit.plugins.backends.compiled import CompiledBackend, CompiledSettings
from nlpkit.plugins.backends.host import has_amx, has_bf16, keep_few_kernels
from nlpkit.plugins.backends.torch import cpu, gpu
from nlpkit.plugins.backends.torch.training import CrossEntropy, TorchAdamW

logger = logging.getLogger(__name__)

if hasattr(os, "register_at_fork"):
    # A forked child would wait for ever for its parent's OpenMP threads.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


class TorchSettings(CompiledSettings):
    flex_attention: bool = Field(
        False, description="torch, on a GPU: attention with no padding. It has never run on one"
    )
    cuda_graphs: bool = Field(
        False, description="torch, on a GPU: replay each decoding step. It has never run on one"
    )


class TorchBackend(CompiledBackend):
    Settings = TorchSettings
    gpu_advice = "Check that nvidia-smi sees one, and that this is a CUDA build of torch."
    _dtypes: ClassVar = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

    def __init__(self, device: str = "auto", precision: str = "auto", settings: Any = None) -> None:
        super().__init__(device, precision, settings)
        keep_few_kernels()
        if self.device == "cpu" and self.precision in ("bf16", "fp16") and not has_bf16():
            logger.warning(
                "This CPU has no %s instructions, so torch emulates them, several times slower "
                "than fp32. Use --precision auto.",
                self.precision,
            )
        self._place = torch.device("cuda" if self.device == "gpu" else "cpu")
        self._packs = self.device == "cpu" and not self._has_kernels and cpu.can_pack(self._dtype)

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        described["fast_paths"] += ["packed weights with fused activations"] * self._packs
        described["fast_paths"] += ["fused attention"] * (self.device == "gpu")
        return described | {
            "version": torch.__version__,
            "gpus": [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())],
            "threads": torch.get_num_threads(),
        }

    def _gains_from_kernels(self) -> bool:
        """oneDNN can use AMX, which the kernels don't."""
        return super()._gains_from_kernels() and not (self.precision == "bf16" and has_amx())

    def _openmp(self) -> tuple[str, Callable[[], int]]:
        return torch._C.__file__, torch.get_num_threads

    def _records_gradients(self) -> bool:
        return bool(torch.is_grad_enabled())

    def _view(self, x: Tensor) -> Array:
        view: Array = self.float32(x).contiguous().numpy()
        return view

    def _empty(self, rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, dtype=torch.float32)

    def _has_gpu(self) -> bool:
        return bool(torch.cuda.is_available())

    def _fastest_precision(self) -> str:
        if self.device == "gpu":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return "bf16" if has_bf16() else "fp32"

    def _cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else x.to(dtype)

    def _gradients(self, enabled: bool) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = torch.set_grad_enabled(enabled)
        return context

    def _seed_gpu(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def _native_dropout(self, x: Tensor, rate: float) -> Tensor:
        return functional.dropout(x, rate)

    def _recomputed(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        from torch.utils.checkpoint import checkpoint  # slow to import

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
        on_host = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        # CUDA has read the array when this returns. Blocking would also wait for its kernels.
        return on_host.to(self._place, non_blocking=True)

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

    def take(self, table: Tensor, rows: Array | Tensor) -> Tensor:
        return table.index_select(0, self._indices(rows.ravel())).view(*rows.shape, table.shape[1])

    def put(self, table: Tensor, rows: Array, values: Tensor, add: bool = False) -> Tensor:
        write = table.index_add_ if add else table.index_copy_
        return write(0, self.tensor(rows), values)

    def _split(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        return list(x.split(sizes))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def _own_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        if self._packs and not torch.is_grad_enabled():
            pack = partial(cpu.PackedLinear, dtype=self._dtype)
            return self._prepared("linear", pack, weight, bias)(x, activation)
        bias = None if bias is None else self._lower_weight(bias)
        y = functional.linear(self.lower(x), self._lower_weight(weight), bias)
        return cpu.ACTIVATIONS[activation](y)

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        b = self.lower(b)
        return self.lower(a) @ (b.mT if transpose_b else b)

    def add_linear(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, dropout: float
    ) -> Tensor:
        if self._uses_kernels or torch.is_grad_enabled():
            return super().add_linear(residual, x, weight, bias, dropout)
        y = self.linear(x, weight, bias)
        return y.to(torch.promote_types(y.dtype, residual.dtype)).add_(residual)

    def _own_layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if bias is None:
            return functional.rms_norm(x.float(), weight.shape, weight, eps)
        # In predicting, a post-LN stream stays in bf16. The kernel's own sums are float32.
        stays_low = (
            self.device == "cpu" and self.precision == "bf16" and not torch.is_grad_enabled()
        )
        return functional.layer_norm(
            self.lower(x) if stays_low else x.float(), weight.shape, weight, bias, eps
        )

    def layers(self, layers: Sequence[Callable[..., Tensor]], x: Tensor, *plans: Any) -> Tensor:
        step = partial(super().layers, layers, x, *plans)
        if self.settings.cuda_graphs and self.device == "gpu" and isinstance(plans[0], list):
            groups = [*plans[0], *plans[1:]]
            if groups[0].cache and groups[0].cache.stores:
                return gpu.captured(step, x, groups)
        return step()

    def plan_attention(self, tokens: Tokens, heads: Heads, cache: Cache | None = None) -> Any:
        padded = partial(super().plan_attention, tokens, heads, cache)
        is_wanted = self.settings.flex_attention and self.device == "gpu"
        if is_wanted and cache is None and heads.bias is None:
            return gpu.FlexPlan(self, tokens, heads, padded)
        return padded()

    def attention(self, qkv: Tensor, plan: Any, layer: int, dropout: float = 0.0) -> Tensor:
        if isinstance(plan, gpu.FlexPlan):
            if self._rng is None or not dropout:
                return plan.attend(qkv)
            plan = plan.padded
        return super().attention(qkv, plan, layer, dropout)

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

    def _own_log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1, dtype=torch.float32)

    def cross_entropy(self, logits: Tensor, labels: Array) -> Tensor:
        return self.label_and_uniform_losses(logits, labels)[0]

    def label_and_uniform_losses(self, logits: Tensor, labels: Array) -> tuple[Tensor, Tensor]:
        label, uniform = CrossEntropy.apply(logits, self.tensor(labels)[:, None])
        return label, uniform

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def sum(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.sum(axis)

    def max(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.amax(axis)
