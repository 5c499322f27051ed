"""A pointer over the source (Merity et al., 2017), steered by the alignment so far.

It attends twice. First it reads: the source state that it finds joins the predicting state, so
that the vocabulary head knows which token it is rewriting. Then it points: weight on a source
token is the chance of copying it, and weight on the start token is the chance of generating.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nlpkit.core.backend import Tensor
from nlpkit.core.task import Task
from nlpkit.core.tokens import Array
from nlpkit.plugins.tasks.generation.alignment import AHEAD, BEHIND, LONGEST_RUN, Alignment

_FIRST_OFFSET_CLASS = LONGEST_RUN + 1
_START_CLASS = _FIRST_OFFSET_CLASS + BEHIND + AHEAD + 1
_CLASSES = _START_CLASS + 1


@dataclass(frozen=True)
class Pointing:
    states: Tensor
    """[rows * n, width], for the vocabulary head."""
    weights: Tensor
    """[rows * n, longest source]. Column 0 is the chance of generating."""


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

    def __call__(self, states: Tensor, memory: Tensor, trail: Sequence[Alignment]) -> Pointing:
        """`states` is [rows * n, width] and `memory` [rows, longest source, width].

        `trail` has the alignment before each of the n predictions.
        """
        ops = self._ops
        runs, offsets = np.stack([alignment.features() for alignment in trail], axis=2)
        offsets += _FIRST_OFFSET_CLASS
        offsets[:, :, 0] = _START_CLASS
        rows, n, longest = runs.shape
        first_cells = np.arange(rows * n).reshape(rows, n, 1) * _CLASSES
        cells = (first_cells + runs, first_cells + offsets)
        padding = np.where(trail[0].sources < 0, -np.inf, 0).astype(np.float32)
        padding[:, 0] = 0
        mask = ops.tensor(padding[:, None].repeat(n, axis=1))

        read = self._attend("read", states, memory, cells, mask)
        context = ops.matmul(read, memory).reshape([rows * n, self._width])
        states = states + ops.float32(ops.linear(context, self._weights["context"]))
        weights = self._attend("point", states, memory, cells, mask)
        return Pointing(states, weights.reshape([rows * n, longest]))

    def _attend(
        self, name: str, states: Tensor, memory: Tensor, cells: tuple[Array, Array], mask: Tensor
    ) -> Tensor:
        ops, weights = self._ops, self._weights
        queries = ops.linear(states, weights[f"{name}.query"]).reshape([*mask.shape[:2], -1])
        scores = ops.float32(ops.matmul(queries, memory, transpose_b=True)) * self._width**-0.5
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
