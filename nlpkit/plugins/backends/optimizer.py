"""Clipping, loss scaling and summing across processes, around a framework's AdamW kernel.

All of it happens on the device, so a step never waits. The host learns the outcome afterwards.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nlpkit.core.backend import Optimizer, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

BETAS, EPSILON = (0.9, 0.999), 1e-8
_STEPS_BEFORE_SCALE_GROWS = 1000
_BUCKET_VALUES = 1 << 24


class ClippedAdamW(Optimizer):
    """In fp16 the loss is scaled up so that small gradients survive, and overflows are skipped."""

    def __init__(
        self, backend: "FrameworkBackend", groups: Sequence[tuple[list[Tensor], float]], clip: float
    ) -> None:
        self._backend = backend
        self._clip = clip
        self._parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self._decays = [float(decay) for parameters, decay in groups for _ in parameters]
        self._means = [p.new_zeros(p.shape) for p in self._parameters]
        self._squares = [p.new_zeros(p.shape) for p in self._parameters]
        self._counts = backend.tensor(np.zeros(len(self._parameters), np.float32))
        """How many updates each parameter has had."""
        self._scales_loss = backend.precision == "fp16"
        self._scale = self._number(2.0**14 if self._scales_loss else 1.0)
        self._good_steps = self._number(0.0)
        self._last_used = list(range(len(self._parameters))), self._counts + 1

    def _number(self, value: float) -> Tensor:
        return self._counts.new_full([], value)

    def backward(self, loss: Tensor) -> None:
        self._backend.backward(loss * self._scale if self._scales_loss else loss)

    def clear(self) -> None:
        self._backend.mixed.clear(self._parameters)

    def step(self, lr: float) -> float:
        return self.start_step(lr, [])()[0]

    def start_step(self, lr: float, tallies: Sequence[Tensor | float]) -> Callable[[], list[float]]:
        """Queue `step`. The result gives its norm, and then each tally's sum over the processes."""
        ops = self._backend
        gradients = ops.mixed.gradients(self._parameters)
        mine, used = list(gradients), self._used(list(gradients))
        numbers = (self._number(x) if isinstance(x, int | float) else x.detach() for x in tallies)
        report = [ops.float32(x).reshape([-1]) for x in numbers]
        if ops.world > 1:
            gradients, (users, *report) = self._summed(gradients, [used, *report])
            used = users.clip(max=1)
        norm = self._norm(list(gradients.values())) if gradients else self._number(0.0)
        is_finite = ops.float32(norm < math.inf)
        self._counts.add_(updates := used * is_finite)
        divisor = self._scale.maximum(norm / self._clip) if self._clip else self._scale
        self._update({n: gradients.pop(n) for n in mine}, lr, divisor, is_finite, self._scales_loss)
        for n, gradient in gradients.items():  # Only the device knows if another process used it.
            self._update({n: gradient}, lr, divisor, updates[n], True)
        self.clear()
        ops.forget_prepared_weights()
        collect = ops.read_later(
            ops.concat([norm.reshape([1]), self._scale.reshape([1]), *report], 0)
        )
        if self._scales_loss:
            self._good_steps = (self._good_steps + 1) * is_finite
            grows = ops.float32(self._good_steps % _STEPS_BEFORE_SCALE_GROWS == 0)
            self._scale = self._scale * (0.5 + is_finite * (0.5 + grows))

        def outcome() -> list[float]:
            scaled_norm, scale, *sums = collect().tolist()
            if not math.isfinite(scaled_norm) and scale <= 1:
                raise NlpkitError(
                    "Training diverged: the gradients are not finite. "
                    "Lower --lr, or use --precision fp32."
                )
            return [scaled_norm / scale, *sums]

        return outcome

    def _used(self, numbers: list[int]) -> Tensor:
        """1 for each of these parameters, and 0 for the rest. It seldom changes between steps."""
        if self._last_used[0] != numbers:
            flags = np.isin(np.arange(len(self._parameters)), numbers).astype(np.float32)
            self._last_used = numbers, self._backend.tensor(flags)
        return self._last_used[1]

    def _summed(
        self, gradients: dict[int, Tensor], extras: list[Tensor]
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """All-reduce every parameter's gradient, and some more vectors, in a few large buckets."""
        ops = self._backend
        tensors = [
            gradients.pop(n) if n in gradients else mean.new_zeros(mean.shape)
            for n, mean in enumerate(self._means)
        ] + extras
        for bucket in buckets(tensors):
            flat = ops.concat([x.reshape([-1]) for x in tensors[bucket]], 0)
            ops.sum_across_processes(flat)
            shapes = [x.shape for x in tensors[bucket]]
            parts = flat.split(list(map(math.prod, shapes)))
            tensors[bucket] = [x.reshape(shape) for x, shape in zip(parts, shapes, strict=True)]
        return dict(enumerate(tensors[: -len(extras)])), tensors[-len(extras) :]

    def state(self) -> dict[str, Array]:
        numpy, moments = self._backend.numpy, enumerate([*self._means, *self._squares])
        return {f"moment{n}": numpy(moment) for n, moment in moments} | {
            "counts": numpy(self._counts).astype(np.int64),
            "scaling": np.array([numpy(self._scale), numpy(self._good_steps)], dtype=np.float64),
        }

    def restore(self, state: dict[str, Array]) -> None:
        for n, moment in enumerate([*self._means, *self._squares]):
            self._backend.assign(moment, state[f"moment{n}"])
        self._backend.assign(self._counts, state["counts"].astype(np.float32))
        if self._scales_loss:
            self._scale, self._good_steps = map(self._number, state["scaling"].tolist())

    @abstractmethod
    def _norm(self, gradients: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def _update(
        self, gradients: dict[int, Tensor], lr: float, divisor: Tensor, applies: Tensor, exact: bool
    ) -> None:
        """Divide the gradients, and take AdamW's step if `applies` is 1. The counts include it.

        If it is 0 the weights must not change. Nor may the moments, if `exact`. Otherwise the run
        has diverged, and they won't be used again.
        """


def buckets(tensors: Sequence[Tensor]) -> Iterator[slice]:
    """Runs of tensors that are worth joining into one."""
    start, size = 0, 0
    for stop, tensor in enumerate(tensors, 1):
        size += math.prod(tensor.shape)
        if size >= _BUCKET_VALUES or stop == len(tensors):
            yield slice(start, stop)
            start, size = stop, 0
