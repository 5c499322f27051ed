"""The array functions that Paddle spells in its own way."""

from collections.abc import Callable, Hashable

from nlpkit.core.arrays import Arrays, State, Values
from nlpkit.plugins.backends.arrays import DeviceArrays
from nlpkit.plugins.backends.paddle.importing import paddle


class PaddleArrays(DeviceArrays):
    """Paddle gathers and scatters no booleans, so those go by way of integers."""

    def copy(self, target: Values, source: Values) -> None:
        paddle.assign(source.contiguous(), target)  # `copy_` would wait for the device

    def argsort(self, x: Values) -> Values:
        if x.shape[0] > 1:
            return super().argsort(x)
        # Paddle sorts a single row with Thrust, which waits for the device.
        return super().argsort(self.concat([x, x], 0))[:1]

    def repeat(self, step: Callable[[], None], count: int, state: State, key: Hashable) -> None:
        """Before Paddle 3.4, a recorded gather or scatter would read memory that was freed."""
        is_old = (paddle.version.major, paddle.version.minor) == ("3", "3")
        (Arrays if is_old else DeviceArrays).repeat(self, step, count, state, key)

    def _select(self, x: Values, rows: Values) -> Values:
        return paddle.index_select(x, rows, 0)

    def _gather(self, x: Values, columns: Values) -> Values:
        if x.dtype == paddle.bool:
            return self._gather(x.astype(paddle.int32), columns) > 0
        return paddle.take_along_axis(x, columns, -1, broadcast=False)

    def _scatter(self, x: Values, columns: Values, new: Values, add: bool) -> Values:
        if x.dtype == paddle.bool:
            return self._scatter(x.astype(paddle.int32), columns, new.astype(paddle.int32), add) > 0
        # With broadcast=False, Paddle would read the columns to check them.
        return x.put_along_axis_(columns, new, -1, "add" if add else "assign")
