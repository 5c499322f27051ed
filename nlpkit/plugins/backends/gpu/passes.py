"""A model's uncached pass on a GPU: one upload, and from there a function of tensors alone."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nlpkit.core.backend import Heads, Tensor
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.backends.gpu.attention import PackedStack, unpack
from nlpkit.plugins.backends.gpu.packing import pack
from nlpkit.plugins.backends.gpu.replaying import MOST_CELLS, Replayer
from nlpkit.plugins.backends.precision import Holders

if TYPE_CHECKING:
    from nlpkit.plugins.backends.base import FrameworkBackend

Compute = Callable[[list[PackedStack], Tensor | None], list[Tensor]]
"""Gives each stack's states. Of the last stack, it may be asked for some cells only."""


class DevicePasses:
    def __init__(self, backend: "FrameworkBackend", width: int, head_widths: Sequence[int]) -> None:
        self._ops, self._head_widths = backend, head_widths
        self._replayer = Replayer(backend, width)

    def run(
        self,
        stacks: Sequence[tuple[Tokens, Heads]],
        wanted: Array | None,
        compute: Compute,
        weights: Holders,
    ) -> Tensor:
        """The states of the `wanted` tokens, which are numbered through all the stacks."""
        ops, counts = self._ops, [len(tokens.ids) for tokens, _ in stacks]
        # Recomputing saves and restores the random state, which a capture doesn't allow.
        replays = ops.settings.replay and not (ops.is_training and ops.settings.recompute)
        replays = replays and sum(counts) <= MOST_CELLS
        packing = pack(stacks, all(map(ops.has_flash_attention, self._head_widths)), replays)
        shapes, length = packing.shapes, len(packing.numbers)
        chosen = np.arange(sum(counts)) if wanted is None else wanted
        # The first stack whose states are needed.
        first = 0 if (chosen < sum(counts[:-1])).any() else len(stacks) - 1
        starts = np.cumsum([0, *packing.sizes[first:]])
        cells = np.concatenate(list(map(np.add, packing.cells[first:], starts)))
        cells, size = cells[chosen - sum(counts[:first])], int(starts[-1])
        sent = ops.tensor(np.concatenate([packing.numbers, cells]))
        numbers, picked = sent[:length], sent[length:]

        def states(numbers: Tensor, picked: Tensor | None = None) -> Tensor:
            found = compute(list(unpack(ops, shapes, numbers)), picked)[first:]
            return ops.concat(found, 0) if found[1:] else found[0]

        if replays and size <= MOST_CELLS:
            whole = self._replayer.run((shapes, first), states, numbers, size, weights)
        elif first == len(stacks) - 1 and 2 * len(cells) < counts[-1]:
            return states(numbers, picked)
        else:
            whole = states(numbers)
        return whole if np.array_equal(cells, np.arange(size)) else ops.take(whole, picked)
