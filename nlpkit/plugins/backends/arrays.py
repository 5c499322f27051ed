"""`Arrays` for the torch and paddle backends: views of tensors on a CPU, and tensors on a GPU."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from nlpkit.core.arrays import Arrays, State, Values
from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array
from nlpkit.helpers.padding import bucket_size, padded_tensor
from nlpkit.plugins.backends.repeating import Repeater

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

_ALIGNMENT = 256
_TYPES = {bool: "bool", int: "int64", float: "float32"}


class HostArrays(Arrays):
    """NumPy, on the tensors' own memory."""

    _backend: "FrameworkBackend"

    def values(self, x: Tensor) -> Values:
        return self._backend.host_view(x)

    def edit(self, x: Tensor, change: Callable[[Values], Values]) -> Tensor:
        x = x.contiguous()
        changed = change(view := self.values(x))
        return x if changed is view else self.tensor(changed)


class DeviceArrays(Arrays, ABC):
    """No function here reads the device, and only `upload` copies to it."""

    on_device = True
    _backend: "FrameworkBackend"

    def __init__(self, backend: "FrameworkBackend") -> None:
        super().__init__(backend)
        self._framework = backend.framework
        self._repeater = Repeater(backend, self)
        # Recordings refer to these constants, so none is ever freed.
        self._ranges = [backend.tensor(np.arange(4096))]
        self._constants: dict[Hashable, Tensor] = {}

    def upload(self, *arrays: Array) -> list[Values]:
        if len(arrays) == 1:
            return [self._backend.tensor(arrays[0])]
        starts = self.offsets([array.nbytes for array in arrays])
        packed = np.empty(starts[-1], np.uint8)
        for array, start in zip(arrays, starts, strict=False):
            np.ndarray(array.shape, array.dtype, packed, start)[...] = array
        sent = self._backend.tensor(packed)
        parts = zip(arrays, starts, strict=False)
        return [self.carve(sent, start, array.shape, self._type(array)) for array, start in parts]

    @staticmethod
    def offsets(sizes: Sequence[int]) -> list[int]:
        """Where parts of these sizes start in one block of bytes, and last the block's size."""
        return [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]

    @staticmethod
    def carve(block: Tensor, offset: int, shape: Sequence[int], dtype: Any) -> Tensor:
        """A tensor in the memory of a block of bytes."""
        if not (size := math.prod(shape)):
            return block.new_zeros(list(shape), dtype=dtype)
        typed = block.view(dtype)  # before slicing, as Paddle's view misplaces a slice
        first = offset // typed.element_size()
        return typed[first : first + size].reshape(list(shape))

    def _type(self, like: Array | float) -> Any:
        name = like.dtype.name if isinstance(like, np.ndarray) else _TYPES[type(like)]
        return getattr(self._framework, name)

    def constant(self, array: Array) -> Values:
        if (key := (array.tobytes(), (array.shape, array.dtype))) not in self._constants:
            self._constants[key] = self._backend.tensor(array)
        return self._constants[key]

    def host(self, x: Values) -> Array:
        return x if isinstance(x, np.ndarray) else self._backend.numpy(x)

    def values(self, x: Tensor) -> Values:
        return x

    def top_k(self, x: Tensor, k: int) -> tuple[Values, Values]:
        if k == 1:  # topk leaves the order of ties open
            columns = x.argmax(-1)[:, None]
            return self.gather(x, columns), columns
        values, columns = x.topk(k)
        return values, columns

    def bucket(self, size: int, least: int = 1) -> int:
        """1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
        return bucket_size(max(int(size), least), 2)

    def maybe(self, mask: Values) -> bool:
        return True

    def repeat(self, step: Callable[[], None], count: int, state: State, key: Hashable) -> None:
        if self._backend.settings.replay:
            return self._repeater.repeat(step, count, state, key)
        super().repeat(step, count, state, key)

    def arange(self, count: int) -> Values:
        if count > self._ranges[-1].shape[0]:
            self._ranges.append(self._backend.tensor(np.arange(2 * count)))
        return self._ranges[-1][:count]

    def full(self, shape: Sequence[int], value: float) -> Values:
        return self._ranges[0].new_full(list(shape), value, dtype=self._type(value))

    def _operand(self, x: Values | float, like: Values | float) -> Values:
        """A framework would upload a number, so each is kept as a tensor."""
        if not isinstance(x, int | float):
            return x
        dtype = self._type(x) if isinstance(like, int | float) else like.dtype
        if (x, dtype) not in self._constants:
            self._constants[x, dtype] = self._ranges[0].new_full([], x, dtype=dtype)
        return self._constants[x, dtype]

    def integers(self, x: Values) -> Values:
        return self._backend.cast(x, self._framework.int64)

    def floats(self, x: Values) -> Values:
        return self._backend.float32(x)

    def doubles(self, x: Values) -> Values:
        return self._backend.cast(x, self._framework.float64)

    def broadcast(self, x: Values, shape: Sequence[int]) -> Values:
        return x if list(x.shape) == list(shape) else x.expand(list(shape))

    def concat(self, parts: Sequence[Values], axis: int) -> Values:
        return self._backend.concat(parts, axis)

    def pad(self, x: Values, shape: Sequence[int], value: float) -> Values:
        return padded_tensor(self._backend, x, shape, value)

    def where(self, mask: Values, then: Values | float, otherwise: Values | float) -> Values:
        operands = self._operand(then, otherwise), self._operand(otherwise, then)
        return self._framework.where(mask, *operands)

    def minimum(self, a: Values, b: Values) -> Values:
        return self._framework.minimum(a, b)

    def max(self, x: Values) -> Values:
        return x.amax(-1)

    def cummin(self, x: Values) -> Values:
        return self._framework.cummin(x, x.ndim - 1)[0]

    def argsort(self, x: Values) -> Values:
        x = self.integers(x) if x.dtype == self._framework.bool else x
        return self._framework.argsort(x, stable=True)

    def exp(self, x: Values) -> Values:
        return x.exp()

    def expm1(self, x: Values) -> Values:
        return x.expm1()

    def cos(self, x: Values) -> Values:
        return x.cos()

    def sin(self, x: Values) -> Values:
        return x.sin()

    def log(self, x: Values) -> Values:
        return x.log()

    def take(self, x: Values, rows: Array | Values) -> Values:
        rows = self.asarray(rows)
        if rows.ndim == 1:
            return self._select(x, rows)
        return self._select(x, rows.reshape([-1])).reshape([*rows.shape, *x.shape[1:]])

    def gather(self, x: Values, columns: Values) -> Values:
        rows = list(map(max, x.shape[:-1], columns.shape[:-1]))
        return self._gather(*(self.broadcast(own, [*rows, own.shape[-1]]) for own in (x, columns)))

    def scatter(self, x: Values, columns: Values, new: Values | float, add: bool = False) -> Values:
        shape = [*x.shape[:-1], columns.shape[-1]]
        columns, new = (self.broadcast(own, shape) for own in (columns, self._operand(new, x)))
        return self._scatter(x.contiguous(), columns, new, add)

    @abstractmethod
    def copy(self, target: Values, source: Values) -> None:
        """Overwrite the target's memory."""

    @abstractmethod
    def _select(self, x: Values, rows: Values) -> Values: ...

    @abstractmethod
    def _gather(self, x: Values, columns: Values) -> Values: ...

    @abstractmethod
    def _scatter(self, x: Values, columns: Values, new: Values, add: bool) -> Values: ...
