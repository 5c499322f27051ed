"""The optimizer and the loss on torch."""

from typing import Any

import numpy as np
import torch
from torch.optim.adamw import adamw

from nlpkit.core.backend import Tensor
from nlpkit.plugins.backends.optimizer import BETAS, EPSILON, ClippedAdamW


class TorchAdamW(ClippedAdamW):
    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _norm(self, gradients: list[Tensor]) -> float:
        flat = (gradient.reshape(-1) for gradient in gradients)
        return float(torch.stack([torch.dot(part, part) for part in flat]).sum().sqrt())

    def _update(self, gradients: dict[int, Tensor], lr: float, gradient_factor: float) -> None:
        ops = self._backend
        counts = ops.tensor(self._counts.astype(np.float32) - 1)
        for decay in set(self._decays):
            chosen = [n for n in gradients if self._decays[n] == decay]
            with torch.no_grad():
                adamw(
                    *(
                        [tensors[n] for n in chosen]
                        for tensors in (self._parameters, gradients, self._means, self._squares)
                    ),
                    max_exp_avg_sqs=[],
                    state_steps=[counts[n] for n in chosen],
                    fused=True,
                    grad_scale=ops.tensor(np.array([1 / gradient_factor], np.float32))[0],
                    amsgrad=False,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    lr=lr,
                    weight_decay=decay,
                    eps=EPSILON,
                    maximize=False,
                )


class CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """The forward pass keeps the probabilities, which then become the gradient in place."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logs = logits.log_softmax(-1, dtype=torch.float32)
        losses = -logs.gather(1, labels)[:, 0], -logs.mean(1)
        if context.needs_input_grad[0]:
            # Below this the exponential is a denormal number, which is very slow on a CPU.
            context.kept = logs.clamp_(min=-60).exp_(), labels, logits.dtype
        context.set_materialize_grads(False)
        return losses

    @staticmethod
    def backward(context: Any, label: Tensor | None, uniform: Tensor | None) -> tuple[Tensor, None]:
        gradient, labels, dtype = context.kept
        del context.kept
        label = gradient.new_zeros(len(gradient)) if label is None else label
        gradient.mul_((label if uniform is None else label + uniform)[:, None])
        if uniform is not None:
            gradient.sub_(uniform[:, None] / gradient.shape[1])
        return gradient.scatter_add_(1, labels, -label[:, None]).to(dtype), None
