"""A linear layer, with its bias, its activation and the residual in the same pass."""

import math

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.helpers.mapped import StoredWeight
from nlpkit.plugins.backends.host import HugePages
from nlpkit.plugins.backends.kernels.launching import (
    barrier,
    inlined,
    kernel,
    most_threads,
    my_share,
    thread_number,
)
from nlpkit.plugins.backends.kernels.tiles import (
    LOG2_E,
    ROWS,
    RUN,
    Vector,
    exp2,
    larger,
    multiply,
    prefetch_vector,
    round_up,
    smaller,
)
from nlpkit.plugins.backends.kernels.vectors import (
    HAS_VNNI,
    LANES,
    from_integers,
    full,
    highest,
    item_size,
    load,
    rounded,
    store,
    total,
)

ACTIVATIONS = {
    name: n for n, name in enumerate((None, "gelu", "relu", "gelu_tanh", "silu", "tanh"))
}
_, _GELU, _RELU, _GELU_TANH, _SILU, _TANH = ACTIVATIONS.values()
_STORAGE = {"fp32": np.float32, "bf16": np.uint16, "int8": np.uint8}
_BIAS, _SCALE, _SUM = range(3)
_MEMORY = HugePages()
_NO_RESIDUAL = np.empty((0, 0), np.float32)
# Rows are converted this many at a time, which stay in the CPU's caches while the weights pass.
_BLOCK, _FEW = 64 * ROWS, 4
# An int16 sums 2 * RUN products of a byte and a weight. It can't overflow if the weights of each
# sign add up to 128 at most, as 255 * 128 < 2**15, and rounding adds at most a half to each.
_MOST_IN_A_RUN = 128 - RUN
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


