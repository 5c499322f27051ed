"""What decoders do to each row of scores over the vocabulary."""

import math

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.kernels.launching import inlined, kernel, most_threads, my_share
from nlpkit.plugins.backends.kernels.tiles import LOG2_E, Vector, exp2, larger
from nlpkit.plugins.backends.kernels.vectors import (
    LANES,
    full,
    highest,
    if_above,
    lane_numbers,
    load,
    store,
    total,
)

MOST_KEPT = 64
"""Beyond this, sorting beats inserting."""


def log_softmax(out: Array, x: Array) -> None:
    kernel(_log_softmax)(most_threads(), (out, x))


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    if not 0 < k <= x.shape[1]:
        raise ValueError(f"{k} of {x.shape[1]} columns can't be chosen")
    values, columns = np.empty((len(x), k), np.float32), np.empty((len(x), k), np.int64)
    kernel(_top_k)(most_threads(), (values, columns, x))
    return values, columns


@inlined
def _scores(x: Array, row: int, j: int) -> Vector:
    count = x.shape[1] - j
    return if_above(count, lane_numbers(), load(x, (row, j), count), -math.inf)


def _log_softmax(out: Array, x: Array) -> None:
    for row in my_share(len(x)):
        tops, sums = full(-math.inf), full(0)
        for j in range(0, x.shape[1], LANES):
            tops = larger(tops, _scores(x, row, j))
        top = highest(tops)
        for j in range(0, x.shape[1], LANES):
            sums = sums + exp2((_scores(x, row, j) - top) * LOG2_E)
        log_sum = math.log(total(sums))
        for j in range(0, x.shape[1], LANES):
            store(out, (row, j), x.shape[1] - j, _scores(x, row, j) - top - log_sum)


def _top_k(values: Array, columns: Array, x: Array) -> None:
    """Of equal scores, the first comes first."""
    last = values.shape[1] - 1
    for row in my_share(len(x)):
        for j in range(0, x.shape[1], LANES):
            if j > last and highest(_scores(x, row, j)) <= values[row, last]:
                continue
            for column in range(j, min(j + LANES, x.shape[1])):
                score, place = x[row, column], min(column, last)
                if column <= last or score > values[row, last]:
                    while place and score > values[row, place - 1]:
                        values[row, place] = values[row, place - 1]
                        columns[row, place] = columns[row, place - 1]
                        place -= 1
                    values[row, place], columns[row, place] = score, column
