"""LoRA (Hu et al., 2021): the weights are frozen, and each linear map W trains as W + s B A.

Where a weight stacks several of a checkpoint's, such as q, k and v, each has its own A and B.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from nlpkit.core.backbone import Changes, Weights, carry_over
from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.helpers.changed_weights import (
    DOWN,
    NEW,
    NEW_ROWS,
    SCALE,
    SOURCES,
    UP,
    LowRankSum,
    NewVocabulary,
)
from nlpkit.helpers.mapped import StoredWeight
from nlpkit.plugins.backbones.weights import VOCABULARY, Tensors, WeightTable
from nlpkit.plugins.backends.base import Adapted, FrameworkBackend

_IN_A_LAYER = re.compile(r"(\w+\.)?\d+\.")


class AdaptedTensors(Tensors):
    """A backbone's frozen weights, with their adapters beside them under longer names.

    Heads and weights that the checkpoint lacks train whole. Of a vocabulary, the new rows train.
    """

    def __init__(
        self, backend: Backend, table: WeightTable, changes: Changes, is_encoder: bool
    ) -> None:
        if not isinstance(backend, FrameworkBackend):
            raise NlpkitError("lora needs the torch or paddle backend.")
        super().__init__(backend)
        assert changes.lora
        self._ops, self._table, self._is_encoder = backend, table, is_encoder
        self._rank, self._scale = changes.lora, changes.lora_alpha / changes.lora
        self._origins, self._rng = changes.origins, np.random.default_rng(0)
        self._ties: dict[str, str] = {}
        self._blocks: dict[tuple[int, ...], Tensor] = {}
        self._widens = True
        self.trained: list[str] = []

    def add(self, name: str, weight: Array | StoredWeight, trains: bool) -> None:
        is_matrix, is_stored = len(weight.shape) == 2, isinstance(weight, StoredWeight)
        moves = self._origins is not None and name in VOCABULARY
        # An encoder's language-model head has a new job when it generates.
        is_head = self._is_encoder and name.startswith("head.") and name != "head.output.weight"
        if trains and (is_head or (not is_stored and (is_matrix or moves))):
            return self._train(name, weight)
        if moves and isinstance(weight, StoredWeight):
            if len(self._new_ids):
                self._train(name + NEW_ROWS, self._first_rows(weight))
            weight = StoredWeight([NewVocabulary(weight, self._sources)])
        elif trains and self._table[name].linear and _IN_A_LAYER.match(name):
            (outputs, inputs), parts = weight.shape, len(self._table[name].names)
            down = self._rng.uniform(-1, 1, (parts * self._rank, inputs)) / inputs**0.5
            self._train(name + DOWN, down.astype(np.float32))
            self._train(name + UP, np.zeros((outputs, self._rank), np.float32))
        super().add(name, weight, False)

    def _train(self, name: str, weight: Array | StoredWeight) -> None:
        self.trained.append(name)
        super().add(name, weight, True)

    def tie(self, name: str, other: str) -> None:
        if name not in self.data:
            self._ties[name] = other
        super().tie(name, other)

    @cached_property
    def _sources(self) -> Array:
        """A token is frozen if it is the first copy of one old token."""
        assert self._origins is not None
        sources = np.array([old[0] if len(old) == 1 else NEW for old in self._origins])
        firsts = np.unique(sources, return_index=True)[1]
        return np.where(np.isin(np.arange(len(sources)), firsts), sources, NEW)

    @cached_property
    def _new_ids(self) -> Array:
        return np.flatnonzero(self._sources == NEW)

    def _first_rows(self, table: StoredWeight) -> Array:
        """What `carry_over` gives the new tokens, without reading the whole table."""
        assert self._origins is not None
        origins = [list(self._origins[n]) for n in self._new_ids.tolist()]
        olds = np.unique(np.concatenate(origins))
        # A token with one origin is new only if it repeats another, so it needs noise.
        within = [np.searchsorted(olds, old if old[1:] else old * 2).tolist() for old in origins]
        return carry_over(table.take(olds), within)

    @cached_property
    def _steering(self) -> Sequence[Tensor]:
        """The new tokens' ids, and for every id its new row, or the one after the last."""
        slots = np.full(len(self._sources), len(self._new_ids))
        slots[self._new_ids] = np.arange(len(self._new_ids))
        return self._ops.tensor(self._new_ids), self._ops.arrays.upload(slots)[0]

    def _block_mask(self, name: str) -> Array:
        """[outputs, parts, 1]: whether an output belongs to a part."""
        rows = self._table[name].part_rows
        return np.eye(len(rows), dtype=np.float32).repeat(rows, axis=0)[:, :, None]

    def for_linear(self, name: str) -> Tensor:
        ops, name = self._ops, self._ties.get(name, name)
        own = [self.data[name + end] for end in (DOWN, UP, NEW_ROWS) if name + end in self.data]
        frozen = super().for_linear(name)
        if not own:
            return frozen
        if ops.packs_weights():
            return ops.prepared("merged", partial(self._merged, name), *own)
        if not own[1:]:
            return Adapted(frozen, own[0], columns=self._steering[0])
        (down, up), rows = own, self._table[name].part_rows
        if rows[1:]:  # B becomes block-diagonal, so that one product serves all the parts.
            if rows not in self._blocks:
                self._blocks[rows] = ops.tensor(self._block_mask(name))
            up = (up[:, None] * self._blocks[rows]).reshape([sum(rows), -1])
        return Adapted(frozen, down, up, self._scale)

    def _merged(self, name: str, *own: Tensor) -> StoredWeight:
        """For the kernels, which then predict as fast as with no adapter."""
        first, *up = map(self._ops.numpy, own)
        if not up:
            kept = np.where(self._sources == NEW, NEW, np.arange(len(self._sources)))
            return StoredWeight([NewVocabulary(self._stored(name), kept, first)])
        blocks = (up[0][:, None] * self._block_mask(name)).reshape(len(up[0]), -1)
        return StoredWeight(
            [LowRankSum(self._stored(name), blocks * np.float32(self._scale), first)]
        )

    def _stored(self, name: str) -> StoredWeight | Array:
        weight = self.data[name]
        return weight if isinstance(weight, StoredWeight) else self._ops.numpy(weight)

    def lookup(self, name: str, rows: Array | Tensor) -> Tensor:
        ops, found = self._ops, super().lookup(name, rows)
        if (new := self.data.get(name + NEW_ROWS)) is None:
            return found
        padded = ops.concat([new, new.new_zeros([1, new.shape[1]])], 0)
        return found + ops.take(padded, ops.arrays.take(self._steering[1], rows))

    def adapter(self, stored_name: Callable[[str], str], transposed: bool) -> Weights:
        """All that has been trained, under the names that the base's checkpoint has."""
        arrays = {name: self._ops.numpy(self.data[name]) for name in self.trained}
        whole = WeightTable({name: own for name, own in self._table.items() if name in arrays})
        found = {stored_name(k): v for k, v in whole.write(arrays, transposed).items()}
        found[SCALE] = np.array([self._scale])
        for name, weight in self._table.items():
            if name + DOWN in arrays:
                downs = np.split(arrays[name + DOWN], len(weight.names))
                ups = np.split(arrays[name + UP], np.cumsum(weight.part_rows)[:-1])
                for part, down, up in zip(weight.names, downs, ups, strict=True):
                    layer = stored_name(part).removesuffix(".weight")
                    found |= {layer + DOWN: down, layer + UP: up}
            elif self._origins is not None and name in VOCABULARY and name not in arrays:
                none = np.zeros((0, weight.shape[1]), np.float32)
                rows = arrays.get(name + NEW_ROWS, none)
                found |= {stored_name(weight.names[0]) + NEW_ROWS: rows, SOURCES: self._sources}
        return found
