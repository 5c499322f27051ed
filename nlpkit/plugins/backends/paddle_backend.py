"""The paddle backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

import numpy as np

from nlpkit.core.backend import Optimizer, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends import paddle_cpu
from nlpkit.plugins.backends.eager import EagerBackend, PaddedRows
from nlpkit.plugins.backends.optimizer import ClippedAdamW
from nlpkit.plugins.backends.paddle_import import paddle

functional = paddle.nn.functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate=True),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": paddle.tanh,
}


class PaddleAdamW(ClippedAdamW):
    def __init__(
        self, groups: Sequence[tuple[list[Tensor], float]], clip: float, precision: str
    ) -> None:
        super().__init__(clip, precision)
        self._parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self._adamws = [
            paddle.optimizer.AdamW(parameters=parameters, weight_decay=float(decay))
            for parameters, decay in groups
            if parameters
        ]

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _gradient_norm(self) -> float:
        flat = [gradient.reshape([-1]) for gradient in self._gradients()]
        return float(paddle.add_n([paddle.matmul(g, g) for g in flat]).sqrt())

    def _update(self, lr: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            with paddle.no_grad():
                for gradient in self._gradients():
                    gradient.scale_(gradient_factor)
        for adamw in self._adamws:
            adamw.set_lr(lr)
            adamw.step()

    def _clear(self) -> None:
        for adamw in self._adamws:
            adamw.clear_grad(set_to_zero=False)


class PaddleBackend(EagerBackend):
    gpu_advice = (
        "Check that nvidia-smi sees one, and that the paddle-gpu extra is installed "
        "in place of the paddle extra."
    )
    _dtypes: ClassVar = {"fp32": paddle.float32, "bf16": paddle.bfloat16, "fp16": paddle.float16}

    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        super().__init__(device, precision)
        if self.device == "cpu" and self.precision != "fp32":
            raise NlpkitError(
                f"Paddle can't compute in {self.precision} on a CPU. "
                "Use --precision fp32, or --backend torch."
            )
        self._place = paddle.set_device(self.device)

    def _has_gpu(self) -> bool:
        return bool(paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count())

    def _fastest_precision(self) -> str:
        if self.device == "cpu":
            return "fp32"
        return "bf16" if paddle.device.cuda.get_device_capability()[0] >= 8 else "fp16"

    def _cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else x.astype(dtype)

    def _gradients(self, enabled: bool) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = paddle.set_grad_enabled(enabled)
        return context

    def _seed_gpu(self, seed: int) -> None:
        paddle.seed(seed)

    def _native_dropout(self, x: Tensor, rate: float) -> Tensor:
        return functional.dropout(x, rate)

    def tensor(self, array: Array) -> Tensor:
        return paddle.to_tensor(np.ascontiguousarray(array), place=self._place)

    def parameter(self, array: Array) -> Tensor:
        return paddle.nn.Parameter(self.tensor(array))

    def numpy(self, x: Tensor) -> Array:
        return np.asarray((self.float32(x) if x.is_floating_point() else x).numpy())

    def optimizer(self, groups: Sequence[tuple[list[Tensor], float]], clip: float) -> Optimizer:
        return PaddleAdamW(groups, clip, self.precision)

    def take(self, table: Tensor, rows: Array) -> Tensor:
        return functional.embedding(self.tensor(rows), table)

    def put(self, table: Tensor, rows: Array, values: Tensor, add: bool = False) -> Tensor:
        if add:
            return paddle.scatter_nd_add(table, self.tensor(rows[:, None]), values)
        return paddle.scatter_(table, self.tensor(rows), values)

    def _split(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        return list(paddle.split(x, sizes))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(list(parts), axis)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        if bias is not None and self._trains_on_cpu:
            y = paddle_cpu.Linear.apply(x, weight, bias)
        else:
            y = self.matmul(x, self._lower_weight(weight), transpose_b=True)
            y = y if bias is None else y + self._lower_weight(bias)
        return _ACTIVATIONS[activation](y) if activation else y

    @property
    def _trains_on_cpu(self) -> bool:
        return self.device == "cpu" and self._rng is not None

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        return paddle.matmul(self._lower(a), self._lower(b), transpose_y=transpose_b)

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        x = self.float32(x) if residual is None else self.float32(x) + residual
        if self._trains_on_cpu:
            return paddle_cpu.LayerNorm.apply(x, weight, bias, eps)
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def _mask(self, mask: Array, heads: int) -> Tensor:
        # On the CPU, broadcasting over heads costs more than the attention's matmuls.
        return super()._mask(mask.repeat(heads, axis=1) if self.device == "cpu" else mask, heads)

    # Paddle's transpose is slow on the CPU, so one lookup both pads and moves the heads.
    def _split_heads(self, qkv: Tensor, group: PaddedRows) -> tuple[Tensor, Tensor, Tensor]:
        lanes = 3 * group.heads
        cells = group.padded[:, None, :] * lanes + np.arange(lanes).reshape(3, 1, group.heads, 1)
        table = qkv.reshape([-1, qkv.shape[1] // lanes])
        return self.take(table, cells[0]), self.take(table, cells[1]), self.take(table, cells[2])

    def _merge_heads(self, x: Tensor, group: PaddedRows) -> Tensor:
        _, heads, longest, head_width = x.shape
        row, column = np.divmod(group.packed[:, None], longest)
        cells = (row * heads + np.arange(heads)) * longest + column
        return self.take(x.reshape([-1, head_width]), cells).reshape([len(cells), -1])

    def softmax(self, x: Tensor) -> Tensor:
        return functional.softmax(x)

    def log_softmax(self, x: Tensor) -> Tensor:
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

    def top_k(self, x: Tensor, k: int) -> tuple[Array, Array]:
        values, columns = x.topk(k)
        return self.numpy(values), self.numpy(columns)
