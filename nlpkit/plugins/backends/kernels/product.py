"""A float32 matrix product for training, where no operand lasts long enough to be kept packed."""

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.host import aligned
from nlpkit.plugins.backends.kernels.launching import (
    barrier,
    inlined,
    kernel,
    most_threads,
    my_share,
    thread_number,
)
from nlpkit.plugins.backends.kernels.tiles import ROWS, multiply, round_up
from nlpkit.plugins.backends.kernels.vectors import LANES, full, load, store

# A thread's block of the left operand stays in its second-level cache while the panels pass.
_DEPTH, _TILES = 512, 24
_NO_BIAS = np.empty(0, np.float32)


def product(
    out: Array, a: Array, b: Array, flips_a: bool, flips_b: bool, bias: Array | None = None
) -> None:
    """out = a @ b + bias, where a flipped operand is given as its transpose. All are in C order."""
    (rows, depth), (inner, columns) = a.shape[:: 1 - 2 * flips_a], b.shape[:: 1 - 2 * flips_b]
    if (
        (rows, columns) != out.shape
        or depth != inner
        or (bias is not None and len(bias) != columns)
    ):
        raise ValueError(f"{a.shape} and {b.shape} don't make {out.shape}")
    if not depth:
        out[:] = 0 if bias is None else bias
    threads = most_threads()
    lefts = aligned((threads, _TILES * ROWS, _DEPTH + 16), np.float32)  # an odd number of lines
    panels = aligned((round_up(columns) // LANES, min(depth, _DEPTH), LANES), np.float32)
    operands = a, b, flips_a, flips_b, _NO_BIAS if bias is None else bias
    kernel(_product)(threads, (out, *operands, lefts, panels))


def _product(
    out: Array,
    a: Array,
    b: Array,
    flips_a: bool,
    flips_b: bool,
    bias: Array,
    lefts: Array,
    panels: Array,
) -> None:
    (rows, columns), left = out.shape, lefts[thread_number()]
    whole, mine = a.shape[0] if flips_a else a.shape[1], my_share((rows + ROWS - 1) // ROWS)
    for k in range(0, whole, _DEPTH):
        depth = min(_DEPTH, whole - k)
        barrier()
        for panel in my_share(len(panels)):
            _copy(
                panels[panel],
                b,
                flips_b,
                k,
                panel * LANES,
                depth,
                min(LANES, columns - panel * LANES),
            )
        barrier()
        for first in range(mine.start * ROWS, min(rows, mine.stop * ROWS), len(left)):
            height = min(len(left), min(rows, mine.stop * ROWS) - first)
            _copy(left, a, flips_a, first, k, height, depth)
            for panel in range(len(panels)):
                column, right = panel * LANES, panels[panel][:depth]
                start = load(bias, (column,), columns - column) if len(bias) else full(0)
                for row in range(0, height, ROWS):
                    count = min(ROWS, height - row)
                    # Each tile prefetches a part of the next panel.
                    fetch = (panels.shape[1] * height + row * depth) * LANES // height, 1
                    sums = multiply(left, row, count, right, 0, 1, fetch)
                    for n in range(count):
                        place = first + row + n, column
                        before = load(out, place, columns - column) if k else start
                        store(out, place, columns - column, before + sums[n])


@inlined
def _copy(
    block: Array, x: Array, flips: bool, top: int, left: int, height: int, width: int
) -> None:
    """Fill a block's corner from x, or from its transpose."""
    if not flips:
        for i in range(height):
            for j in range(0, width, LANES):
                store(block, (i, j), block.shape[1] - j, load(x, (top + i, left + j), width - j))
        return
    for start in range(0, width, 16):
        for i in range(height):
            for j in range(start, min(start + 16, width)):
                block[np.uint64(i), np.uint64(j)] = x[np.uint64(left + j), np.uint64(top + i)]
