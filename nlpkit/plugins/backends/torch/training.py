"""The optimizer and the loss on torch."""

from typing import Any

import torch

from nlpkit.core.backend import Tensor
from nlpkit.plugins.backends.optimizer import BETAS, EPSILON, ClippedAdamW


class TorchAdamW(ClippedAdamW):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._own_counts = self._counts.unbind()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        if self._backend.device == "gpu":
            return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        flat = (gradient.reshape(-1) for gradient in gradients)  # A CPU's norm is far slower.
        return torch.stack([torch.dot(part, part) for part in flat]).sum().sqrt()

    def _update(
        self, gradients: dict[int, Tensor], lr: float, divisor: Tensor, applies: Tensor, exact: bool
    ) -> None:
        skips, columns = 1 - applies, (self._parameters, gradients, self._means, self._squares)
        for decay in {self._decays[n] for n in gradients}:
            chosen = [n for n in gradients if self._decays[n] == decay]
            with torch.no_grad():
                torch._fused_adamw_(
                    *([tensors[n] for n in chosen] for tensors in columns),
                    max_exp_avg_sqs=[],
                    state_steps=[self._own_counts[n] for n in chosen],
                    lr=lr,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    weight_decay=decay,
                    eps=EPSILON,
                    amsgrad=False,
                    maximize=False,
                    grad_scale=divisor,
                    found_inf=skips,
                )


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
    left, right, added = (x if x is None else x.detach().contiguous().numpy() for x in (a, b, bias))
    product(out.numpy(), left, right, flips_a, flips_b, added)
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
