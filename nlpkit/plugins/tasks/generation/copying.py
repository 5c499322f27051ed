"""A pointer over the source (Merity et al., 2017), and the loss and scores with or without it.

The alignment so far steers the pointer, which attends twice. First it reads: the source state that
it finds joins the predicting state, so that the vocabulary head knows which token it is rewriting.
Then it points: weight on a source token is the chance of copying it, and weight on the start token
is the chance of generating.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nlpkit.core.arrays import Arrays, Values
from nlpkit.core.backbone import Backbone
from nlpkit.core.backend import Tensor
from nlpkit.core.task import Task
from nlpkit.core.tokens import Array, Tokens, grid
from nlpkit.helpers.padding import Grid, padded
from nlpkit.plugins.tasks.generation.alignment import LONGEST_RUN, Alignment, run_lengths
from nlpkit.plugins.tasks.generation.layouts import Ids

_BEHIND, _AHEAD = 3, 8
_FIRST_OFFSET_CLASS = LONGEST_RUN + 1
_START_CLASS = _FIRST_OFFSET_CLASS + _BEHIND + _AHEAD + 1
_CLASSES = _START_CLASS + 1
_TINY = 1e-30
_MOST_LOGITS = {"cpu": 1 << 25, "gpu": 1 << 28}


@dataclass(frozen=True)
class Sources:
    """What some predictions point into."""

    memory: Tensor
    """[sources, longest, width]: the states, held once however many predictions there are."""
    grid: Grid
    """The predictions, with a line for each source."""
    ids: Values
    """[predictions, longest], with -1 for what can't be copied."""
    cursors: Values
    recent: Values
    """With `cursors`, the alignment's `places` before each prediction."""


@dataclass(frozen=True)
class Pointing:
    states: Tensor
    """[predictions, width], for the vocabulary head."""
    weights: Tensor
    """[predictions, longest source]. Column 0 is the chance of generating."""
    ids: Values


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

    def whole(
        self,
        backbone: Backbone,
        tokens: Tokens,
        predicting: Array,
        sources: Ids,
        fed: Ids,
        labels: Array,
    ) -> tuple[Pointing, Values]:
        """One pass over whole pairs. The labels share its upload, and come back on the device."""
        ops, xp = self._ops, self._ops.arrays
        # The alignment is a loop over the target, which costs a device more than it does the host.
        counts = np.array([len(target) + 1 for target in fed])
        alignment = Alignment.begin(Arrays(ops), sources).after(padded(fed))
        kept = np.flatnonzero(np.arange(counts.max()) < counts[:, None])
        cursors, recent = (part[kept] for part in alignment.places())
        owners = np.arange(len(fed)).repeat(counts)
        by_source = Grid.of(owners, len(fed))
        cells = grid(tokens.starts, np.array([len(source) for source in sources]))[0]
        wanted = [cells.ravel(), by_source.spread(predicting, Arrays(ops).take).ravel()]
        ids, owners, cursors, recent, labels = by_source.upload(
            xp, alignment.sources, owners, cursors, recent, labels
        )
        states = ops.lower(backbone.forward(tokens, wanted=np.concatenate(wanted)))
        memory, states = ops.split(states, list(map(len, wanted)))
        memory = memory.reshape([*cells.shape, -1])
        pointed = Sources(memory, by_source, xp.take(ids, owners), cursors, recent)
        return self._point(states, pointed), labels

    def __call__(self, states: Tensor, sources: Sources) -> Pointing:
        return self._point(sources.grid.spread(self._ops.lower(states), self._ops.take), sources)

    def _point(self, states: Tensor, sources: Sources) -> Pointing:
        """`states` has one for each cell of the grid, in the low precision."""
        ops, grid, scale = self._ops, sources.grid, self._width**-0.5
        (lines, each), longest = grid.shape, sources.ids.shape[1]
        cells, mask = self._classes(sources)
        states = states.reshape([lines * each, -1])
        memory = sources.memory.reshape([lines, 1, longest, -1])

        def steered(name: str, states: Tensor) -> tuple[Tensor, Tensor]:
            """The queries, and what the alignment adds to their scores."""
            weights = self._weights
            queries = ops.linear(states, weights[f"{name}.query"]).reshape([lines, 1, each, -1])
            by_class = ops.linear(states, weights[f"{name}.classes"], weights[f"{name}.prior"])
            bias = ops.sum(ops.take(ops.float32(by_class).reshape([-1, 1]), cells), axis=2)
            return queries, bias.reshape(mask.shape) + mask

        queries, bias = steered("read", states)
        context = ops.dot_product(queries, memory, memory, ops.lower(bias), scale)
        states = states + ops.linear(context.reshape(states.shape), self._weights["context"])
        queries, bias = steered("point", states)
        weights = ops.softmax(ops.float32(ops.matmul(queries, memory, True)) * scale + bias)
        states, weights = (
            grid.collect(x.reshape([lines, each, -1]), ops.take) for x in (states, weights)
        )
        return Pointing(states, weights, sources.ids)

    def _classes(self, sources: Sources) -> tuple[Values, Tensor]:
        """Each source token's two cells in a table of [predictions, classes], and its mask."""
        xp, (lines, each), longest = self._ops.arrays, sources.grid.shape, sources.ids.shape[1]
        columns, runs = xp.arange(longest), run_lengths(xp, sources.ids, sources.recent)
        offsets = (columns - sources.cursors[:, None]).clip(-_BEHIND, _AHEAD)
        is_start = columns == 0
        offsets = xp.where(is_start, _START_CLASS, offsets + (_BEHIND + _FIRST_OFFSET_CLASS))
        classes = xp.concat([runs[:, None], offsets[:, None]], 1)
        mask = xp.where((sources.ids >= 0) | is_start, 0.0, -np.inf)
        classes, mask = (sources.grid.spread(x, xp.take) for x in (classes, mask))
        cells = classes + xp.arange(lines * each).reshape([lines, each, 1, 1]) * _CLASSES
        return cells, xp.tensor(mask.reshape([lines, 1, each, longest]))


