"""The matrix product and the exponential that every kernel is built on."""

import math
from typing import Any

from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.kernels.launching import inlined
from nlpkit.plugins.backends.kernels.vectors import (
    HAS_VNNI,
    LANES,
    accumulate,
    full,
    half,
    if_above,
    item_size,
    load,
    never_inline,
    power_of_two,
    prefetch,
    rounded,
    widen,
)

Vector = Any
Tile = Any  # a tuple of ROWS vectors
ROWS = 6  # a tile's rows; `_add` has a variable for each
RUN = 4
"""Without VNNI, int8 products are summed in int16 for this many words, and only then widened."""
LOG2_E = math.log2(math.e)


def round_up(count: int, unit: int = LANES) -> int:
    return -(-count // unit) * unit


@inlined
def multiply(
    left: Array, row: int, rows: int, right: Array, column: int, per_word: int, fetch: Any
) -> Tile:
    """left[row : row + rows] @ right[:, column : column + LANES], for up to ROWS rows.

    A word of `right` holds `per_word` numbers. Meanwhile it prefetches `right`: `fetch` is the
    first item's number, and the items to advance with each word.
    """
    never_inline()  # or a caller's constants push the sums out to memory
    if rows == 1:  # each call is compiled for its own number of rows
        return _multiply(left, row, 1, right, column, per_word, fetch)
    if rows <= 4:
        return _multiply(left, row, 4, right, column, per_word, fetch)
    return _multiply(left, row, ROWS, right, column, per_word, fetch)


@inlined
def _multiply(
    left: Array, row: int, rows: int, right: Array, column: int, per_word: int, fetch: Any
) -> Tile:
    zero, (ahead, pace) = full(0), fetch
    sums = zero, zero, zero, zero, zero, zero
    if item_size(left) == 1 and not HAS_VNNI:
        for run in range(len(right) // RUN):
            for n in range(RUN):
                prefetch(right, (0, ahead + run * RUN * pace + n * LANES))
            sums = _add_run(sums, left, row, rows, run * RUN, right)
    elif item_size(left) == 4 and per_word == 2:  # on a CPU with no bf16 products
        for k in range(len(right)):
            _prefetch(right, ahead + k * pace, pace)
            factors = load(right, (k, column), LANES)
            sums = _add(sums, left, row, rows, 2 * k, half(factors, 0))
            sums = _add(sums, left, row, rows, 2 * k + 1, half(factors, 1))
    else:
        for k in range(len(right)):
            _prefetch(right, ahead + k * pace, pace)
            sums = _add(sums, left, row, rows, k, load(right, (k, column), LANES))
    return sums


@inlined
def _prefetch(right: Array, item: int, pace: int) -> None:
    if pace > 16:  # which is more than a cache line
        prefetch_vector(right, 0, item)
    else:
        prefetch(right, (0, item))


@inlined
def _add(sums: Tile, left: Array, row: int, rows: int, k: int, factors: Vector) -> Tile:
    a, b, c, d, e, f = sums
    a = accumulate(left, (row, 0), k, a, factors)
    if rows > 1:
        b = accumulate(left, (row + 1, 0), k, b, factors)
        c = accumulate(left, (row + 2, 0), k, c, factors)
        d = accumulate(left, (row + 3, 0), k, d, factors)
    if rows > 4:
        e = accumulate(left, (row + 4, 0), k, e, factors)
        f = accumulate(left, (row + 5, 0), k, f, factors)
    return a, b, c, d, e, f


@inlined
def _add_run(sums: Tile, left: Array, row: int, rows: int, k: int, right: Array) -> Tile:
    """For a `right` of LANES columns. It goes a row at a time, which needs fewer registers."""
    a, b, c, d, e, f = sums
    at = k * LANES
    factors = (
        load(right, (0, at), LANES),
        load(right, (0, at + LANES), LANES),
        load(right, (0, at + 2 * LANES), LANES),
        load(right, (0, at + 3 * LANES), LANES),
    )
    a = widen(a, _run(left, row, k, factors))
    if rows > 1:
        b = widen(b, _run(left, row + 1, k, factors))
        c = widen(c, _run(left, row + 2, k, factors))
        d = widen(d, _run(left, row + 3, k, factors))
    if rows > 4:
        e = widen(e, _run(left, row + 4, k, factors))
        f = widen(f, _run(left, row + 5, k, factors))
    return a, b, c, d, e, f


@inlined
def _run(left: Array, row: int, k: int, factors: tuple[Vector, ...]) -> Vector:
    sums = full(0)
    for n in range(RUN):
        sums = accumulate(left, (row, 0), k + n, sums, factors[n])
    return sums


@inlined
def larger(a: Vector, b: Vector) -> Vector:
    return if_above(b, a, b, a)


@inlined
def prefetch_vector(x: Array, row: int, column: int) -> None:
    for line in range(0, LANES, 16):
        prefetch(x, (row, column + line))


@inlined
def smaller(a: Vector, b: Vector) -> Vector:
    return if_above(a, b, b, a)


@inlined
def exp2(x: Vector) -> Vector:
    """For x up to 127, within 2e-7 of the value. Below -100 it is 0, as denormals are slow."""
    whole = rounded(x)
    f = x - whole
    series = ((0.00132764872 * f + 0.00967554668) * f + 0.0555071328) * f + 0.240221196
    return if_above(-100, x, 0, ((series * f + 0.693146967) * f + 1) * power_of_two(whole))
