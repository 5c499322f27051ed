"""Mixed precision: lasting low-precision copies of the weights, and their gradients in float32."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nlpkit.core.backend import Tensor

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

Pairs = list[tuple[Tensor, Tensor]]
"""Weights, each with a tensor that belongs to it."""
Holders = Sequence[MutableMapping[str, Tensor]]
"""Where a model looks its weights up."""


class MixedPrecision:
    """A copy takes its weight's place in autograd. It never moves, so a recording can use it."""

    def __init__(self, backend: "FrameworkBackend", dtype: Any) -> None:
        self._ops, self._dtype = backend, dtype
        self._copies: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._version = backend.weights_version
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}
        """The gradients that autograd hasn't left on the weights themselves."""
        self._stood_for: dict[int, Tensor] = {}
        self._stand_ins: Pairs = []

    @cached_property
    def zero(self) -> Tensor:
        """In the low precision."""
        return self._ops.cast(self._ops.arrays.full([], 0.0), self._dtype)

    def lowered(self, weight: Tensor) -> Tensor:
        ops, key, copies = self._ops, id(weight), self._copies
        if weight.dtype == self._dtype or not weight.is_leaf:
            return ops.cast(weight, self._dtype)
        if (original := self._stood_for.get(key)) is not None:
            self._stand_ins.append((original, leaf := ops.leaf(self.lowered(original))))
            return leaf
        self.refresh()
        if key not in copies:
            copy = ops.cast(weight.detach(), self._dtype)
            watcher = weakref.ref(weight, lambda _: copies.pop(key, None))
            copies[key] = watcher, ops.leaf(copy) if weight.requires_grad else copy
        return copies[key][1]

    def _pairs(self) -> Pairs:
        pairs = [(weight(), copy) for weight, copy in list(self._copies.values())]
        return [(weight, copy) for weight, copy in pairs if weight is not None]

    def refresh(self) -> None:
        """Bring all the copies up to date, if the weights have changed."""
        if self._version != self._ops.weights_version:
            if pairs := self._pairs():
                self._ops.copy_all([copy for _, copy in pairs], [weight for weight, _ in pairs])
            self._version = self._ops.weights_version

    @contextmanager
    def standing_in(self, holders: Holders) -> Iterator[Pairs]:
        """Put new leaves in the place of these weights and their copies, over the same memory.

        A weight's own autograd node belongs to the stream that first used it, which a capture
        can't include.
        """
        before = [dict(holder) for holder in holders]
        weights = (w for holder in holders for w in holder.values())
        trained = {id(w): w for w in weights if getattr(w, "requires_grad", False)}
        leaves = {key: self._ops.leaf(weight) for key, weight in trained.items()}
        self._stood_for = {id(leaf): trained[key] for key, leaf in leaves.items()}
        self._stand_ins = [(trained[key], leaf) for key, leaf in leaves.items()]
        try:
            for holder in holders:
                holder.update({name: leaves.get(id(w), w) for name, w in holder.items()})
            yield self._stand_ins
        finally:
            self._stood_for, self._stand_ins = {}, []
            for holder, own in zip(holders, before, strict=True):
                holder.update(own)

    def collect(self) -> None:
        """Move the copies' gradients to the sums, before another backward pass rounds them."""
        used = [(weight, copy) for weight, copy in self._pairs() if copy.grad is not None]
        self.add([(weight, copy.grad) for weight, copy in used])
        self._ops.drop_gradients(copy for _, copy in used)

    def add(self, gradients: Pairs) -> None:
        """Add gradients of any type to their weights' sums."""
        for pairs in by_type(gradients):
            new = {id(w): (w, gradient) for w, gradient in pairs if id(w) not in self._sums}
            later = [(w, own) for w, own in pairs if new.get(id(w), (w, None))[1] is not own]
            if new:
                sums = self._ops.float32_copies([gradient for _, gradient in new.values()])
                self._sums |= {key: (new[key][0], own) for key, own in zip(new, sums, strict=True)}
            if later:
                sums = [self._sums[id(weight)][1] for weight, _ in later]
                self._ops.add_all(sums, [gradient for _, gradient in later])

    def gradients(self, weights: Sequence[Tensor]) -> dict[int, Tensor]:
        """The whole gradient of each weight that has one, by the weight's number."""
        own = {n: weight.grad for n, weight in enumerate(weights) if weight.grad is not None}
        sums = {n: self._sums[id(w)][1] for n, w in enumerate(weights) if id(w) in self._sums}
        if both := sorted(own.keys() & sums.keys()):
            self._ops.add_all([sums[n] for n in both], [own[n] for n in both])
            self._ops.drop_gradients(weights[n] for n in both)
        return dict(sorted((own | sums).items()))

    def clear(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._sums.pop(id(weight), None)
            self._ops.drop_gradients([weight, *self._copies.get(id(weight), ())[1:]])


def by_type(pairs: Pairs) -> Iterable[Pairs]:
    """Group pairs by their second tensors' type, as a foreach kernel takes one type at a time."""
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair[1].dtype].append(pair)
    return groups.values()
