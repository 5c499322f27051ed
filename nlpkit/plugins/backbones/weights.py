"""Our names for a backbone's weights, and where checkpoints keep them."""

import re
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.helpers.mapped import StoredWeight
from nlpkit.plugins.backends.base import FrameworkBackend

Renames = Sequence[tuple[str, str]]
VOCABULARY = {"words.weight", "decoder.words.weight", "head.output.weight", "head.output.bias"}
"""The weights that have a row for each token."""


@dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]
    """Hugging Face's tensors that are stacked to make it."""
    shape: tuple[int, ...]
    """Of each of them, with a linear layer's as [out, in]."""
    linear: bool = False
    spread: float = 0.02
    """The deviation of a random start."""
    rows: tuple[int, ...] = ()
    """Each tensor's first size, if they differ in that."""

    @property
    def part_rows(self) -> tuple[int, ...]:
        return self.rows or self.shape[:1] * len(self.names)

    def stored_shapes(self, transposed: bool) -> dict[str, tuple[int, ...]]:
        order, sizes = (
            -1 if transposed and self.linear else 1,
            zip(self.names, self.part_rows, strict=True),
        )
        return {name: (rows, *self.shape[1:])[::order] for name, rows in sizes}

    def is_stored(self, find: Callable[[str], Array | None], transposed: bool) -> bool:
        shapes = self.stored_shapes(transposed).items()
        return all(getattr(find(name), "shape", None) == shape for name, shape in shapes)

    def fresh(self, ours: str, rng: np.random.Generator) -> Array:
        shape = (sum(self.part_rows), *self.shape[1:])
        if len(shape) == 1:
            return np.full(shape, ours.endswith("norm.weight"), dtype=np.float32)
        return rng.standard_normal(shape, np.float32) * np.float32(self.spread)


class WeightTable(dict[str, Weight]):
    def linear(
        self,
        ours: str,
        theirs: Sequence[str],
        outputs: int | tuple[int, ...],
        inputs: int,
        bias: bool = True,
    ) -> None:
        rows = outputs if isinstance(outputs, tuple) else ()
        first = outputs[0] if isinstance(outputs, tuple) else outputs
        names = tuple(f"{name}.weight" for name in theirs)
        self[f"{ours}.weight"] = Weight(names, (first, inputs), linear=True, rows=rows)
        if bias:
            self[f"{ours}.bias"] = Weight(
                tuple(f"{name}.bias" for name in theirs), (first,), rows=rows
            )

    def norm(self, ours: str, theirs: str, width: int, bias: bool = True) -> None:
        for part in ("weight", "bias")[: 1 + bias]:
            self[f"{ours}.{part}"] = Weight((f"{theirs}.{part}",), (width,))

    def lookup(self, ours: str, theirs: str, rows: int, width: int) -> None:
        self[f"{ours}.weight"] = Weight((f"{theirs}.weight",), (rows, width))

    def read(self, find: Callable[[str], Array | None], transposed: bool) -> dict[str, Array]:
        """Every weight, in float32. `transposed` says that linear ones are stored as [in, out]."""
        return {ours: weight.read() for ours, weight in self.locate(find, transposed).items()}

    def locate(
        self, find: Callable[[str], Array | None], transposed: bool
    ) -> dict[str, StoredWeight]:
        """As `read`, but the weights are only checked."""
        weights, faults = {}, []
        for ours, weight in self.items():
            flips = transposed and weight.linear
            parts = []
            for name, shape in weight.stored_shapes(transposed).items():
                if (part := find(name)) is None:
                    faults.append(f"{name} is missing")
                elif part.shape != shape:
                    faults.append(f"{name} is {list(part.shape)}, not {list(shape)}")
                else:
                    parts.append(part.T if flips else part)
            if not faults:
                weights[ours] = StoredWeight(parts)
        refuse_mismatch(faults)
        return weights

    def write(self, weights: Mapping[str, Array], transposed: bool) -> dict[str, Array]:
        return {
            name: np.ascontiguousarray(part.T) if transposed and weight.linear else part
            for ours, weight in self.items()
            for name, part in zip(
                weight.names, np.split(weights[ours], np.cumsum(weight.part_rows)[:-1]), strict=True
            )
        }


def as_array(weight: Array | StoredWeight) -> Array:
    return weight.read() if isinstance(weight, StoredWeight) else weight


class Tensors(UserDict[str, Tensor]):
    """A backbone's weights, by our names.

    A matrix that isn't trained stays in its file until it is used, and is then read a block at a
    time: into the CPU kernels' own form, or into a tensor of the narrowest type that will do. On a
    CPU, a lookup reads only its rows. Asking for a weight by name gives it in float32.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._framework = backend if isinstance(backend, FrameworkBackend) else None
        self._frozen: dict[tuple[StoredWeight, Any], Tensor] = {}
        self._widens = False
        """Whether to keep bf16 even for float32 products, which must then widen it each time."""

    def add(self, name: str, weight: Array | StoredWeight, trains: bool) -> None:
        can_stay = self._framework and len(weight.shape) == 2
        if isinstance(weight, StoredWeight) and can_stay and not trains:
            self.data[name] = weight
        else:
            make = self._backend.parameter if trains else self._backend.tensor
            self.data[name] = make(as_array(weight))

    def tie(self, name: str, other: str) -> None:
        """Make `name` the same weight as `other`, unless it has its own."""
        self.data.setdefault(name, self.data[other])

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(weight := self.data[name], StoredWeight):
            tensor = self._backend.tensor(weight.read())
            self.data |= {tied: tensor for tied, own in self.data.items() if own is weight}
        return self.data[name]

    def array(self, name: str) -> Array:
        weight = self.data[name]
        return weight.read() if isinstance(weight, StoredWeight) else self._backend.numpy(weight)

    def for_linear(self, name: str) -> Tensor:
        """What `Backend.linear` takes as this weight."""
        weight, ops = self.data[name], self._framework
        if not (ops and isinstance(weight, StoredWeight)):
            return weight
        if ops.packs_weights():
            self._frozen.clear()  # A training run needn't hold both forms while it evaluates.
            return weight
        is_widened = self._widens and ops.dtype == ops.framework.float32
        return self._frozen_as(weight, self._exact_type(weight) if is_widened else ops.dtype)

    def lookup(self, name: str, rows: Array | Tensor) -> Tensor:
        table, ops = self.data[name], self._backend
        if not isinstance(table, StoredWeight):
            return ops.take(table, rows)
        if ops.device == "cpu" and table.shape[0] <= table.block_rows:
            return ops.take(self[name], rows)
        if ops.device == "cpu":
            return ops.tensor(table.take(rows if isinstance(rows, np.ndarray) else ops.numpy(rows)))
        # A tied output layer shares the table, if the two types agree.
        return ops.float32(ops.take(self._frozen_as(table, self._exact_type(table)), rows))

    def _exact_type(self, weight: StoredWeight) -> Any:
        assert self._framework
        types = self._framework.framework
        return types.bfloat16 if weight.dtype.name == "bfloat16" else types.float32

    def _frozen_as(self, weight: StoredWeight, dtype: Any) -> Tensor:
        assert self._framework
        if (weight, dtype) not in self._frozen:
            self._frozen[weight, dtype] = self._framework.frozen(weight, dtype)
        return self._frozen[weight, dtype]


def refuse_mismatch(faults: Sequence[str]) -> None:
    if faults:
        more = f"; and {len(faults) - 6} more" if len(faults) > 6 else ""
        raise NlpkitError(
            f"The weights don't match the config: {'; '.join(faults[:6])}{more}. "
            "Check that both come from the same model."
        )


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
