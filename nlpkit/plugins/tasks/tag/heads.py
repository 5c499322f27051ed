"""Find entities in a window's states: by a tag for each token, or by a score for each span."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array, grid
from nlpkit.helpers.labels import groups
from nlpkit.plugins.tasks.encoding import EncodingTask
from nlpkit.plugins.tasks.published_heads import add_pool_layer, pool_layer
from nlpkit.plugins.tasks.tag.sequences import best_path

Entity: TypeAlias = tuple[int, int, str]
"""The first token or word, the one past the last, and the label."""
Found: TypeAlias = tuple[int, int, str, float]
"""An entity in words, with its score."""

_FEATURES = 64
_NEVER = -1e4


class Window(NamedTuple):
    tokens: slice
    deciding: slice
    """The part of the window whose results count: all but its inner edges."""


class Head(ABC):
    def __init__(self, task: EncodingTask) -> None:
        self._task, self._ops, self.labels = task, task.backend, list(task.facts["labels"])

    @abstractmethod
    def targets(self, entities: list[Entity], firsts: Array, windows: list[Window]) -> list[Any]:
        """What each window should give. `firsts` has each word's first token, then the length."""

    def weight(self, length: int) -> int:
        """The terms that a window of this many tokens adds to the loss."""
        return length

    @abstractmethod
    def loss(self, states: Tensor, lengths: Array, targets: Sequence[Any]) -> Tensor:
        """`states` are those of the windows' own tokens, one window after another."""

    @abstractmethod
    def start(self, states: Tensor, lengths: Array) -> Callable[[], list[Array]]:
        """Begin to compute each window's result."""

    @abstractmethod
    def entities(
        self, results: list[Array], windows: list[Window], firsts: Callable[[], list[int]]
    ) -> list[Found]:
        """One text's entities. Finding its words takes time, so `firsts` is called if needed."""


class TagHead(Head):
    """A softmax over tags such as B-LOC for each token."""

    def __init__(self, task: EncodingTask) -> None:
        super().__init__(task)
        if "pool_norm" in task.facts:
            add_pool_layer(task)
        task.add_linear("classifier", len(self.labels), task.backbone.width)

    def targets(self, entities: list[Entity], firsts: Array, windows: list[Window]) -> list[Any]:
        tags = np.zeros(firsts[-1], np.int64)
        for start, end, label in apart(sorted(entities, key=lambda own: own[0] - own[1])):
            first, past = firsts[start], firsts[end]
            tags[first:past] = self.labels.index(f"I-{label}")
            tags[first : min(first + 1, past)] = self.labels.index(f"B-{label}")
        return [tags[window.tokens] for window in windows]

    def loss(self, states: Tensor, lengths: Array, targets: Sequence[Any]) -> Tensor:
        return self._ops.sum(self._ops.cross_entropy(self._logits(states), np.concatenate(targets)))

    def start(self, states: Tensor, lengths: Array) -> Callable[[], list[Array]]:
        probabilities = self._ops.read_later(self._ops.softmax(self._logits(states)))
        return lambda: np.split(probabilities(), np.cumsum(lengths)[:-1])

    def entities(
        self, results: list[Array], windows: list[Window], firsts: Callable[[], list[int]]
    ) -> list[Found]:
        """A word takes the tag of its first token, as in transformers' `first` aggregation."""
        kept = [own[window.deciding] for own, window in zip(results, windows, strict=True)]
        probabilities = np.concatenate(kept)
        if all(self.labels[n] == "O" for n in np.unique(probabilities.argmax(axis=1))):
            return []
        probabilities = probabilities[firsts()]
        if (self._task.settings.tag_decoding or self._task.facts.get("decoding")) == "viterbi":
            best = best_path(probabilities, tuple(self.labels))
        else:
            best = probabilities.argmax(axis=1)
        confidences = probabilities[np.arange(len(best)), best]
        return [
            (first, past, label, float(confidences[first:past].mean()))
            for first, past, label in groups([self.labels[n] for n in best.tolist()])
        ]

    def _logits(self, states: Tensor) -> Tensor:
        states = pool_layer(self._task, states) if "pool_norm" in self._task.facts else states
        return self._task.linear("classifier", states)


