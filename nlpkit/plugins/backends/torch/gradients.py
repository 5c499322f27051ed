"""Operations with gradients of their own, which are faster or keep less than torch's."""

from typing import Any

import torch

from nlpkit.core.backend import Tensor


class Float32Linear(torch.autograd.Function):  # type: ignore[misc]
    """A linear layer that may use nlpkit's own product, and widens a bf16 weight for each pass."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, on_kernels: bool
    ) -> Tensor:
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)
        context.product = _kernel_product if on_kernels else _torch_product
        return context.product(x, weight.float(), False, True, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = context.saved_tensors, context.needs_input_grad
        return (
            context.product(gradient, weight.float(), False, False) if needs[0] else None,
            context.product(gradient, x, True, False) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
            None,
        )


def _torch_product(
    a: Tensor, b: Tensor, flips_a: bool, flips_b: bool, bias: Tensor = None
) -> Tensor:
    a, b = a.T if flips_a else a, b.T if flips_b else b
    return a @ b if bias is None else torch.addmm(bias, a, b)


def _kernel_product(
    a: Tensor, b: Tensor, flips_a: bool, flips_b: bool, bias: Tensor = None
) -> Tensor:
    from nlpkit.plugins.backends.kernels.product import product  # Numba is slow to import.

    out = a.new_empty(a.shape[flips_a], b.shape[not flips_b])
    left, right = (x.detach().contiguous().numpy() for x in (a, b))
    product(
        out.numpy(), left, right, flips_a, flips_b, bias if bias is None else bias.detach().numpy()
    )
    return out


class TwoLinears(torch.autograd.Function):  # type: ignore[misc]
    """A frozen layer and an adapter's first, whose gradients for x add up within a product."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, frozen: Tensor, bias: Tensor | None, down: Tensor
    ) -> tuple[Tensor, Tensor]:
        context.save_for_backward(x, frozen, down)
        return _torch_product(x, frozen, False, True, bias), x @ down.T

    @staticmethod
    def backward(context: Any, wide: Tensor, narrow: Tensor) -> tuple[Tensor | None, ...]:
        (x, frozen, down), needs = context.saved_tensors, context.needs_input_grad
        of_x = (wide @ frozen).addmm_(narrow, down) if needs[0] else None
        return of_x, None, wide.sum(0) if needs[2] else None, narrow.T @ x


class RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    """On a CPU, torch's own is twenty operations in float32, and keeps three times the memory."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The result has the weight's type."""
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
        scales = (lengths.square() / x.shape[1] + eps).rsqrt()
        normal = (x * scales).to(weight.dtype)
        # The next layer keeps the result, from which this can be recovered if no weight is tiny.
        context.divides = bool(weight.abs().min() > 1e-6)
        result = normal * weight
        context.save_for_backward(result if context.divides else normal, scales, weight)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        kept, scales, weight = context.saved_tensors
        normal = kept / weight if context.divides else kept
        products = gradient * normal
        along = (products @ weight[:, None]) / len(weight)
        of_weight = products.sum(0) if context.needs_input_grad[1] else None
        return (gradient * weight).addcmul_(normal, along, value=-1) * scales, of_weight, None


class Gate(torch.autograd.Function):  # type: ignore[misc]
    """`activate(x) * factors`. The backward pass activates x again, which saves keeping that."""

    @staticmethod
    def forward(context: Any, x: Tensor, activate: Any, factors: Tensor) -> Tensor:
        context.save_for_backward(x, factors)
        context.activate = activate
        return activate(x).mul_(factors)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        x, factors = context.saved_tensors
        with torch.enable_grad():
            activated = context.activate(x := x.detach().requires_grad_())
        [of_x] = torch.autograd.grad(activated, x, gradient * factors)
        return of_x, None, activated.detach().mul_(gradient)


class Turn(torch.autograd.Function):  # type: ignore[misc]
    """`Backend.turn`, with no copies between. Its gradient is the opposite turn."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, heads: int, cos: Tensor, sin: Tensor, interleaved: bool
    ) -> Tensor:
        context.turn = heads, cos, sin, interleaved
        return _turned(x, heads, cos, sin, interleaved, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        heads, cos, sin, interleaved = context.turn
        return _turned(gradient, heads, cos, sin, interleaved, -1), None, None, None, None


def _turned(
    x: Tensor, heads: int, cos: Tensor, sin: Tensor, interleaved: bool, sign: int
) -> Tensor:
    out, half = x.clone(), x.shape[2] // 2
    halves = (
        (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    )
    out[:, :heads].mul_(cos)
    for own, partner in (halves, halves[::-1]):
        out[:, :heads, own].addcmul_(x[:, :heads, partner], sin[..., own], value=sign)
    return out


class CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """The forward pass keeps the probabilities, which then become the gradient in place."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logs = logits.log_softmax(-1, dtype=torch.float32)
        losses = -logs.gather(1, labels)[:, 0], -logs.mean(1)
        if context.needs_input_grad[0]:
            # Below this the exponential is a denormal number, which is very slow on a CPU.
            context.save_for_backward(logs.clamp_(min=-60).exp_(), labels)
            context.dtype = logits.dtype
        context.set_materialize_grads(False)
        return losses

    @staticmethod
    def backward(context: Any, label: Tensor | None, uniform: Tensor | None) -> tuple[Tensor, None]:
        (gradient, labels), dtype = context.saved_tensors, context.dtype
        label = gradient.new_zeros(len(gradient)) if label is None else label
        gradient.mul_((label if uniform is None else label + uniform)[:, None])
        if uniform is not None:
            gradient.sub_(uniform[:, None] / gradient.shape[1])
        return gradient.scatter_add_(1, labels, -label[:, None]).to(dtype), None
