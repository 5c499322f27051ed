"""Losses over the similarities of vectors, each summed over the batch."""

import numpy as np

from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.tokens import Array

_LEFT_OUT = np.float32(-1e9)


def pair_similarities(ops: Backend, name: str, u: Tensor, v: Tensor) -> Tensor:
    """Over the last axis. For a cosine, the vectors must already have length 1."""
    if name == "manhattan":
        return -ops.sum(abs(u - v))
    if name == "euclidean":
        return -((ops.sum((u - v) * (u - v)) + 1e-12) ** 0.5)
    return ops.sum(u * v)


def all_similarities(ops: Backend, name: str, u: Tensor, v: Tensor) -> Tensor:
    """[rows of u, rows of v]."""
    if name in ("manhattan", "euclidean"):
        return pair_similarities(ops, name, u.reshape([u.shape[0], 1, -1]), v)
    return ops.float32(ops.matmul(u, v, transpose_b=True))


def cosent(ops: Backend, similarities: Tensor, scores: Array) -> Tensor:
    """log(1 + Σ exp(similarity_i − similarity_j)) over pairs i scored below j (Su, 2022)."""
    gaps = similarities.reshape([-1, 1]) - similarities.reshape([1, -1])
    gaps = gaps + ops.tensor(_LEFT_OUT * (scores[:, None] >= scores))
    xp = ops.arrays
    logits = ops.concat([xp.tensor(xp.full([1, 1], 0.0)), gaps.reshape([1, -1])], axis=1)
    return ops.sum(ops.cross_entropy(logits, xp.full([1], 0))) * len(scores)


def in_batch(ops: Backend, logits: Tensor, also_right: Array) -> Tensor:
    """Anchor i must pick candidate i. Candidates that `also_right` marks don't count against it."""
    ignored = also_right.copy()
    np.fill_diagonal(ignored, False)
    logits = logits + ops.tensor(_LEFT_OUT * ignored)
    return ops.sum(ops.cross_entropy(logits, ops.arrays.arange(len(ignored))))
