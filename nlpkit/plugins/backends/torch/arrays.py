"""The array functions that torch spells in its own way."""

from nlpkit.core.arrays import Values
from nlpkit.plugins.backends.arrays import DeviceArrays


class TorchArrays(DeviceArrays):
    def copy(self, target: Values, source: Values) -> None:
        target.copy_(source)

    def _select(self, x: Values, rows: Values) -> Values:
        return x.index_select(0, rows)

    def _gather(self, x: Values, columns: Values) -> Values:
        return x.gather(-1, columns)

    def _scatter(self, x: Values, columns: Values, new: Values, add: bool) -> Values:
        return (x.scatter_add_ if add else x.scatter_)(-1, columns, new)
