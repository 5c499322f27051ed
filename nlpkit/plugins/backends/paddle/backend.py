"""The paddle backend."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.backend import Optimizer, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.helpers.cores import thread_count
from nlpkit.plugins.backends.attention import Attention
from nlpkit.plugins.backends.base import MOST_PINNED_BYTES, FrameworkBackend
from nlpkit.plugins.backends.gpu.attention import Spans
from nlpkit.plugins.backends.host import cpu_flags
from nlpkit.plugins.backends.paddle import cpu
from nlpkit.plugins.backends.paddle.arrays import PaddleArrays
from nlpkit.plugins.backends.paddle.attention import PaddleAttention
from nlpkit.plugins.backends.paddle.importing import (
    SELECTED_CARD,
    CUDAGraph,
    flash_attn_unpadded,
    paddle,
)
from nlpkit.plugins.backends.paddle.training import PaddleAdamW

functional = paddle.nn.functional


class _Memory:
    """Shows NumPy a tensor's memory, which Paddle's `numpy` method would copy."""

    def __init__(self, tensor: Tensor, kind: str = "f4") -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "shape": tuple(tensor.shape),
            "typestr": kind,
            "data": (tensor.data_ptr(), False),
        }


class PaddleBackend(FrameworkBackend):
    framework = paddle
    device_arrays = PaddleArrays
    gpu_advice = (
        "Check that nvidia-smi sees one, and that the paddle-gpu extra is installed "
        "in place of the paddle extra."
    )

    def __init__(self, device: str = "auto", precision: str = "auto", settings: Any = None) -> None:
        super().__init__(device, precision, settings)
        if self.device == "cpu" and self.precision in ("bf16", "fp16"):
            # Paddle has only fp32 on a CPU, so bf16 is for the kernels, which only predict.
            self.training_precision, self.dtype = "fp32", paddle.float32
            if precision == "fp16" or not self._wants_kernels or "avx512_bf16" not in cpu_flags():
                if precision != "auto":
                    raise NlpkitError(
                        f"Paddle can't compute in {precision} on this CPU. "
                        "Use --precision auto, or --backend torch."
                    )
                self.precision = "fp32"
        card = os.environ.get(SELECTED_CARD, "0").partition(",")[0] or "0"
        self._place = paddle.set_device(f"gpu:{card}" if self.device == "gpu" else "cpu")

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        if self.device == "cpu":
            described["fast_paths"] += ["gradients by matrix products"]
            described["fast_paths"] += ["MKL's AMD path"] * ("MKL_DEBUG_CPU_TYPE" in os.environ)
        else:
            described["fast_paths"] += ["fused attention", "no waits in a step"]
        count = paddle.device.cuda.device_count() if self._has_gpu() else 0
        return described | {
            "gpus": [paddle.device.cuda.get_device_name(n) for n in range(count)],
            "threads": thread_count(),
        }

    def _choose_attention(self) -> Attention:
        return PaddleAttention(self) if self.device == "cpu" else super()._choose_attention()

    @property
    def _may_record_dropout(self) -> bool:
        """Paddle's replay draws afresh for `dropout`, but not for its fused attention's."""
        return bool(self.is_training and self.settings.replay)

    def dot_product(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        scale: float,
        dropout: float = 0.0,
    ) -> Tensor:
        # The fused kernels give a mask no gradient, and a position bias needs one.
        trains_mask = mask is not None and not mask.stop_gradient
        if self.device == "cpu" or trains_mask or (dropout and self._may_record_dropout):
            return super().dot_product(queries, keys, values, mask, scale, dropout)
        # Given a scale, Paddle doesn't use its flash kernel.
        if abs((factor := scale * queries.shape[3] ** 0.5) - 1) > 1e-6:
            queries = queries * factor
        if mask is not None and mask.shape[2] != queries.shape[2]:
            mask = mask.expand([-1, -1, queries.shape[2], -1])
        parts = (x.transpose([0, 2, 1, 3]) for x in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(*parts, mask, dropout)
        return attended.transpose([0, 2, 1, 3])

    @cached_property
    def _gpu_has_flash(self) -> bool:
        is_built = sys.platform == "linux" and not paddle.is_compiled_with_rocm()
        return is_built and 8 <= paddle.device.cuda.get_device_capability()[0] <= 12

    def has_flash_attention(self, head_width: int) -> bool:
        fits = self.dtype != paddle.float32 and head_width % 8 == 0 and head_width <= 128
        return fits and not self._may_record_dropout and self._gpu_has_flash

    def flash_attention(
        self,
        parts: list[Tensor],
        queries: Spans,
        keys: Spans,
        scale: float,
        dropout: float,
        is_causal: bool,
    ) -> Tensor:
        spans = queries.bounds, keys.bounds, queries.longest, keys.longest
        return flash_attn_unpadded(*parts, *spans, scale, dropout, is_causal)[0]

    def openmp(self) -> tuple[str, Callable[[], int]]:
        threads = thread_count()
        return str(Path(paddle.__file__).with_name("libs") / "libiomp5.so"), lambda: threads

    def host_view(self, x: Tensor) -> Array:
        return np.asarray(_Memory(self.float32(x).contiguous()))

    def _has_gpu(self) -> bool:
        return bool(paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count())

    def _gpu_has_bf16(self) -> bool:
        return bool(paddle.device.cuda.get_device_capability()[0] >= 8)

    def _seed_gpu(self, seed: int) -> None:
        paddle.seed(seed)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else x.astype(dtype)

    def leaf(self, x: Tensor) -> Tensor:
        leaf = x.detach()
        leaf.stop_gradient = False
        return leaf

    def drop_gradients(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if not leaf.stop_gradient:
                leaf.clear_gradient(False)

    def copy_all(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        with paddle.no_grad():
            for target, source in zip(targets, sources, strict=True):
                paddle.assign(self.cast(source, target.dtype), target)

    def add_all(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        with paddle.no_grad():
            for target, source in zip(targets, sources, strict=True):
                target.add_(self.float32(source))

    def float32_copies(self, tensors: list[Tensor]) -> list[Tensor]:
        with paddle.no_grad():
            return [x.clone() if x.dtype == paddle.float32 else self.float32(x) for x in tensors]

    def _checkpoint(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        on_gpu = self.device == "gpu"
        return paddle.distributed.fleet.utils.recompute(
            function, x, use_reentrant=False, preserve_rng_state=on_gpu
        )

    def join(self, rank: int, world: int, local_rank: int) -> None:
        gpu = os.environ.setdefault(SELECTED_CARD, str(local_rank))
        if self.device == "gpu":
            if int(gpu) >= (count := paddle.device.cuda.device_count()):
                raise NlpkitError(f"There are only {count} GPUs here.")
            self._place = paddle.set_device(f"gpu:{gpu}")
        if not paddle.distributed.is_initialized():
            if "PADDLE_TRAINER_ID" not in os.environ:
                os.environ.update(_paddle_variables(rank, world))
            os.environ["PADDLE_DISTRI_BACKEND"] = "nccl" if self.device == "gpu" else "gloo"
            paddle.distributed.init_parallel_env()
        self.rank, self.world = rank, world

    def tensor(self, array: Array) -> Tensor:
        array = np.ascontiguousarray(array)
        on_gpu = isinstance(self._place, paddle.CUDAPlace)
        if not array.size or (on_gpu and array.nbytes > MOST_PINNED_BYTES):
            return paddle.to_tensor(array, place=self._place)
        if on_gpu:
            pinned = paddle.to_tensor(array, place=paddle.CUDAPinnedPlace())
            return pinned.cuda(self._place.get_device_id(), blocking=False)
        # Each `to_tensor` leaks a hundred bytes, which adds up in a server.
        tensor = paddle.empty(array.shape, array.dtype)
        np.copyto(np.asarray(_Memory(tensor, array.dtype.str)), array)
        return tensor

    def parameter(self, array: Array) -> Tensor:
        return paddle.nn.Parameter(self.tensor(array))

    def assign(self, parameter: Tensor, array: Array) -> None:
        with paddle.no_grad():
            paddle.assign(self.tensor(array), parameter)
        self.forget_prepared_weights()

    def numpy(self, x: Tensor) -> Array:
        return np.asarray((self.float32(x) if x.is_floating_point() else x).numpy())

    def read_later(self, x: Tensor) -> Callable[[], Array]:
        if not x.place.is_gpu_place():
            return super().read_later(x)
        x = self.float32(x.detach()) if x.is_floating_point() else x
        on_host, copied = x.contiguous().pin_memory(blocking=False), paddle.device.Event()
        copied.record()

        def collect() -> Array:
            copied.synchronize()
            return self.numpy(on_host)

        return collect

    def record(self, function: Callable[[], None], pool: Any = None) -> Callable[[], None]:
        graph = CUDAGraph(self._place, "thread_local", pool)
        graph.capture_begin()
        try:
            function()
        finally:
            graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def recording_pool(self) -> Any:
        return paddle.base.core.CUDAGraph.gen_new_memory_pool_id()

    def optimizer(self, groups: Sequence[tuple[list[Tensor], float]], clip: float) -> Optimizer:
        return PaddleAdamW(self, groups, clip)

    def take(self, table: Tensor, rows: Array | Tensor) -> Tensor:
        rows = self._indices(rows)
        if self.device == "cpu":  # where a gather's gradient is far slower
            return functional.embedding(rows, table)
        if rows.ndim == 1:
            return paddle.index_select(table, rows)
        return paddle.index_select(table, rows.reshape([-1])).reshape([*rows.shape, table.shape[1]])

    def put(self, table: Tensor, rows: Array | Tensor, values: Tensor, add: bool = False) -> Tensor:
        if add:
            return paddle.scatter_nd_add(table, self._indices(rows[:, None]), values)
        return paddle.scatter_(table, self._indices(rows), values)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        widens = weight.dtype != x.dtype and self.is_training and not self._is_recomputable
        if widens or (bias is not None and self._trains_on_cpu):
            return cpu.Linear.apply(x, weight, *[bias] * (bias is not None))
        y = paddle.matmul(x, self.cast(weight, x.dtype), transpose_y=True)
        if bias is None:
            return y
        # On a CPU, Paddle adds like shapes far faster than it broadcasts.
        return y + (bias.expand(y.shape) if self.device == "cpu" else bias)

    def _add_product(self, y: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
        return y + paddle.matmul(x * scale, weight, transpose_y=True)

    def _add_columns(self, y: Tensor, columns: Tensor, values: Tensor) -> Tensor:
        return paddle.index_add(y, columns, 1, values)

    def add_linear(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, dropout: float
    ) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.linear(x, weight, bias, residual=residual)
        y = self.dropout(self.linear(x, weight, bias), dropout)
        return residual + self.cast(y, residual.dtype)

    @property
    def _trains_on_cpu(self) -> bool:
        # Recomputing through a PyLayer crashes Paddle.
        return self.device == "cpu" and self.is_training and not self._is_recomputable

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        return paddle.matmul(self.lower(a), self.lower(b), transpose_y=transpose_b)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.layer_norm(x, weight, bias, eps)
        if self.device == "gpu":
            if bias is not None:  # Low-precision states may have float32 weights.
                return functional.layer_norm(x, weight.shape, weight, bias, eps)
            x = self.float32(x)
            return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt() * weight
        x = self.float32(x)
        if bias is None:
            # A product with ones is Paddle's quick way to average on a CPU.
            mean_square = paddle.matmul(x * x, x.new_full([x.shape[1], 1], 1 / x.shape[1]))
            return x * (mean_square + eps).rsqrt().expand(x.shape) * weight.expand(x.shape)
        if self._trains_on_cpu:
            return cpu.LayerNorm.apply(x, weight, bias, eps)
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def softmax(self, x: Tensor) -> Tensor:
        return functional.softmax(x)

    def log_softmax(self, x: Tensor) -> Tensor:
        if kernels := self._active_kernels():
            return kernels.log_softmax(x)
        x = self.float32(x)
        if self.device == "gpu":
            return functional.log_softmax(x)
        # Paddle's log_softmax takes time quadratic in the row's length on the CPU.
        shifted = x - x.max(-1, keepdim=True).detach()
        return shifted - shifted.exp().sum(-1, keepdim=True).log()

    def cross_entropy(self, logits: Tensor, labels: Array) -> Tensor:
        logits, targets = self.float32(logits), self._indices(labels)
        return functional.cross_entropy(logits, targets, reduction="none").reshape([-1])


def _paddle_variables(rank: int, world: int) -> dict[str, str]:
    """Translate the variables that torchrun or nlpkit's launcher sets into Paddle's."""
    # torchrun itself listens on MASTER_PORT, so Paddle takes the next one.
    port = int(os.environ["MASTER_PORT"]) + ("TORCHELASTIC_RUN_ID" in os.environ)
    endpoints = [f"{os.environ['MASTER_ADDR']}:{port + n}" for n in range(world)]
    return {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(world),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "MASTER_PORT": str(port),
    }
