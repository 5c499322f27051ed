"""Layer norm and RMS norm."""

import math

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.kernels.launching import kernel, most_threads, my_share
from nlpkit.plugins.backends.kernels.vectors import (
    LANES,
    full,
    if_above,
    lane_numbers,
    load,
    store,
    total,
)


class Norm:
    """With no bias, it doesn't centre."""

    def __init__(self, weight: Array, bias: Array | None) -> None:
        self._centres = bias is not None
        self._terms = np.stack([weight, np.zeros_like(weight) if bias is None else bias])

    def __call__(self, out: Array, x: Array, eps: float) -> None:
        if x.shape[1:] != self._terms.shape[1:]:
            raise ValueError(f"{x.shape} doesn't fit a weight of {self._terms.shape[1:]}")
        kernel(_norm)(most_threads(), (out, x, self._terms, self._centres, float(eps)))


def _norm(out: Array, x: Array, terms: Array, centres: bool, eps: float) -> None:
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