def _prior(start_score: float) -> Array:
    """Before training, prefer to go on with a run, and to stay where the alignment is."""
    prior = np.zeros(_CLASSES)
    prior[:_FIRST_OFFSET_CLASS] = np.minimum(np.arange(_FIRST_OFFSET_CLASS), 3)
    cursor = _FIRST_OFFSET_CLASS + _BEHIND
    prior[cursor : cursor + 4] = 4, 2, 1, 0.5
    prior[_START_CLASS] = start_score
    return prior


def token_losses(
    backbone: Backbone,
    states: Tensor,
    labels: Array | Values,
    smoothing: float,
    pointing: Pointing | None = None,
) -> Tensor:
    """One loss per label."""
    ops = backbone.backend
    losses, uniform = _vocabulary_losses(backbone, states, labels, bool(smoothing))
    if pointing is not None:
        xp = ops.arrays
        is_label = xp.tensor(xp.where(pointing.ids[:, 1:] == labels[:, None], 1.0, 0.0))
        chances = ops.concat([ops.exp(-losses).reshape([-1, 1]), is_label], axis=1)
        losses = -ops.log(ops.sum(pointing.weights * chances) + _TINY)
    return losses * (1 - smoothing) + uniform * smoothing if smoothing else losses


def _vocabulary_losses(
    backbone: Backbone, states: Tensor, labels: Array | Values, smooths: bool
) -> tuple[Tensor, Tensor]:
    """Each label's cross-entropy, and if it `smooths` a uniform label's.

    Logits that would be too large are made a piece at a time, and again for their gradients.
    """
    ops, count = backbone.backend, states.shape[0]

    def losses(labels: Values, states: Tensor) -> tuple[Tensor, ...]:
        if smooths:
            return ops.label_and_uniform_losses(backbone.logits(states), labels)
        return (ops.cross_entropy(backbone.logits(states), labels),)

    def stacked(labels: Values, states: Tensor) -> Tensor:
        return ops.concat([own.reshape([1, -1]) for own in losses(labels, states)], 0)

    size = max(1, _MOST_LOGITS[ops.device] // backbone.vocabulary_size)
    if count <= size:
        found: Sequence[Tensor] = losses(labels, states)
    else:
        labels, starts = ops.arrays.asarray(labels), range(0, count, size)
        *parts, last = ops.split(states, [min(size, count - start) for start in starts])
        pieces = [
            ops.recomputed(partial(stacked, labels[start : start + size]), part)
            for start, part in zip(starts, parts, strict=False)
        ]
        table = ops.concat([*pieces, stacked(labels[starts[-1] :], last)], 1)
        found = [row.reshape([-1]) for row in ops.split(table, [1] * table.shape[0])]
    return found[0], found[-1]


def mixed_scores(backbone: Backbone, pointing: Pointing) -> Tensor:
    """Log-probabilities of generating or copying each token."""
    ops, xp, ids = backbone.backend, backbone.backend.arrays, pointing.ids
    weights = xp.values(pointing.weights)

    def mix(generated: Values) -> Values:
        generated *= weights[:, :1]
        generated = xp.scatter(generated, ids.clip(0), xp.where(ids >= 0, weights, 0.0), add=True)
        generated += _TINY
        return generated

    return ops.log(xp.edit(ops.softmax(ops.float32(backbone.logits(pointing.states))), mix))