class Linear:
    """The weight is kept as panels of LANES outputs, in the order in which they are read.

    In int8 each output has its own scale and each token its own range, so that a result doesn't
    depend on its batch.
    """

    def __init__(self, weight: StoredWeight, bias: Array | None, precision: str) -> None:
        self._run, self._storage = kernel(_linear, precision), _STORAGE[precision]
        self.outputs, self._inputs = weight.shape
        depth = round_up(self._inputs * np.dtype(self._storage).itemsize, 4 * RUN) // 4
        self._panels = _MEMORY.empty((round_up(self.outputs) // LANES, depth, LANES))
        self._terms = np.zeros((3, round_up(self.outputs)), np.float32)
        self._terms[_BIAS, : self.outputs] = 0 if bias is None else bias
        rows = np.empty((most_threads(), LANES, round_up(self._inputs)), self._storage)
        words, step = (
            (self._panels.view(np.int32), rows.view(np.int32)),
            round_up(weight.block_rows),
        )
        for first in range(0, self.outputs, step):
            block = weight[first : first + step]
            kernel(_pack, precision)(len(rows), (*words, rows, block, first, self._terms))

    def __call__(
        self, out: Array, x: Array, activation: str | None, residual: Array | None
    ) -> None:
        if x.shape[1:] != (self._inputs,) or (residual is not None and residual.shape != out.shape):
            raise ValueError(f"{x.shape} doesn't fit a weight of {self.outputs, self._inputs}")
        # Each thread converts a few rows for itself, which is quicker than waiting for the others.
        shape = (most_threads(), len(x)) if len(x) <= _FEW else (1, min(len(x), _BLOCK))
        shape = shape[0], round_up(shape[1], ROWS)
        left = np.empty((*shape, round_up(self._inputs)), self._storage)
        inputs = x, left, np.empty((*shape, 2), np.float32), self._panels, self._terms
        added = _NO_RESIDUAL if residual is None else residual
        self._run(most_threads(), (out, *inputs, ACTIVATIONS[activation], added))


@inlined
def _extremes(x: Array, row: int) -> tuple[float, float]:
    """A row's minimum and maximum. Both are NaN if a value isn't finite, or int8 would hide it."""
    low = high = faults = full(0)
    for j in range(0, x.shape[1], LANES):
        values = load(x, (row, j), x.shape[1] - j)
        low, high, faults = smaller(low, values), larger(high, values), faults + values * 0
    return total(faults) - highest(0 - low), total(faults) + highest(high)


@inlined
def _heaviest_run(weight: Array, row: int) -> float:
    """The largest sum of weights of one sign whose products `multiply` adds in one int16."""
    most = np.float32(0)
    for start in range(0, weight.shape[1], 4 * RUN):
        for first in (start, start + 2):
            size = net = np.float32(0)
            for n in range(2 * RUN):
                j = first + n // 2 * 4 + n % 2
                value = weight[row, np.uint64(j)] if j < weight.shape[1] else np.float32(0)
                size, net = size + abs(value), net + value
            most = max(most, size + abs(net))
    return float(most / 2)


def _pack(
    panels: Array, words: Array, rows: Array, weight: Array, first: int, terms: Array
) -> None:
    """`weight` holds the outputs from `first` on.

    Each thread converts a panel's weights in `rows`, of which `words` is an int32 view.
    """
    (outputs, inputs), me = weight.shape, thread_number()
    for panel in my_share((outputs + LANES - 1) // LANES):
        for lane in range(LANES):
            n = min(panel * LANES + lane, outputs - 1)
            scale, sums = 1.0, full(0)
            if item_size(rows) == 1:
                low, high = _extremes(weight, n)
                scale = max(-low, high, 1e-12) / 127
                if not HAS_VNNI:
                    scale = max(scale, _heaviest_run(weight, n) / _MOST_IN_A_RUN)
            for j in range(0, inputs, LANES):
                values = load(weight, (n, j), inputs - j)
                if item_size(rows) == 1:
                    values = rounded(values * (1 / scale))
                    sums = sums + values
                store(rows, (me, lane, j), LANES, values)
            terms[_SCALE, first + n], terms[_SUM, first + n] = scale, scale * total(sums)
        for k in range(panels.shape[1]):
            for lane in range(LANES):
                panels[first // LANES + panel, k, lane] = words[me, lane, k]


def _linear(
    out: Array,
    x: Array,
    all_left: Array,
    all_ranges: Array,
    panels: Array,
    terms: Array,
    activation: int,
    residual: Array,
) -> None:
    panel_count, depth, _ = panels.shape
    alone = len(x) <= _FEW
    left, ranges = all_left[thread_number() * alone], all_ranges[thread_number() * alone]
    for start in range(0, len(x), _BLOCK):
        rows = min(_BLOCK, len(x) - start)
        tiles = (rows + ROWS - 1) // ROWS
        if start:
            barrier()
        # The rows that only fill a tile are copies, as stray bits could be slow denormals.
        for row in range(1 if rows == 1 else _FEW) if alone else my_share(tiles * ROWS):
            _convert(left, ranges, row, x, start + min(row, rows - 1))
        if not alone:
            barrier()
        for task in my_share(panel_count * tiles):
            panel, tile = divmod(task, tiles)
            # Each of a panel's tiles prefetches a part of the next panel.
            fetch = (tiles + tile) * depth * LANES // tiles, LANES // tiles + 1
            count, column = min(ROWS, rows - tile * ROWS), panel * LANES
            for n in range(count * (len(residual) > 0)):
                prefetch_vector(residual, start + tile * ROWS + n, column)
            sums = multiply(left, tile * ROWS, count, panels[panel], 0, 4 // item_size(left), fetch)
            for n in range(count):
                y, row = sums[n], tile * ROWS + n
                if item_size(left) == 1:
                    y = from_integers(y) * load(terms, (_SCALE, column), LANES) * ranges[row, 1]
                    y = y + load(terms, (_SUM, column), LANES) * ranges[row, 0]
                y = activate(
                    y + load(terms, (_BIAS, column), LANES), activation, item_size(left) == 1
                )
                if len(residual):
                    y = y + load(residual, (start + row, column), out.shape[1] - column)
                store(out, (start + row, column), out.shape[1] - column, y)


@inlined
def _convert(left: Array, ranges: Array, place: int, x: Array, row: int) -> None:
    """Convert a row to the weight's type. In int8 a value is `low + step * byte`."""
    low, step = 0.0, 1.0
    if item_size(left) == 1:
        low, high = _extremes(x, row)
        step = max(high - low, 1e-12) / 255
        low = np.rint(low / step) * step  # so that zero stays zero
        ranges[place, 0], ranges[place, 1] = low, step
    for j in range(0, x.shape[1], LANES):
        values = load(x, (row, j), x.shape[1] - j)
        prefetch_vector(x, row + 2, j)
        if item_size(left) == 1:
            values = larger(smaller(rounded(values * (1 / step) - low / step), 255), 0)
        store(left, (place, j), LANES, values)


@inlined
def activate(x: Vector, activation: int, roughly: bool) -> Vector:
    if not activation:
        return x
    if activation == _RELU:
        return larger(x, 0)
    if activation == _GELU and roughly:
        # Fitted to t Φ(-t) from 0 to 4. Its error of 2e-4 is far below a step of int8.
        t = smaller(larger(x, 0 - x), 4)
        series = ((0.0006374884 * t - 0.007300895) * t + 0.0279984) * t - 0.02705234
        return larger(x, 0) - t * (4 - t) * ((series * t - 0.06659353) * t + 0.1251595)
    if activation == _GELU:
        # The polynomial is fitted to log2 Φ(-t) from 0 to 6, and gives gelu within 2e-7.
        t = larger(x, 0 - x)
        t = smaller(t, 6)
        series = ((2.7663986e-05 * t - 0.000720493914) * t + 0.00791633331) * t - 0.0531510914
        return larger(x, 0) - t * exp2(
            ((series * t - 0.458969843) * t - 1.1511367) * t - 0.999999351
        )
    gate = x
    if activation == _GELU_TANH:
        gate = (0.044715 * x * x + 1) * x * _TANH_SLOPE
    elif activation == _TANH:
        gate = 2 * x
    sigmoid = 1 / (1 + exp2(larger(gate, -60) * -LOG2_E))
    return 2 * sigmoid - 1 if activation == _TANH else x * sigmoid
