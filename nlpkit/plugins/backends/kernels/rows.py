"""The kernels that work on each row alone: norms, rotation, gates, log-softmax and top-k."""

import math

from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.kernels.launching import inlined, my_share
from nlpkit.plugins.backends.kernels.linear import activate
from nlpkit.plugins.backends.kernels.tiles import LOG2_E, Vector, exp2, larger
from nlpkit.plugins.backends.kernels.vectors import (
    LANES,
    full,
    highest,
    if_above,
    lane_numbers,
    load,
    neighbours,
    store,
    total,
)


def norm(out: Array, x: Array, terms: Array, centres: bool, eps: float) -> None:
    """`terms` is the weight and the bias. Layer norm centres each row, and RMS norm doesn't."""
    width = x.shape[1]
    for row in my_share(len(x)):
        sums = squares = full(0)
        for j in range(0, width * centres, LANES):
            sums = sums + load(x, (row, j), width - j)
        mean = total(sums) / width
        for j in range(0, width, LANES):
            centred = if_above(width - j, lane_numbers(), load(x, (row, j), width - j) - mean, 0)
            squares = squares + centred * centred
        factor = 1 / math.sqrt(total(squares) / width + eps)
        for j in range(0, width, LANES):
            normal = (load(x, (row, j), width - j) - mean) * factor
            y = normal * load(terms, (0, j), width - j) + load(terms, (1, j), width - j)
            store(out, (row, j), width - j, y)


def rotate(
    out: Array,
    qkv: Array,
    cos: Array,
    sin: Array,
    heads: int,
    key_heads: int,
    interleaved: bool,
    norms: Array,
    eps: float,
) -> None:
    """`norms` is empty, or has the weights of the queries' RMS norm and of the keys'."""
    width, count = cos.shape[1], heads + 2 * key_heads
    part = width if interleaved else width // 2
    for task in my_share(len(qkv) * count):
        row, head = divmod(task, count)
        at, factor, turns = head * width, 1.0, head < heads + key_heads
        if turns and len(norms):
            squares = full(0)
            for j in range(0, width, LANES):
                x = load(qkv, (row, at + j), width - j)
                squares = squares + x * x
            factor = 1 / math.sqrt(total(squares) / width + eps)
        for first in range(0, width, part):
            for j in range(first, first + part, LANES):
                left, other = first + part - j, j + part - 2 * first
                x = load(qkv, (row, at + j), left)
                if turns:
                    partners = x if interleaved else load(qkv, (row, at + other), left)
                    if len(norms):
                        weights = norms[int(head >= heads)]
                        x = x * factor * load(weights, (j,), left)
                        partners = (
                            partners * factor * load(weights, (j if interleaved else other,), left)
                        )
                    partners = neighbours(partners) if interleaved else partners
                    x = x * load(cos, (row, j), left) + partners * load(sin, (row, j), left)
                store(out, (row, at + j), left, x)


def gate(out: Array, x: Array, factors: Array, activation: int) -> None:
    """The start of each row of x, activated, times the end of that of `factors`."""
    width = out.shape[1]
    for row in my_share(len(x)):
        for j in range(0, width, LANES):
            factor = load(factors, (row, factors.shape[1] - width + j), width - j)
            y = activate(load(x, (row, j), width - j), activation, False)
            store(out, (row, j), width - j, y * factor)


@inlined
def _scores(x: Array, row: int, j: int) -> Vector:
    count = x.shape[1] - j
    return if_above(count, lane_numbers(), load(x, (row, j), count), -math.inf)


def log_softmax(out: Array, x: Array) -> None:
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


def top_k(values: Array, columns: Array, x: Array) -> None:
    """A tie goes to the lower column."""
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
