"""A pointer over the source (Merity et al., 2017), and the loss and scores with or without it.

The alignment so far steers the pointer, which attends twice. First it reads: the source state that
it finds joins the predicting state, so that the vocabulary head knows which token it is rewriting.
Then it points: weight on a source token is the chance of copying it, and weight on the start token
is the chance of generating.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nlpkit.core.backbone import Backbone
from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.task import Task
from nlpkit.core.tokens import Array, grid
from nlpkit.plugins.tasks.generation.alignment import AHEAD, BEHIND, LONGEST_RUN, Alignment

_FIRST_OFFSET_CLASS = LONGEST_RUN + 1
_START_CLASS = _FIRST_OFFSET_CLASS + BEHIND + AHEAD + 1
_CLASSES = _START_CLASS + 1
_TINY = 1e-30


@dataclass(frozen=True)
class Pointing:
    states: Tensor
    """[predictions, width], for the vocabulary head."""
    weights: Tensor
    """[predictions, longest source]. Column 0 is the chance of generating."""
    sources: Array
    """[predictions, longest source]: the ids that the weights are on, or -1."""


class Sources:
    """The sources' states, held once however many predictions point into each."""

    def __init__(self, ops: Backend, memory: Tensor, owners: Array) -> None:
        """`memory` is [sources, longest, width], and `owners` has each prediction's source."""
        self._ops, self._memory = ops, memory
        counts = np.bincount(owners, minlength=memory.shape[0])
        cells, real = grid(np.cumsum(counts) - counts, counts)
        order = np.argsort(owners, kind="stable")
        self._padded, self._packed = order[cells], np.flatnonzero(real)[np.argsort(order)]

    def times(self, x: Tensor, transposed: bool) -> Tensor:
        """Each prediction's row, by its own source's states."""
        ops = self._ops
        product = ops.matmul(ops.take(x, self._padded), self._memory, transposed)
        return ops.take(product.reshape([self._padded.size, -1]), self._packed)


class Pointer:
    def __init__(self, task: Task) -> None:
        self._ops = task.backend
        self._width = width = task.backbone.width
        initial = {"context": np.eye(width)}
        for name, start_score in (("read", 0.0), ("point", 5.0)):
            initial[f"{name}.query"] = np.zeros((width, width))
            initial[f"{name}.classes"] = np.zeros((_CLASSES, width))
            initial[f"{name}.prior"] = _prior(start_score)
        self._weights = {
            name: task.add_parameter(f"copy.{name}", value) for name, value in initial.items()
        }

    def __call__(
        self, states: Tensor, sources: Sources, trail: Sequence[Alignment], kept: Array | slice
    ) -> Pointing:
        """`trail` has the alignment before each of a row's n predictions.

        Of those rows * n, `kept` are real, and `states` has one for each.
        """
        ops = self._ops
        real = Alignment.interleave(trail).select(kept)
        ids, (runs, offsets) = real.sources, real.features()
        offsets += _FIRST_OFFSET_CLASS
        offsets[:, 0] = _START_CLASS
        first_cells = np.arange(len(ids))[:, None] * _CLASSES
        cells = (first_cells + runs, first_cells + offsets)
        padding = np.where(ids < 0, np.float32(-np.inf), np.float32(0))
        padding[:, 0] = 0
        mask = ops.tensor(padding)

        context = sources.times(self._attend("read", states, sources, cells, mask), False)
        states = states + ops.float32(ops.linear(context, self._weights["context"]))
        return Pointing(states, self._attend("point", states, sources, cells, mask), ids)

    def _attend(
        self, name: str, states: Tensor, sources: Sources, cells: tuple[Array, Array], mask: Tensor
    ) -> Tensor:
        ops, weights = self._ops, self._weights
        queries = ops.linear(states, weights[f"{name}.query"])
        scores = ops.float32(sources.times(queries, True)) * self._width**-0.5
        by_class = ops.linear(states, weights[f"{name}.classes"], weights[f"{name}.prior"])
        table = ops.float32(by_class).reshape([-1, 1])
        for index in cells:
            scores = scores + ops.take(table, index).reshape(mask.shape)
        return ops.softmax(scores + mask)


def _prior(start_score: float) -> Array:
    """Before training, prefer to go on with a run, and to stay where the alignment is."""
    prior = np.zeros(_CLASSES)
    prior[:_FIRST_OFFSET_CLASS] = np.minimum(np.arange(_FIRST_OFFSET_CLASS), 3)
    cursor = _FIRST_OFFSET_CLASS + BEHIND
    prior[cursor : cursor + 4] = 4, 2, 1, 0.5
    prior[_START_CLASS] = start_score
    return prior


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