class SpanHead(Head):
    """GlobalPointer (Su et al., 2022): for each label, a span's score is a query times a key.

    The query is of the span's first word, and the key of its last. Rotary positions tell the
    product how far apart they are. A span is an entity if its score is above zero.
    """

    def __init__(self, task: EncodingTask) -> None:
        super().__init__(task)
        task.add_linear("classifier", len(self.labels) * 2 * _FEATURES, task.backbone.width)

    def targets(self, entities: list[Entity], firsts: Array, windows: list[Window]) -> list[Any]:
        cells = {
            (self.labels.index(label), firsts[start], firsts[end - 1])
            for start, end, label in entities
            if start < end
        }
        table = np.array(sorted(cells), np.int64).reshape(-1, 3)
        return [
            table[(table[:, 1] >= own.start) & (table[:, 2] < own.stop)] - [0, own.start, own.start]
            for own, _ in windows
        ]

    def weight(self, length: int) -> int:
        return 1

    def loss(self, states: Tensor, lengths: Array, targets: Sequence[Any]) -> Tensor:
        """For each window and label: log(1 + Σ e^score of others) + log(1 + Σ e^-score of its)."""
        ops, xp, size = self._ops, self._ops.arrays, _padded_size(lengths)
        rows = len(lengths) * len(self.labels)
        own = np.concatenate(
            [np.add(cells, [n * len(self.labels), 0, 0]) for n, cells in enumerate(targets)]
        )
        cells = np.ravel_multi_index(tuple(own.T), (rows, size, size))
        counts = np.bincount(own[:, 0], minlength=rows)
        index, real = grid(np.cumsum(counts) - counts, np.maximum(counts, 1))
        real &= counts[:, None] > 0
        # The padding is cell (1, 0), which is no span, as it ends before it starts.
        cells = np.append(cells, size)[np.where(real, index, -1)]
        padding = np.where(real, 0, _NEVER).astype(np.float32)
        scores, mask, [cells, padding] = self._scores(states, lengths, cells, padding)
        never = xp.tensor(xp.full([real.size, 1], _NEVER))
        mask = ops.put(mask.reshape([-1, 1]), cells.reshape([-1]), never).reshape([rows, -1])
        wanted = ops.take(scores.reshape([-1, 1]), cells).reshape([rows, -1])
        zeros, first = xp.tensor(xp.full([rows, 1], 0.0)), xp.full([rows], 0)
        others, its = (
            ops.cross_entropy(ops.concat([zeros, terms], axis=1), first)
            for terms in (scores + mask, xp.tensor(padding) - wanted)
        )
        return ops.sum(others + its) / len(self.labels)

    def start(self, states: Tensor, lengths: Array) -> Callable[[], list[Array]]:
        """A label keeps as many spans as the window has tokens, so results are linear in size."""
        xp, size, labels = self._ops.arrays, _padded_size(lengths), len(self.labels)
        scores, mask, _ = self._scores(states, lengths)
        best = xp.top_k(scores + mask, size)

        def collect() -> list[Array]:
            values, cells = (xp.host(own).reshape(len(lengths), labels, size) for own in best)
            return [
                np.column_stack(
                    [(own > 0).nonzero()[0], *divmod(at[own > 0], size), _sigmoid(own[own > 0])]
                )
                for own, at in zip(values, cells, strict=True)
            ]

        return collect

    def entities(
        self, results: list[Array], windows: list[Window], firsts: Callable[[], list[int]]
    ) -> list[Found]:
        if not any(map(len, results)):
            return []
        words, found = {token: n for n, token in enumerate(firsts())}, list[Found]()
        for result, (tokens, deciding) in zip(results, windows, strict=True):
            middles = range(tokens.stop - tokens.start)[deciding]
            for (label, a, b), score in zip(
                result[:, :3].astype(int).tolist(), result[:, 3], strict=True
            ):
                first, last = words.get(tokens.start + a), words.get(tokens.start + b)
                if (a + b) // 2 in middles and first is not None and last is not None:
                    found.append((first, last + 1, self.labels[label], float(score)))
        if not self._task.facts["overlapping"]:
            found = apart(sorted(found, key=lambda own: -own[3]))
        return sorted(found, key=lambda own: (own[0], -own[1]))

    def _scores(self, states: Tensor, lengths: Array, *more: Array) -> tuple[Tensor, Tensor, Any]:
        """Scores and the mask of non-spans, [windows * labels, size²]. `more` is uploaded too."""
        ops, xp, size, labels = self._ops, self._ops.arrays, _padded_size(lengths), len(self.labels)
        places = np.arange(size)
        index = (np.cumsum(lengths) - lengths)[:, None] + np.minimum(places, lengths[:, None] - 1)
        angles = places[:, None] * 10000 ** -np.linspace(0, 1, _FEATURES // 2, endpoint=False)
        turns = np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        index, turns, ends, *uploaded = xp.upload(index, turns, lengths, *more)
        cos, sin = xp.tensor(turns[0]), xp.tensor(turns[1])
        # Each token has four rows for each label: two halves of a query, and two of a key.
        halves = self._task.linear("classifier", states).reshape([-1, _FEATURES // 2])
        index = (index[:, None, :] * labels + xp.arange(labels)[None, :, None]) * 4
        a, b, c, d = (ops.take(halves, index.reshape([-1, size]) + n) for n in range(4))
        queries = ops.concat([a * cos - b * sin, a * sin + b * cos], axis=2) * _FEATURES**-0.5
        keys = ops.concat([c * cos - d * sin, c * sin + d * cos], axis=2)
        scores = ops.float32(ops.matmul(ops.lower(queries), ops.lower(keys), transpose_b=True))
        first, last = xp.arange(size)[None, :, None], xp.arange(size)[None, None, :]
        outside = xp.floats((last < first) | (last >= ends[:, None, None])) * _NEVER
        mask = outside.reshape([len(lengths), 1, -1]) + xp.full([1, labels, 1], 0.0)
        shape = [len(lengths) * labels, -1]
        return scores.reshape(shape), xp.tensor(mask).reshape(shape), uploaded


def apart(entities: Sequence[Any]) -> list[Any]:
    """The entities that overlap no earlier one that is kept."""
    taken, kept = set[int](), []
    for start, end, *_ in entities:
        kept.append(is_free := taken.isdisjoint(range(start, end)))
        taken.update(range(start, end) if is_free else ())
    return list(compress(entities, kept))


def _sigmoid(scores: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-scores.astype(np.float64))))


def _padded_size(lengths: Array) -> int:
    return max(2, int(lengths.max()))
