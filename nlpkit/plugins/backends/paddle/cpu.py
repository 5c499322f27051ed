"""Layers whose stock gradients are slow on Paddle's CPU build, which broadcasts and sums over
rows one element at a time. These do the same arithmetic as matrix products."""

from typing import Any

from nlpkit.core.backend import Tensor
from nlpkit.plugins.backends.paddle.importing import paddle


def _column_sums(x: Tensor) -> Tensor:
    return paddle.matmul(x.new_ones([1, x.shape[0]]), x).reshape([-1])


class Linear(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A frozen weight may be in bf16. It is kept so, and widened for each pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, *biases: Tensor) -> Tensor:
        context.trained = [not own.stop_gradient for own in (x, weight, *biases)]
        context.save_for_backward(weight, *[x] * context.trained[1])
        y = paddle.matmul(x, _widened(weight), transpose_y=True)
        return y.add_(biases[0].expand([x.shape[0], -1])) if biases else y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        (weight, *kept), (of_x, of_weight, *of_biases) = context.saved_tensor(), context.trained
        return (
            paddle.matmul(gradient, _widened(weight)) if of_x else None,
            paddle.matmul(gradient, kept[0], transpose_x=True) if of_weight else None,
            *(_column_sums(gradient) if own else None for own in of_biases),
        )


def _widened(weight: Tensor) -> Tensor:
    return weight if weight.dtype == paddle.float32 else weight.astype(paddle.float32)


class LayerNorm(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        context.save_for_backward(x, weight)
        context.eps, context.trained = eps, [not own.stop_gradient for own in (x, weight, bias)]
        return paddle.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = context.saved_tensor()
        width = x.shape[1]
        averager = x.new_full([width, 1], 1 / width)
        centred = x - paddle.matmul(x, averager)
        inverse_deviation = (paddle.matmul(centred * centred, averager) + context.eps).rsqrt()
        normal = centred * inverse_deviation
        projected = gradient * normal
        weighted_averager = weight.reshape([width, 1]) / width
        inner = gradient * weight - paddle.matmul(gradient, weighted_averager)
        inner -= normal * paddle.matmul(projected, weighted_averager)
        return (
            inner * inverse_deviation if context.trained[0] else None,
            _column_sums(projected) if context.trained[1] else None,
            _column_sums(gradient) if context.trained[2] else None,
        )
