"""From token states to one vector per text."""

from collections.abc import Sequence
from itertools import chain, islice

import numpy as np

from nlpkit.core.arrays import Values
from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.tokens import Array, Tokens, grid


def pool(
    ops: Backend, states: Tensor, tokens: Tokens, modes: Sequence[str], skip: int | Array
) -> Tensor:
    """Each mode's vectors side by side, leaving out each text's first `skip` tokens."""
    plans = [pooling_plan(tokens, mode, skip) for mode in modes]
    sent = iter(ops.arrays.upload(*chain.from_iterable(plans)))
    vectors = [apply_pooling(ops, states, *islice(sent, len(plan))) for plan in plans]
    return ops.concat(vectors, axis=1) if vectors[1:] else vectors[0]


def pooling_plan(tokens: Tokens, mode: str, skip: int | Array) -> tuple[Array, ...]:
    """The tokens that each text pools, and for a mean their weights."""
    skipped = np.minimum(skip, tokens.lengths - 1)
    starts, lengths = tokens.starts + skipped, tokens.lengths - skipped
    if mode in ("cls", "lasttoken"):
        return (starts if mode == "cls" else starts + lengths - 1,)
    index, real = grid(starts, lengths)
    # Padding repeats the first token, which changes no maximum.
    index = np.where(real, index, starts[:, None])
    if mode == "max":
        return (index,)
    weights = real * (tokens.positions[index] + 1 if mode == "weightedmean" else 1)
    totals = weights.sum(axis=1, keepdims=True)
    weights = weights / (np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)
    return index, weights[:, :, None].astype(np.float32)


def apply_pooling(ops: Backend, states: Tensor, index: Values, weights: Values = None) -> Tensor:
    taken = ops.take(states, index)
    if weights is not None:
        return ops.sum(taken * ops.arrays.tensor(weights), axis=1)
    return taken if index.ndim == 1 else ops.max(taken, axis=1)


def unit_length(ops: Backend, vectors: Tensor) -> Tensor:
    return vectors * ((ops.sum(vectors * vectors) + 1e-24) ** -0.5).reshape([-1, 1])
