"""From predicting states to the loss, and to the next token's scores."""

import numpy as np

from nlpkit.core.backbone import Backbone
from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.tasks.generation.copying import Pointing

_TINY = 1e-30


def token_losses(
    backbone: Backbone,
    states: Tensor,
    labels: Array,
    smoothing: float,
    pointing: Pointing | None = None,
) -> Tensor:
    """One loss per label."""
    ops = backbone.backend
    logits, uniform = backbone.logits(states), 0
    if smoothing:
        losses, uniform = ops.label_and_uniform_losses(logits, labels)
    else:
        losses = ops.cross_entropy(logits, labels)
    if pointing is not None:
        is_label = (pointing.sources == labels[:, None]).astype(np.float32)
        copied = ops.sum(pointing.weights * ops.tensor(is_label))
        generated = _generating(backbone, pointing.weights).reshape([-1]) * ops.exp(-losses)
        losses = -ops.log(copied + generated + _TINY)
    return losses * (1 - smoothing) + uniform * smoothing


def mixed_scores(backbone: Backbone, pointing: Pointing) -> Tensor:
    """Log-probabilities of generating or copying each token."""
    ops, sources = backbone.backend, pointing.sources
    generated = ops.softmax(ops.float32(backbone.logits(pointing.states)))
    generated = generated * _generating(backbone, pointing.weights)
    count, vocabulary = generated.shape
    rows, columns = np.nonzero(sources >= 0)
    copied = ops.take(pointing.weights.reshape([-1, 1]), rows * sources.shape[1] + columns)
    cells = rows * vocabulary + sources[rows, columns]
    mixed = ops.put(generated.reshape([-1, 1]), cells, copied, add=True)
    return ops.log(mixed.reshape([count, vocabulary]) + _TINY)


def _generating(backbone: Backbone, weights: Tensor) -> Tensor:
    count, longest = weights.shape
    return backbone.backend.take(weights.reshape([-1, 1]), np.arange(count) * longest)
