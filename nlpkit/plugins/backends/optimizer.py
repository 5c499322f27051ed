"""Clipping, loss scaling and summing across processes, around a framework's AdamW kernel."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from nlpkit.core.backend import Optimizer, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.base import FrameworkBackend

BETAS, EPSILON = (0.9, 0.999), 1e-8
_STEPS_BEFORE_SCALE_GROWS = 1000


class ClippedAdamW(Optimizer):
    """In fp16 the loss is scaled up so that small gradients survive, and overflows are skipped."""

    def __init__(
        self, backend: FrameworkBackend, groups: Sequence[tuple[list[Tensor], float]], clip: float
    ) -> None:
        self._backend = backend
        self._clip = clip
        self._parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self._decays = [float(decay) for parameters, decay in groups for _ in parameters]
        self._means = [p.new_zeros(p.shape) for p in self._parameters]
        self._squares = [p.new_zeros(p.shape) for p in self._parameters]
        self._counts = np.zeros(len(self._parameters), dtype=np.int64)
        """How many updates each parameter has had."""
        self._scales_loss = backend.precision == "fp16"
        self._scale = 2.0**14 if self._scales_loss else 1.0
        self._good_steps = 0

    def backward(self, loss: Tensor) -> None:
        self._backend.backward(loss * self._scale)

    def step(self, lr: float) -> float:
        gradients = self._summed_gradients()
        norm = self._norm(list(gradients.values())) / self._scale if gradients else 0.0
        if math.isfinite(norm):
            shrink = self._clip / norm if 0 < self._clip < norm else 1.0
            self._counts[list(gradients)] += 1
            self._update(gradients, lr, shrink / self._scale)
            self._backend.forget_prepared_weights()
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
        self.clear()
        return norm

    def _summed_gradients(self) -> dict[int, Tensor]:
        """The gradients of the parameters that any process's loss used, by parameter number."""
        found = {n: p.grad for n, p in enumerate(self._parameters) if p.grad is not None}
        if self._backend.world == 1:
            return found
        summed = {}
        for n in sorted(set().union(*self._backend.exchange(set(found)))):
            summed[n] = found[n] if n in found else self._means[n].new_zeros(self._means[n].shape)
        self._backend.sum_across_processes(list(summed.values()))
        return summed

    def state(self) -> dict[str, Array]:
        moments = enumerate([*self._means, *self._squares])
        return {f"moment{n}": self._backend.numpy(moment) for n, moment in moments} | {
            "counts": self._counts.copy(),
            "scaling": np.array([self._scale, self._good_steps], dtype=np.float64),
        }

    def restore(self, state: dict[str, Array]) -> None:
        for n, moment in enumerate([*self._means, *self._squares]):
            self._backend.assign(moment, state[f"moment{n}"])
        self._counts = state["counts"].copy()
        if self._scales_loss:
            self._scale, self._good_steps = float(state["scaling"][0]), int(state["scaling"][1])

    @abstractmethod
    def _norm(self, gradients: list[Tensor]) -> float: ...

    @abstractmethod
    def _update(self, gradients: dict[int, Tensor], lr: float, gradient_factor: float) -> None: ...
