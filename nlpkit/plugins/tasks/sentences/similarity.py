"""sentence-transformers' four similarity functions, on the host."""

from typing import Literal, TypeAlias

import numpy as np

from nlpkit.core.tokens import Array

Similarity: TypeAlias = Literal["cosine", "dot", "euclidean", "manhattan"]

_QUERIES_AT_ONCE = 256


def unit_rows(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))


def pair_scores(name: str, u: Array, v: Array) -> Array:
    """The similarity of each row of `u` to the same row of `v`."""
    if name == "cosine":
        return pair_scores("dot", unit_rows(u), unit_rows(v)).clip(-1, 1)
    if name == "dot":
        return np.asarray((u * v).sum(axis=1))
    return np.asarray(-np.linalg.norm(u - v, ord=1 if name == "manhattan" else 2, axis=1))


def nearest(name: str, queries: Array, documents: Array) -> list[int]:
    """The number of each query's most similar document."""
    if name in ("euclidean", "manhattan"):
        return [int(pair_scores(name, query[None], documents).argmax()) for query in queries]
    documents = unit_rows(documents) if name == "cosine" else documents
    blocks = np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE))
    return [n for block in blocks for n in (block @ documents.T).argmax(axis=1).tolist()]
