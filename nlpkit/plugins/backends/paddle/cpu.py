"""Layers whose stock gradients are slow on Paddle's CPU build, which broadcasts and sums over
rows one element at a time. These do the same arithmetic as matrix products."""

from typing import Any

from nlpkit.core.backend import Tensor
from nlpkit.plugins.backends.paddle.importing import paddle


def _column_sums(x: Tensor) -> Tensor:
    return paddle.matmul(x.new_ones([1, x.shape[0]]), x).reshape([-1])


class Linear(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return paddle.matmul(x, weight, transpose_y=True).add_(bias.expand([x.shape[0], -1]))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = context.saved_tensor()
        return (
            None if x.stop_gradient else paddle.matmul(gradient, weight),
            paddle.matmul(gradient, x, transpose_x=True),
            _column_sums(gradient),
        )


class LayerNorm(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        context.save_for_backward(x, weight)
        context.eps, context.trains_bias = eps, not bias.stop_gradient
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
            inner * inverse_deviation,
            _column_sums(projected),
            _column_sums(gradient) if context.trains_bias else None,
        )
