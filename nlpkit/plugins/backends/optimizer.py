"""Clipping and loss scaling around a framework's AdamW."""

import math
from abc import abstractmethod

from nlpkit.core.backend import Optimizer, Tensor
from nlpkit.core.errors import NlpkitError

_STEPS_BEFORE_SCALE_GROWS = 1000


class ClippedAdamW(Optimizer):
    """In fp16 the loss is scaled up so that small gradients survive, and overflows are skipped."""

    def __init__(self, clip: float, precision: str) -> None:
        self._clip = clip
        self._scales_loss = precision == "fp16"
        self._scale = 2.0**14 if self._scales_loss else 1.0
        self._good_steps = 0

    def backward(self, loss: Tensor) -> None:
        (loss * self._scale).backward()

    def step(self, lr: float) -> float:
        norm = self._gradient_norm() / self._scale
        if math.isfinite(norm):
            shrink = self._clip / norm if 0 < self._clip < norm else 1.0
            self._update(lr, shrink / self._scale)
            self._good_steps += 1
            if self._scales_loss and self._good_steps % _STEPS_BEFORE_SCALE_GROWS == 0:
                self._scale *= 2
        elif self._scale > 1:
            self._scale /= 2
            self._good_steps = 0
        else:
            raise NlpkitError(
                "Training diverged: the gradients are not finite. "
                "Lower --lr, or use --precision fp32."
            )
        self._clear()
        return norm

    @abstractmethod
    def _gradient_norm(self) -> float: ...

    @abstractmethod
    def _update(self, lr: float, gradient_factor: float) -> None: ...

    @abstractmethod
    def _clear(self) -> None: ...
