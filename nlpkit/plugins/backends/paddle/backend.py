"""The paddle backend."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nlpkit.core.backend import Heads, Optimizer, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.helpers.cores import thread_count
from nlpkit.plugins.backends.attention import Padding
from nlpkit.plugins.backends.compiled import CompiledBackend
from nlpkit.plugins.backends.host import has_bf16
from nlpkit.plugins.backends.optimizer import BETAS, EPSILON, ClippedAdamW
from nlpkit.plugins.backends.paddle import cpu
from nlpkit.plugins.backends.paddle.importing import paddle

functional = paddle.nn.functional

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate=True),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": paddle.tanh,
}


class PaddleAdamW(ClippedAdamW):
    """Paddle's fused kernel, called directly: its optimizer class keeps the moments to itself."""

    def _drop_gradient(self, parameter: Tensor) -> None:
        parameter.clear_gradient(False)

    def _norm(self, gradients: list[Tensor]) -> float:
        flat = [gradient.reshape([-1]) for gradient in gradients]
        return float(paddle.add_n([paddle.matmul(g, g) for g in flat]).sqrt())

    def _update(self, gradients: dict[int, Tensor], lr: float, gradient_factor: float) -> None:
        rate = paddle.full([1], lr, "float32")
        with paddle.no_grad():
            for n, gradient in gradients.items():
                if gradient_factor != 1:
                    gradient.scale_(gradient_factor)
                powers = (paddle.full([1], beta ** self._counts[n], "float32") for beta in BETAS)
                moments = self._means[n], self._squares[n], None, *powers
                paddle._C_ops.adamw_(
                    *(self._parameters[n], gradient, rate, *moments, None, None, *BETAS, EPSILON),
                    *(1.0, self._decays[n], True, False, 1000, False, False, False),
                )


class _Memory:
    """A tensor's own, for NumPy. Paddle's `numpy` copies it."""

    def __init__(self, tensor: Tensor, kind: str = "f4") -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "shape": tuple(tensor.shape),
            "typestr": kind,
            "data": (tensor.data_ptr(), False),
        }


