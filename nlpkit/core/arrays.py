"""The small arrays that steer a computation: ids, indices, masks and a search's scores.

Code that is written on `backend.arrays`, which is named `xp` by convention, runs in NumPy on a CPU
and on the device on a GPU, where the host then needn't wait. Such code may use slices, `None` as an
index, arithmetic within one type, comparisons, and the methods `reshape`, `clip`, `sum`, `any`,
`all`, `cumsum` and `argmax`, with the axis by position. Integers are int64, and only `sum` takes
booleans as numbers.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nlpkit.core.tokens import Array

if TYPE_CHECKING:
    from nlpkit.core.backend import Backend, Tensor

Values: TypeAlias = Any
"""An array of a backend's `arrays`."""


class State:
    """An object whose attributes `Arrays.repeat` carries from one step to the next.

    Those are its arrays and tensors, and the ones in its dicts and in other `State` objects.
    """


class Arrays:
    """The functions in NumPy. Those that take no axis work along the last one."""

    on_device = False

    def __init__(self, backend: "Backend") -> None:
        self._backend = backend

    def upload(self, *arrays: Array) -> list[Values]:
        """Send host arrays to the device, all in one copy."""
        return list(arrays)

    def asarray(self, x: Array | Values) -> Values:
        return self.upload(x)[0] if isinstance(x, np.ndarray) else x

    def constant(self, array: Array) -> Values:
        """One of a model's few fixed arrays. It is uploaded only the first time."""
        return array

    def host(self, x: Values) -> Array:
        """Read an array. On a device, this waits for all the work before it."""
        return np.asarray(x)

    def tensor(self, x: Values) -> "Tensor":
        """An array as an operand of the backend's operations."""
        return self._backend.tensor(x) if isinstance(x, np.ndarray) else x

    def values(self, x: "Tensor") -> Values:
        """A tensor as an array, to be read only."""
        return self._backend.numpy(x)

    def edit(self, x: "Tensor", change: Callable[[Values], Values]) -> "Tensor":
        """Apply a function of arrays to a float32 tensor, which it may overwrite."""
        return self.tensor(change(self.values(x)))

    def top_k(self, x: "Tensor", k: int) -> tuple[Values, Values]:
        """Each row's k largest values, largest first, and their columns."""
        return self._backend.top_k(x, k)

    def bucket(self, size: int, least: int = 1) -> int:
        """The size to pad to. A device gains from having few shapes, and a CPU from exact ones."""
        return size

    def maybe(self, mask: Values) -> bool:
        """False only if no value is true. A device isn't asked, so the host never waits."""
        return bool(mask.any())

    def repeat(self, step: Callable[[], None], count: int, state: State, key: Hashable) -> None:
        """Call `step` that many times, or replay a recording of it.

        The step may change only the values in `state`. It reads nothing to the host, and apart from
        those values and the weights, all that it depends on is in `key`.
        """
        for _ in range(count):
            step()

    def arange(self, count: int) -> Values:
        return np.arange(count)

    def full(self, shape: Sequence[int], value: float) -> Values:
        """Booleans, integers or float32, as the value is."""
        return np.full(shape, value, np.float32 if isinstance(value, float) else None)

    def integers(self, x: Values) -> Values:
        return x.astype(np.int64)

    def floats(self, x: Values) -> Values:
        return x.astype(np.float32)

    def doubles(self, x: Values) -> Values:
        return x.astype(np.float64)

    def broadcast(self, x: Values, shape: Sequence[int]) -> Values:
        return np.broadcast_to(x, shape)

    def concat(self, parts: Sequence[Values], axis: int) -> Values:
        return np.concatenate(parts, axis)

    def pad(self, x: Values, shape: Sequence[int], value: float) -> Values:
        """Lengthen each axis at its end."""
        if tuple(x.shape) == tuple(shape):
            return x
        padded = np.full(shape, value, x.dtype)
        padded[tuple(map(slice, x.shape))] = x
        return padded

    def stack(self, first: Values, second: Values, value: float = -1) -> Values:
        """The rows of both, with the shorter of each other axis padded."""
        shape = list(map(max, first.shape[1:], second.shape[1:]))
        return self.concat([self.pad(x, [x.shape[0], *shape], value) for x in (first, second)], 0)

    def where(self, mask: Values, then: Values | float, otherwise: Values | float) -> Values:
        """A number takes the other operand's type. Two numbers make integers or float32."""
        if type(then) is float and type(otherwise) is float:
            then = np.float32(then)
        return np.where(mask, then, otherwise)

    def minimum(self, a: Values, b: Values) -> Values:
        return np.minimum(a, b)

    def max(self, x: Values) -> Values:
        return x.max(-1)

    def cummin(self, x: Values) -> Values:
        return np.minimum.accumulate(x, -1)

    def argsort(self, x: Values) -> Values:
        """Equal values keep their order."""
        return np.argsort(x, -1, kind="stable")

    def exp(self, x: Values) -> Values:
        return np.exp(x)

    def expm1(self, x: Values) -> Values:
        return np.expm1(x)

    def cos(self, x: Values) -> Values:
        return np.cos(x)

    def sin(self, x: Values) -> Values:
        return np.sin(x)

    def log(self, x: Values) -> Values:
        return np.log(x)

    def take(self, x: Values, rows: Array | Values) -> Values:
        """`x[rows]`, along the first axis."""
        return x[rows]

    def gather(self, x: Values, columns: Values) -> Values:
        """Each row's values in those columns. The other axes are broadcast."""
        return np.take_along_axis(x, columns, -1)

    def scatter(self, x: Values, columns: Values, new: Values | float, add: bool = False) -> Values:
        """Write to each row's columns, or add to them, perhaps in place.

        Values that are written to the same place must be equal.
        """
        x = np.ascontiguousarray(x)
        cells = np.arange(0, x.size, x.shape[-1]).reshape(*x.shape[:-1], 1) + columns
        if add:  # NumPy's fast path is for flat operands
            np.add.at(x.reshape(-1), cells.ravel(), np.broadcast_to(new, cells.shape).ravel())
        else:
            x.reshape(-1)[cells] = new
        return x

    def leading(self, mask: Values) -> Values:
        """How many values are true before the first false one."""
        return (self.integers(~mask).cumsum(-1) == 0).sum(-1)
