"""Replay a decoding step's layers, as the Python around a kernel takes longer than a few rows do.

As with a CUDA graph, a recording keeps its own inputs, and each step's are copied into those.
"""

import copy
import mmap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.kernels.launching import Recording, most_threads
from nlpkit.plugins.backends.kernels.plans import KernelCache
from nlpkit.plugins.backends.rotary import Rotation

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

# A recording holds every layer's activations, so there are few, and they are of few rows.
_MOST_ROWS, _MOST_RECORDINGS = 48, 4
_SEEN_ONCE, _NOT_ONLY_KERNELS = object(), object()

Layers = Sequence[Callable[..., Tensor]]


def repeat_layers(ops: "FrameworkBackend", layers: Layers, x: Tensor, plans: Any) -> Tensor:
    leaves = _leaves(plans)
    replays = next((leaf.replays for leaf in leaves if isinstance(leaf, KernelCache)), None)
    if replays is None or x.shape[0] > _MOST_ROWS:
        return ops.layers(layers, x, *plans)
    inputs = [ops.host_view(x), *(leaf for leaf in leaves if isinstance(leaf, np.ndarray))]
    sizes = (leaf for leaf in leaves if isinstance(leaf, int))
    key = most_threads(), *sizes, *(array.shape for array in inputs)
    if isinstance(found := replays.get(key), _Replay):
        return ops.tensor(found(inputs))
    if found is _SEEN_ONCE:
        replay = _Replay(ops, layers, inputs[0], plans)
        replays[key] = replay if replay.is_whole else _NOT_ONLY_KERNELS
        return ops.tensor(replay.output.copy())
    if found is None:
        if len(replays) == _MOST_RECORDINGS:
            del replays[next(iter(replays))]
        replays[key] = _SEEN_ONCE
    return ops.layers(layers, x, *plans)


class _Replay:
    def __init__(self, ops: "FrameworkBackend", layers: Layers, rows: Array, plans: Any) -> None:
        x, plans, self._recording = ops.tensor(rows.copy()), _copied(plans), Recording()
        arrays = (leaf for leaf in _leaves(plans) if isinstance(leaf, np.ndarray))
        self._inputs = [ops.host_view(x), *arrays]
        token = Recording.current.set(self._recording)
        try:
            self.output = ops.host_view(ops.layers(layers, x, *plans))
        finally:
            Recording.current.reset(token)

    @property
    def is_whole(self) -> bool:
        """Whether the kernels did all the work, as the framework's operations can't be replayed.

        Then each tensor that a kernel read is an earlier one's output, which is its first argument.
        """
        known = {self._inputs[0].ctypes.data}
        for out, *arguments in self._recording.arguments:
            if any(_is_tensor(own) and own.ctypes.data not in known for own in arguments):
                return False
            known.add(out.ctypes.data)
        return self.output.ctypes.data in known

    def __call__(self, inputs: list[Array]) -> Array:
        for own, new in zip(self._inputs, inputs, strict=True):
            own[...] = new
        self._recording.replay()
        return self.output.copy()


def _is_tensor(argument: Any) -> bool:
    """Whether it is a view of a tensor, and not an array of the kernels' own."""
    base = getattr(argument, "base", None)
    return base is not None and not isinstance(base, np.ndarray | mmap.mmap)


def _leaves(plan: Any) -> list[Any]:
    if isinstance(plan, Rotation):
        return [plan.cos, plan.sin]
    if isinstance(plan, (tuple, list)):
        return [leaf for part in plan for leaf in _leaves(part)]
    return [plan]


def _copied(plan: Any) -> Any:
    if isinstance(plan, Rotation):
        plan = copy.copy(plan)
        plan.cos, plan.sin = plan.cos.copy(), plan.sin.copy()
    if isinstance(plan, (tuple, list)):
        return getattr(plan, "_make", type(plan))(map(_copied, plan))
    return plan.copy() if isinstance(plan, np.ndarray) else plan
