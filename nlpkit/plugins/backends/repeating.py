"""Repeat a step from a recording, which outlives the batch that it was made for."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import ref

from nlpkit.core.arrays import State
from nlpkit.core.backend import Tensor

if TYPE_CHECKING:
    from nlpkit.plugins.backends.arrays import DeviceArrays
    from nlpkit.plugins.backends.base import FrameworkBackend

_MOST_RECORDINGS = 128

_Place = tuple[dict[Any, Any], Any]
"""Where a tensor is held: a dict or an object's attributes, and its key."""


@dataclass
class _Recording:
    buffers: list[Tensor]
    replay: Callable[[], None] | None = None


class Repeater(threading.local):
    """A recording works on fixed addresses, so a state is moved into an arena before it runs.

    All recordings share that arena, which is therefore as large as the largest state. A state stays
    in it until its shapes change or another batch takes a turn.
    """

    def __init__(self, backend: "FrameworkBackend", xp: "DeviceArrays") -> None:
        self._backend, self._xp = backend, xp
        self._arena: Tensor = None
        self._tenant: Callable[[], State | None] = lambda: None
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._pool: Any = None
        self._weights_version = backend.weights_version

    def repeat(self, step: Callable[[], None], count: int, state: State, key: Hashable) -> None:
        if self._weights_version != self._backend.weights_version:
            self._weights_version = self._backend.weights_version
            self._recordings.clear()  # they read copies of the old weights
        tensors = self._tensors(state)
        key = key, *((tuple(x.shape), x.dtype) for x in tensors)
        if key not in self._recordings:
            # Shapes that come only once aren't worth recording, and libraries warm up meanwhile.
            self._remember(key, _Recording([]))
            for _ in range(count):
                step()
            return
        recording = self._recordings[key]
        if not recording.buffers:
            recording.buffers = self._buffers(tensors)
        self._remember(key, recording)
        buffers = recording.buffers
        if self._tenant() is not state or not all(map(_is_same, tensors, buffers)):
            self._vacate()
            self._tenant = ref(state)
            self._settle(state, buffers)

        def settled_step() -> None:
            step()
            self._settle(state, buffers)

        if recording.replay is None:
            # A step leaves nothing in its own memory, so all can share it. It dies with the last.
            if not any(other.replay for other in self._recordings.values()):
                self._pool = self._backend.recording_pool()
            recording.replay = self._backend.record(settled_step, self._pool)
        for _ in range(count):
            recording.replay()

    def _remember(self, key: Hashable, recording: _Recording) -> None:
        self._recordings[key] = recording
        self._recordings.move_to_end(key)
        if len(self._recordings) > _MOST_RECORDINGS:
            self._recordings.popitem(last=False)

    def _places(self, holder: State | dict[Any, Any]) -> Iterator[_Place]:
        held = holder if isinstance(holder, dict) else vars(holder)
        for name, value in held.items():
            if isinstance(value, State | dict):
                yield from self._places(value)
            elif isinstance(value, self._backend.framework.Tensor):
                yield held, name

    def _tensors(self, state: State) -> list[Tensor]:
        return [held[name] for held, name in self._places(state)]

    def _buffers(self, tensors: list[Tensor]) -> list[Tensor]:
        starts = self._xp.offsets([math.prod(x.shape) * x.element_size() for x in tensors])
        if self._arena is None or self._arena.shape[0] < starts[-1]:
            self._vacate()
            self._recordings = OrderedDict((key, _Recording([])) for key in self._recordings)
            self._arena = None  # so that the new one can have its memory
            kind = self._backend.framework.uint8
            self._arena = tensors[0].new_empty([starts[-1] * 3 // 2], dtype=kind)
        parts = zip(tensors, starts, strict=False)
        return [self._xp.carve(self._arena, start, x.shape, x.dtype) for x, start in parts]

    def _is_in_arena(self, x: Tensor) -> bool:
        return bool(0 <= x.data_ptr() - self._arena.data_ptr() < self._arena.shape[0])

    def _vacate(self) -> None:
        """Give the state that is in the arena memory of its own."""
        for held, name in self._places(self._tenant() or {}):
            if self._is_in_arena(held[name]):
                held[name] = held[name].clone()
        self._tenant = lambda: None

    def _settle(self, state: State, buffers: list[Tensor]) -> None:
        """Copy the state's values to the buffers, and have it hold those."""
        moves = []
        for (held, name), buffer in zip(self._places(state), buffers, strict=True):
            x, held[name] = held[name], buffer
            if list(x.shape) != list(buffer.shape) or x.dtype != buffer.dtype:
                raise ValueError(f"A repeated step changed the shape or type of {name}.")
            if not _is_same(x, buffer):
                # It may be a view of another buffer, which is about to be overwritten.
                moves.append((buffer, x.clone() if self._is_in_arena(x) else x))
        for buffer, x in moves:
            self._xp.copy(buffer, x)


def _is_same(x: Tensor, buffer: Tensor) -> bool:
    return x is buffer or (x.data_ptr() == buffer.data_ptr() and x.is_contiguous())
