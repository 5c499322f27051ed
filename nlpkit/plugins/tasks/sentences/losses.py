"""Losses over unit vectors, each summed over the batch."""

import numpy as np

from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.tokens import Array

_LEFT_OUT = np.float32(-1e9)


def cosent(ops: Backend, u: Tensor, v: Tensor, scores: Array, scale: float) -> Tensor:
    """log(1 + Σ exp(scale · (cos_i − cos_j))) over pairs i scored below j (Su, 2022)."""
    cosines = ops.sum(u * v) * scale
    gaps = cosines.reshape([-1, 1]) - cosines.reshape([1, -1])
    gaps = gaps + ops.tensor(_LEFT_OUT * (scores[:, None] >= scores))
    logits = ops.concat([ops.tensor(np.zeros((1, 1), np.float32)), gaps.reshape([1, -1])], axis=1)
    return ops.sum(ops.cross_entropy(logits, np.zeros(1, np.int64))) * len(scores)


def in_batch(
    ops: Backend, anchors: Tensor, candidates: Tensor, also_right: Array, scale: float
) -> Tensor:
    """Anchor i must pick candidate i. Candidates that `also_right` marks don't count against it."""
    logits = ops.float32(ops.matmul(anchors, candidates, transpose_b=True)) * scale
    ignored = also_right.copy()
    np.fill_diagonal(ignored, False)
    losses = ops.cross_entropy(logits + ops.tensor(_LEFT_OUT * ignored), np.arange(len(ignored)))
    return ops.sum(losses)
