"""The matrix product and the exponential that every kernel is built on."""

import math
from typing import Any

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.kernels.launching import inlined
from nlpkit.plugins.backends.kernels.vectors import (
    LANES,
    accumulate,
    full,
    if_above,
    load,
    power_of_two,
    prefetch,
    rounded,
)

Vector = Any
ROWS = 6  # a tile's rows; `multiply` has a variable for each
LOG2_E = math.log2(math.e)


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array aligned to a cache line, as a load across two lines takes twice the time."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


def round_up(count: int, unit: int = LANES) -> int:
    return -(-count // unit) * unit


@inlined
def multiply(
    left: Array, row: int, right: Array, first: int, column: int, depth: int, ahead: int, pace: int
) -> tuple[Vector, ...]:
    """left[row : row + ROWS, :depth] @ right[first : first + depth, column : column + LANES].

    Meanwhile it prefetches `right` from its item number `ahead`, `pace` items a step.
    """
    a = b = c = d = e = f = full(0)
    for k in range(depth):
        prefetch(right, (0, ahead + k * pace))
        factors = load(right, (first + k, column), LANES)
        a = accumulate(left, (row, 0), k, a, factors)
        b = accumulate(left, (row + 1, 0), k, b, factors)
        c = accumulate(left, (row + 2, 0), k, c, factors)
        d = accumulate(left, (row + 3, 0), k, d, factors)
        e = accumulate(left, (row + 4, 0), k, e, factors)
        f = accumulate(left, (row + 5, 0), k, f, factors)
    return a, b, c, d, e, f


@inlined
def larger(a: Vector, b: Vector) -> Vector:
    return if_above(b, a, b, a)


@inlined
def exp2(x: Vector) -> Vector:
    """For x up to 127, within 2e-7 of the value. Below -100 it is 0, as denormals are slow."""
    whole = rounded(x)
    f = x - whole
    series = ((0.00132764872 * f + 0.00967554668) * f + 0.0555071328) * f + 0.240221196
    return if_above(-100, x, 0, ((series * f + 0.693146967) * f + 1) * power_of_two(whole))