class PaddleBackend(CompiledBackend):
    gpu_advice = (
        "Check that nvidia-smi sees one, and that the paddle-gpu extra is installed "
        "in place of the paddle extra."
    )
    _dtypes: ClassVar = {"fp32": paddle.float32, "bf16": paddle.bfloat16, "fp16": paddle.float16}

    def __init__(self, device: str = "auto", precision: str = "auto", settings: Any = None) -> None:
        super().__init__(device, precision, settings)
        if self.device == "cpu" and self.precision != "fp32" and not self._has_kernels:
            if precision != "auto":
                raise NlpkitError(
                    f"Paddle can't compute in {precision} on this CPU. "
                    "Use --precision auto, or --backend torch."
                )
            self.precision = "fp32"
        self._place = paddle.set_device(self.device)

    def _has_gpu(self) -> bool:
        return bool(paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count())

    def _fastest_precision(self) -> str:
        if self.device == "cpu":
            return "bf16" if has_bf16() else "fp32"
        return "bf16" if paddle.device.cuda.get_device_capability()[0] >= 8 else "fp16"

    def _float_precision(self) -> str:
        """On a CPU, Paddle has only fp32. bf16 serves the kernels, and so not training."""
        return "fp32" if self.device == "cpu" else super()._float_precision()

    def __str__(self) -> str:
        """As a run shows it."""
        return super().__str__().replace("cpu, in bf16", "cpu, in fp32")

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        if self.device == "cpu":
            described["fast_paths"] += ["gradients by matrix products"]
            described["fast_paths"] += ["MKL's AMD path"] * ("MKL_DEBUG_CPU_TYPE" in os.environ)
        count = paddle.device.cuda.device_count() if self._has_gpu() else 0
        return described | {
            "version": paddle.__version__,
            "gpus": [paddle.device.cuda.get_device_name(n) for n in range(count)],
            "threads": thread_count(),
        }

    def _openmp(self) -> tuple[str, Callable[[], int]]:
        threads = thread_count()
        return str(Path(paddle.__file__).with_name("libs") / "libiomp5.so"), lambda: threads

    def _records_gradients(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def _view(self, x: Tensor) -> Array:
        return np.asarray(_Memory(self.float32(x).contiguous()))

    def _empty(self, rows: int, columns: int) -> Tensor:
        return paddle.empty([rows, columns], paddle.float32)

    def _cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else x.astype(dtype)

    def _gradients(self, enabled: bool) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = paddle.set_grad_enabled(enabled)
        return context

    def _seed_gpu(self, seed: int) -> None:
        paddle.seed(seed)

    def _native_dropout(self, x: Tensor, rate: float) -> Tensor:
        return functional.dropout(x, rate)

    def _recomputed(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        on_gpu = self.device == "gpu"
        return paddle.distributed.fleet.utils.recompute(
            function, x, use_reentrant=False, preserve_rng_state=on_gpu
        )

    def join(self, rank: int, world: int, local_rank: int) -> None:
        gpu = os.environ.setdefault("FLAGS_selected_gpus", str(local_rank))
        if not paddle.distributed.is_initialized():
            if "PADDLE_TRAINER_ID" not in os.environ:
                os.environ.update(_paddle_variables(rank, world))
            os.environ["PADDLE_DISTRI_BACKEND"] = "nccl" if self.device == "gpu" else "gloo"
            paddle.distributed.init_parallel_env()
        if self.device == "gpu":
            self._place = paddle.set_device(f"gpu:{gpu}")
        self.rank, self.world = rank, world

    def _sum_across(self, x: Tensor) -> None:
        paddle.distributed.all_reduce(x)

    def tensor(self, array: Array) -> Tensor:
        array = np.ascontiguousarray(array)
        if self.device == "gpu" or not array.size:
            return paddle.to_tensor(array, place=self._place)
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

    def optimizer(self, groups: Sequence[tuple[list[Tensor], float]], clip: float) -> Optimizer:
        return PaddleAdamW(self, groups, clip)

    def take(self, table: Tensor, rows: Array | Tensor) -> Tensor:
        return functional.embedding(self._indices(rows), table)

    def put(self, table: Tensor, rows: Array, values: Tensor, add: bool = False) -> Tensor:
        if add:
            return paddle.scatter_nd_add(table, self.tensor(rows[:, None]), values)
        return paddle.scatter_(table, self.tensor(rows), values)

    def _split(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        return list(paddle.split(x, sizes))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(list(parts), axis)

    def _own_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        activate = _ACTIVATIONS[activation]
        if bias is not None and self._trains_on_cpu:
            return activate(cpu.Linear.apply(x, weight, bias))
        y = self.matmul(x, self._lower_weight(weight), transpose_b=True)
        if bias is not None:
            # Paddle adds like shapes far faster than it broadcasts.
            y = y + self._lower_weight(bias).expand(y.shape)
        return activate(y)

    @property
    def _trains_on_cpu(self) -> bool:
        # Recomputing through a PyLayer crashes Paddle.
        return self.device == "cpu" and self._rng is not None and not self.settings.recompute

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        return paddle.matmul(self.lower(a), self.lower(b), transpose_y=transpose_b)

    def _own_layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        x = self.float32(x)
        if bias is None:
            # A product with ones is Paddle's quick way to average on a CPU.
            mean_square = paddle.matmul(x * x, x.new_full([x.shape[1], 1], 1 / x.shape[1]))
            return x * (mean_square + eps).rsqrt().expand(x.shape) * weight.expand(x.shape)
        if self._trains_on_cpu:
            return cpu.LayerNorm.apply(x, weight, bias, eps)
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def _mask(self, sees: Array, heads: Heads, queries: int) -> Tensor | None:
        if self.device != "cpu" or sees.all():
            return super()._mask(sees, heads, queries)
        # On the CPU, broadcasting in each layer costs more than the attention's matmuls.
        shape = [len(sees), heads.count, queries, sees.shape[2]]
        return self.tensor(np.where(sees[:, None], np.float32(0), np.float32(-np.inf))).expand(
            shape
        )

    # Paddle's transpose is slow on the CPU, so one lookup both pads and moves the heads.
    def _padding(self, padded: Array, packed: Array, heads: int, parts: int) -> Padding:
        rows, longest = padded.shape
        stripes = np.arange(parts * heads).reshape(parts, 1, heads, 1)
        pad = [self.tensor(cells) for cells in padded[:, None, :] * parts * heads + stripes]
        row, column = np.divmod(packed[:, None], longest)
        unpad = self.tensor((row * heads + np.arange(heads)) * longest + column)
        return Padding(len(packed), (rows, heads, longest), pad, unpad)

    def _split_heads(self, x: Tensor, padding: Padding, parts: int) -> list[Tensor]:
        table = x.reshape([padding.tokens * parts * padding.shape[1], -1])
        return [functional.embedding(cells, table) for cells in padding.pad]

    def _merge_heads(self, x: Tensor, padding: Padding) -> Tensor:
        merged = functional.embedding(padding.unpad, x.reshape([-1, x.shape[3]]))
        return merged.reshape([padding.tokens, -1])

    def _scatter(self, table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return paddle.scatter_(table, rows, values)

    def softmax(self, x: Tensor) -> Tensor:
        return functional.softmax(x)

    def _own_log_softmax(self, x: Tensor) -> Tensor:
        # Paddle's own takes time quadratic in the row's length on the CPU.
        x = self.float32(x)
        shifted = x - x.max(-1, keepdim=True).detach()
        return shifted - shifted.exp().sum(-1, keepdim=True).log()

    def cross_entropy(self, logits: Tensor, labels: Array) -> Tensor:
        losses = functional.cross_entropy(
            self.float32(logits), self.tensor(labels), reduction="none"
        )
        return losses.reshape([-1])

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def sum(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.sum(axis)

    def max(self, x: Tensor, axis: int = -1) -> Tensor:
        return x.amax(axis)


def _paddle_variables(rank: int, world: int) -> dict[str, str]:
    """What Paddle's launcher would have set, from what torchrun's or ours did."""
    # torchrun's own store holds the port that it names.
    port = int(os.environ["MASTER_PORT"]) + ("TORCHELASTIC_RUN_ID" in os.environ)
    endpoints = [f"{os.environ['MASTER_ADDR']}:{port + n}" for n in range(world)]
    return {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(world),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "MASTER_PORT": str(port),
    }
