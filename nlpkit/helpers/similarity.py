"""sentence-transformers' four similarity functions, on the host."""

from typing import Literal, TypeAlias

import numpy as np

from nlpkit.core.tokens import Array

Similarity: TypeAlias = Literal["cosine", "dot", "euclidean", "manhattan"]


def unit_rows(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))


def pair_scores(name: str, u: Array, v: Array) -> Array:
    """The similarity of each row of `u` to the same row of `v`."""
    if name == "cosine":
        return pair_scores("dot", unit_rows(u), unit_rows(v)).clip(-1, 1)
    if name == "dot":
        return np.asarray((u * v).sum(axis=1))
    return np.asarray(-np.linalg.norm(u - v, ord=1 if name == "manhattan" else 2, axis=1))


def all_scores(name: str, queries: Array, documents: Array) -> Array:
    """[queries, documents]."""
    if name in ("euclidean", "manhattan"):
        return np.stack([pair_scores(name, query[None], documents) for query in queries])
    if name == "cosine":
        queries, documents = unit_rows(queries), unit_rows(documents)
    return np.asarray(queries @ documents.T)
