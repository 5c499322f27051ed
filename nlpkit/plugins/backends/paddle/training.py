"""The optimizer on Paddle."""

from typing import Any

from nlpkit.core.backend import Tensor
from nlpkit.plugins.backends.optimizer import BETAS, EPSILON, ClippedAdamW, buckets
from nlpkit.plugins.backends.paddle.importing import paddle

_kernels = paddle._C_ops


class PaddleAdamW(ClippedAdamW):
    """Calls Paddle's fused kernel directly, because Paddle's optimizer hides its moments."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        count = len(self._parameters)
        self._betas = self._backend.concat([self._number(b).reshape([1, 1]) for b in BETAS], 0)
        self._powers = self._counts.new_ones([2, count])
        self._own_powers = [[row[n : n + 1] for row in self._powers] for n in range(count)]

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        flat = [gradient.reshape([-1]) for gradient in gradients]
        if self._backend.device == "gpu":  # where a copy costs less than a launch for each
            squares = [_kernels.squared_l2_norm(paddle.concat(flat[own])) for own in buckets(flat)]
        else:
            squares = [paddle.matmul(part, part) for part in flat]
        return paddle.add_n(squares).sqrt().reshape([])

    def _update(
        self, gradients: dict[int, Tensor], lr: float, divisor: Tensor, applies: Tensor, exact: bool
    ) -> None:
        """The kernel's own `skip_update` waits for the GPU, so a skip is a step of zeros."""
        on_gpu = self._backend.device == "gpu"
        if not gradients or not (on_gpu or applies.item()):
            return
        with paddle.no_grad():
            if on_gpu:
                _divide_all(list(gradients.values()), divisor)
                _zero_all(list(gradients.values()), applies == 0)
            elif (factor := 1 / divisor.item()) != 1:
                for gradient in gradients.values():
                    gradient.scale_(factor)
            paddle.assign(self._betas ** self._counts.clip(min=1), self._powers)
            rate = applies.reshape([1]) * lr
            for n, gradient in gradients.items():
                moments = self._means[n], self._squares[n], None, *self._own_powers[n]
                _kernels.adamw_(
                    *(self._parameters[n], gradient, rate, *moments, None, None, *BETAS, EPSILON),
                    *(1.0, self._decays[n], True, False, 1000, False, True, False),
                )
            if on_gpu and exact:  # Undo the decay of a skipped step.
                for own, beta in zip((self._means, self._squares), BETAS, strict=True):
                    _divide_all([own[n] for n in gradients], applies + (1 - applies) * beta)


# Paddle has no foreach, but its operations for loss scaling take many tensors at once.


def _divide_all(tensors: list[Tensor], divisor: Tensor) -> None:
    _kernels.check_finite_and_unscale_(tensors, divisor.reshape([1]))


def _zero_all(tensors: list[Tensor], condition: Tensor) -> None:
    unused = [tensors[0].new_zeros([1], dtype=kind) for kind in ("float32", "int32", "int32")]
    _kernels.update_loss_scaling_(tensors, condition.reshape([1]), *unused, 1, 1, 2.0, 0.5, True)
