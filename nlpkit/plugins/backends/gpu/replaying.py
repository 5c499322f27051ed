"""Replay a model's uncached pass, forward and backward, from a recording for each size bucket."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nlpkit.core.backend import Tensor
from nlpkit.plugins.backends.precision import Holders, Pairs, by_type

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

MOST_CELLS = 16384
"""A larger batch keeps the GPU busy for longer than the host takes to launch its work."""
_MOST_RECORDINGS = 64

Work = Callable[[], None]


@dataclass
class _Recording:
    numbers: Tensor
    """Where it reads a batch's description."""
    is_warm: bool = False
    """Whether its passes have run unrecorded, which also shows which weights they use."""
    forward: Work | None = None
    backward: Work | None = None
    gradients: Pairs = field(default_factory=list)


class Replayer:
    """One model's recordings. They share a pool, and buffers for the states and the gradients.

    So their memory is that of the largest, and only one at a time can await its backward pass. Any
    other pass runs unrecorded, as does a bucket's first, with the same result and dropout.
    """

    def __init__(self, backend: "FrameworkBackend", width: int) -> None:
        self._ops, self._width, self._lock = backend, width, threading.Lock()
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool: Any = None
        self._buffers: dict[Hashable, Tensor] = {}

    def run(
        self,
        key: Hashable,
        compute: Callable[[Tensor], Tensor],
        numbers: Tensor,
        cells: int,
        weights: Holders,
    ) -> Tensor:
        """`compute(numbers)`, which is [cells, width]. It depends on `key` and `weights` too."""
        ops, trains = self._ops, self._ops.framework.is_grad_enabled()
        key = key, trains, ops.is_training
        is_full = key not in self._recordings and len(self._recordings) == _MOST_RECORDINGS
        if is_full or ops.awaits_backward(self):
            return compute(numbers)
        with self._lock:
            if key not in self._recordings:
                self._recordings[key] = _Recording(numbers.clone())
            recording = self._recordings[key]
            states = self._buffer("states", numbers, [MOST_CELLS, self._width])[:cells]
            ops.mixed.refresh()
            ops.copy_all([recording.numbers], [numbers])
            if not trains:

                def predict() -> None:
                    ops.copy_all([states], [compute(recording.numbers)])

                self._recorded(recording, predict, None)[0]()
                recording.is_warm = True
                return states.clone()
            gradient = self._buffer("gradient", numbers, [MOST_CELLS, self._width])[:cells]
            passes = self._training_passes(recording, compute, weights, states, gradient)
            forward, backward = self._recorded(recording, *passes)
            forward()

        def pass_back(found: Tensor) -> None:
            assert backward is not None
            ops.copy_all([gradient], [found])
            backward()
            ops.mixed.add(recording.gradients)
            recording.is_warm = True

        return ops.deferring_backward(states.clone(), pass_back, self)

    def _training_passes(
        self,
        recording: _Recording,
        compute: Callable[[Tensor], Tensor],
        weights: Holders,
        states: Tensor,
        gradient: Tensor,
    ) -> tuple[Work, Work]:
        ops = self._ops
        graph: list[tuple[Tensor, Pairs]] = []

        def forward() -> None:
            with ops.mixed.standing_in(weights) as leaves:
                graph[:] = [(computed := compute(recording.numbers), leaves)]
            ops.copy_all([states], [computed.detach()])

        def backward() -> None:
            computed, leaves = graph.pop()
            found = ops.framework.autograd.grad(
                [computed], [leaf for _, leaf in leaves], [gradient], allow_unused=True
            )
            # The pool's memory is reused, so the gradients are moved to buffers that persist.
            recording.gradients, moves, seen = [], [], set()
            for (weight, _), own in zip(leaves, found, strict=True):
                if own is not None:
                    name: Hashable = id(weight), own.dtype
                    while name in seen:  # The weight was used more than once.
                        name = (name,)
                    seen.add(name)
                    buffer = self._buffer(name, own, own.shape, own.dtype)
                    recording.gradients.append((weight, buffer))
                    moves.append((buffer, own))
            for pairs in by_type(moves):
                ops.copy_all(*map(list, zip(*pairs, strict=True)))

        return forward, backward

    def _recorded(
        self, recording: _Recording, forward: Work, backward: Work | None
    ) -> tuple[Work, Work | None]:
        if not recording.is_warm:
            return forward, backward
        if recording.forward is None:
            try:
                self._pool = self._ops.recording_pool() if self._pool is None else self._pool
                recording.forward = self._ops.record(forward, self._pool)
                recording.backward = backward and self._ops.record(backward, self._pool)
            except BaseException:  # If memory ran out, the pool's may help.
                self._recordings, self._pool = {}, None
                raise
        return recording.forward, recording.backward

    def _buffer(self, name: Hashable, like: Tensor, shape: list[int], dtype: Any = None) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = like.new_empty(shape, dtype=dtype or self._ops.framework.float32)
        return self._buffers[name]
