"""From token states to one vector per text."""

from collections.abc import Sequence

import numpy as np

from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.tokens import Array, Tokens, grid


def pool(
    ops: Backend, states: Tensor, tokens: Tokens, modes: Sequence[str], skip: int | Array
) -> Tensor:
    """Each mode's vectors side by side, leaving out each text's first `skip` tokens."""
    skipped = np.minimum(skip, tokens.lengths - 1)
    starts, lengths = tokens.starts + skipped, tokens.lengths - skipped
    index, real = grid(starts, lengths)
    # Padding repeats the first token, which changes no maximum.
    index = np.where(real, index, starts[:, None])
    vectors = []
    for mode in modes:
        if mode in ("cls", "lasttoken"):
            vectors.append(ops.take(states, starts if mode == "cls" else starts + lengths - 1))
        elif mode == "max":
            vectors.append(ops.max(ops.take(states, index), axis=1))
        else:
            weights = real * (tokens.positions[index] + 1 if mode == "weightedmean" else 1)
            totals = weights.sum(axis=1, keepdims=True)
            weights = weights / (np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)
            weighted = ops.take(states, index) * ops.tensor(weights[:, :, None].astype(np.float32))
            vectors.append(ops.sum(weighted, axis=1))
    return ops.concat(vectors, axis=1)


def unit_length(ops: Backend, vectors: Tensor) -> Tensor:
    return vectors * ((ops.sum(vectors * vectors) + 1e-24) ** -0.5).reshape([-1, 1])
