"""The optimizer on torch."""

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
