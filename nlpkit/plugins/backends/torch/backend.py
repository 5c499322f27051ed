"""The torch backend."""

import atexit
import ctypes
import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from nlpkit.core.backend import Optimizer, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.base import MOST_PINNED_BYTES, FrameworkBackend
from nlpkit.plugins.backends.gpu.attention import Spans
from nlpkit.plugins.backends.host import aligned, cpu_flags, has_bf16, keep_few_kernels
from nlpkit.plugins.backends.torch.arrays import TorchArrays
from nlpkit.plugins.backends.torch.gradients import (
    CrossEntropy,
    Float32Linear,
    Gate,
    RmsNorm,
    Turn,
    TwoLinears,
)
from nlpkit.plugins.backends.torch.training import TorchAdamW

logger = logging.getLogger(__name__)

_capturing = threading.Lock()
_LEAST_FUSED_KEYS = 1024
_LEAST_KERNEL_SIDE = 128  # A narrower product doesn't repay packing its operands.

if hasattr(os, "register_at_fork"):
    # A forked child would wait for ever for its parent's OpenMP threads.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


class TorchBackend(FrameworkBackend):
    framework = torch
    device_arrays = TorchArrays
    gpu_advice = "Check that nvidia-smi sees one, and that this is a CUDA build of torch."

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

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        described["fast_paths"] += ["fused attention", "no waits in a step"] * (
            self.device == "gpu"
        )
        return described | {
            "gpus": [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())],
            "threads": torch.get_num_threads(),
        }

    def dot_product(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        scale: float,
        dropout: float = 0.0,
    ) -> Tensor:
        # On a CPU plain matmuls beat the fused kernel, until the scores' memory matters more.
        if self.device == "cpu" and (dropout or keys.shape[2] < _LEAST_FUSED_KEYS):
            return super().dot_product(queries, keys, values, mask, scale, dropout)
        # cuDNN's kernel plans again for each new shape, and batches' shapes vary.
        had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            fused = functional.scaled_dot_product_attention
            return fused(queries, keys, values, mask, dropout, scale=scale)
        finally:
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn)

    @cached_property
    def _gpu_has_flash(self) -> bool:
        is_built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
        return bool(is_built and 8 <= torch.cuda.get_device_capability(self._place)[0] <= 12)

    def has_flash_attention(self, head_width: int) -> bool:
        fits = self.dtype != torch.float32 and head_width % 8 == 0 and head_width <= 128
        return fits and self._gpu_has_flash

    def flash_attention(
        self,
        parts: list[Tensor],
        queries: Spans,
        keys: Spans,
        scale: float,
        dropout: float,
        is_causal: bool,
    ) -> Tensor:
        # This is the kernel behind `varlen_attn`, which leaves out its dropout.
        spans = queries.bounds, keys.bounds, queries.longest, keys.longest
        attend = torch.ops.aten._flash_attention_forward
        return attend(*parts, *spans, dropout, is_causal, False, scale=scale)[0]

    def _prefers_kernels(self) -> bool:
        """With AMX, torch's own bf16 products use instructions that nlpkit's kernels don't."""
        uses_amx = self.precision == "bf16" and "amx_bf16" in cpu_flags()
        return super()._prefers_kernels() and not uses_amx

    def openmp(self) -> tuple[str, Callable[[], int]]:
        """torch binds to the first global OpenMP, which may be that of an earlier library."""
        is_global = hasattr(ctypes.CDLL(None), "GOMP_parallel")
        return "" if is_global else torch._C.__file__, torch.get_num_threads

    def host_empty(self, rows: int, columns: int) -> Tensor:
        # torch uses memalign, for which glibc can't reuse a freed block of just the same size.
        return torch.from_numpy(aligned((rows, columns), np.float32))

    def host_view(self, x: Tensor) -> Array:
        view: Array = self.float32(x.detach()).contiguous().numpy()
        return view

    def _has_gpu(self) -> bool:
        return bool(torch.cuda.is_available())

    def _gpu_has_bf16(self) -> bool:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def _seed_gpu(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else x.to(dtype)

    def leaf(self, x: Tensor) -> Tensor:
        return x.detach().requires_grad_()

    def drop_gradients(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            leaf.grad = None

    def copy_all(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)

    def add_all(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        if self.device == "gpu" and any(x.dtype != torch.float32 for x in sources):
            sources = self.float32_copies(sources)  # With mixed types, each would be a launch.
        torch._foreach_add_(targets, sources)

    def float32_copies(self, tensors: list[Tensor]) -> list[Tensor]:
        copies = [x.new_empty(x.shape, dtype=torch.float32) for x in tensors]
        self.copy_all(copies, tensors)
        return copies

    def _checkpoint(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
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

    def tensor(self, array: Array) -> Tensor:
        on_host = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        if self._place.type == "cuda" and array.nbytes <= MOST_PINNED_BYTES:
            on_host = on_host.pin_memory()
        return on_host.to(self._place, non_blocking=True)

    def parameter(self, array: Array) -> Tensor:
        array = np.require(array, requirements="C")  # Fused AdamW needs its moments' layout.
        return torch.tensor(array, device=self._place, requires_grad=True)

    def assign(self, parameter: Tensor, array: Array) -> None:
        parameter.detach().copy_(self.tensor(array))
        self.forget_prepared_weights()

    def numpy(self, x: Tensor) -> Array:
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return np.asarray(x.detach().to("cpu", dtype, copy=True).numpy())

    def read_later(self, x: Tensor) -> Callable[[], Array]:
        if not x.is_cuda:
            return super().read_later(x)
        # This copies to pinned memory.
        on_host, copied = x.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def collect() -> Array:
            copied.synchronize()
            return self.numpy(on_host)

        return collect

    def record(self, function: Callable[[], None], pool: Any = None) -> Callable[[], None]:
        # `torch.cuda.graph` would wait for the GPU and empty its caches for each recording.
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        with _capturing:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                # Freeing a graph frees its stream's cuBLAS workspace, so each gets its own.
                torch._C._cuda_clearCublasWorkspaces()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    function()
                finally:
                    graph.capture_end()
                    torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.current_stream().wait_stream(stream)
        replay: Callable[[], None] = graph.replay
        return replay

    @cached_property
    def _capture_stream(self) -> Any:
        """The default stream can't be captured."""
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):  # cuBLAS can't start on a thread during a capture.
            x = torch.zeros(16, 16, dtype=self.dtype, device=self._place, requires_grad=True)
            with torch.enable_grad():
                functional.linear(x, x, x[0]).sum().backward()
        return stream

    def recording_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def optimizer(self, groups: Sequence[tuple[list[Tensor], float]], clip: float) -> Optimizer:
        return TorchAdamW(self, groups, clip)

    def take(self, table: Tensor, rows: Array | Tensor) -> Tensor:
        return table.index_select(0, self._indices(rows.ravel())).view(*rows.shape, table.shape[1])

    def put(self, table: Tensor, rows: Array | Tensor, values: Tensor, add: bool = False) -> Tensor:
        write = table.index_add_ if add else table.index_copy_
        return write(0, self._indices(rows), values)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_large = x.ndim == 2 and min(len(x), *weight.shape) >= _LEAST_KERNEL_SIDE
        on_kernels = is_large and self._trains_on_kernels
        if on_kernels or weight.dtype != x.dtype:
            return Float32Linear.apply(x, weight, bias, on_kernels)
        return functional.linear(x, weight, bias)

    def _two_linears(
        self, x: Tensor, frozen: Tensor, bias: Tensor | None, down: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.device == "gpu" or self.dtype == torch.float32 or frozen.requires_grad:
            return super()._two_linears(x, frozen, bias, down)
        wide, narrow = TwoLinears.apply(x, frozen, bias, down)
        return wide, narrow

    def _add_product(self, y: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
        return y.addmm_(x, weight.T, alpha=scale)

    def _add_columns(self, y: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        return y.index_add_(1, columns, values)

    @cached_property
    def _trains_on_kernels(self) -> bool:
        """torch multiplies float32 with MKL, which is slow on AMD's CPUs."""
        is_slow = self.precision == "fp32" and "AuthenticAMD" in cpu_flags()
        return is_slow and self._kernels is not None

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        b = self.lower(b)
        return self.lower(a) @ (b.mT if transpose_b else b)

    def add_linear(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, dropout: float
    ) -> Tensor:
        if torch.is_grad_enabled():
            return residual + self.dropout(self.linear(x, weight, bias), dropout)
        if self._kernels:
            return self._kernels.linear(x, weight, bias, residual=residual)
        y = self.linear(x, weight, bias)
        return y.add_(residual) if y.dtype == residual.dtype else residual + y

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.layer_norm(x, weight, bias, eps)
        if bias is None and self.device == "cpu" and self.is_training and x.ndim == 2:
            return RmsNorm.apply(x, self._operand(weight), eps)
        if bias is None:
            return functional.rms_norm(x.float(), weight.shape, weight, eps)
        # Whatever the states' type, torch sums them in float32.
        if self.device == "cpu" and self.precision == "bf16" and not torch.is_grad_enabled():
            x = self.lower(x)
        elif self.device == "gpu" and x.dtype == self.dtype:  # CUDA takes one type for all three.
            weight, bias = self.mixed.lowered(weight), self.mixed.lowered(bias)
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def gate(self, x: Tensor, activation: str, factors: Tensor) -> Tensor:
        if self.device == "gpu":  # where a launch costs more than the memory
            return super().gate(x, activation, factors)
        return Gate.apply(x, self._activations[activation], factors)

    def turn(self, x: Tensor, heads: int, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        return Turn.apply(x, heads, cos, sin, interleaved)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def log_softmax(self, x: Tensor) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.log_softmax(x)
        return x.log_softmax(-1, dtype=torch.float32)

    def cross_entropy(self, logits: Tensor, labels: Array) -> Tensor:
        if self.device == "cpu":
            return self.label_and_uniform_losses(logits, labels)[0]
        logs = logits.log_softmax(-1, dtype=torch.float32)  # with half of the launches
        return functional.nll_loss(logs, self._indices(labels), reduction="none")

    def label_and_uniform_losses(self, logits: Tensor, labels: Array) -> tuple[Tensor, Tensor]:
        label, uniform = CrossEntropy.apply(logits, self._indices(labels)[:, None])
        return label, uniform
