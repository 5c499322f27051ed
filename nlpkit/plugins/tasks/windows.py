"""Read a long text as several windows, and average what each of them gives."""

from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import ClassVar, Literal, TypeAlias

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Tensor
from nlpkit.core.settings import Settings
from nlpkit.core.task import Row
from nlpkit.core.tokens import Array, grid
from nlpkit.plugins.tasks.encoding import EncodingSettings, EncodingTask, Framed, PerBatch

Windows: TypeAlias = tuple[Framed, ...]
"""One input. Its windows are of nearly equal length, so their plain mean weighs tokens alike."""


class WindowSettings(EncodingSettings):
    long_texts: Literal["windows", "cut"] | None = Field(
        None,
        description="Average a long text's windows, or read only its start. "
        "Default: windows if nlpkit trains the model",
    )


class WindowedTask(EncodingTask):
    """A task that makes one vector of each input."""

    Settings: ClassVar[type[Settings]] = WindowSettings

    @property
    def cuts(self) -> bool:
        return (self.settings.long_texts or self.facts.get("long_texts")) != "windows"

    def windows(
        self,
        first: Sequence[int],
        second: Sequence[int] | None = None,
        limit: int | None = None,
        prompt: int = 0,
    ) -> Windows:
        """Every window repeats the text's `prompt` first tokens."""
        framed = self.frame(first, second, limit)
        if not framed.cut or self.cuts:
            return (framed,)
        room = self.room(second is not None, limit)
        if second is not None:
            return tuple(self.frame(a, b, limit) for a, b in pair_windows(first, second, room))
        head = first[: min(prompt, room // 2)]
        parts = split_evenly(first[len(head) :], room - len(head))
        return tuple(self.frame([*head, *part], None, limit) for part in parts)

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        return super().characters_read(inputs) if self.cuts else [None] * len(inputs)

    def start_means(
        self, inputs: Sequence[Windows], batch_size: int, per_batch: PerBatch
    ) -> Callable[[], list[Array]]:
        """As `start_computing`, with the mean of each input's windows."""
        collect = self.start_computing(list(chain.from_iterable(inputs)), batch_size, per_batch)

        def means() -> list[Array]:
            results = collect()
            return [
                results[start] if stop == start + 1 else np.mean(results[start:stop], axis=0)
                for start, stop in pairwise(np.cumsum([0, *map(len, inputs)]).tolist())
            ]

        return means

    def mean_vectors(
        self, inputs: Sequence[Windows], encode: Callable[[list[Framed]], Tensor]
    ) -> Tensor:
        """For training: [inputs, width], the mean of what `encode` gives each input's windows.

        No more windows are in memory at once than there are inputs in one of the `passes`.
        """
        ops, windows = self.backend, list(chain.from_iterable(inputs))
        if ops.arrays.on_device and self.passes == 1 and len(windows) == len(inputs):
            return encode(windows)  # A device packs a batch equally well in any order.
        by_length = np.argsort([len(window.ids) for window in windows], kind="stable")
        ordered, size = [windows[n] for n in by_length], -(-len(inputs) // self.passes)
        # The last part, which is the largest, keeps its activations and is encoded only once.
        earlier, last = ordered[:-size], ordered[-size:]
        parts = [
            ops.cache_gradient(encode, earlier[n : n + size]) for n in range(0, len(earlier), size)
        ]
        vectors = ops.concat([*parts, encode(last)], axis=0) if parts else encode(last)
        places = np.argsort(by_length)
        if len(windows) == len(inputs):
            return ops.take(vectors, places)
        counts = np.array([len(own) for own in inputs])
        index, real = grid(np.cumsum(counts) - counts, counts)
        shares = (real / counts[:, None]).astype(np.float32)[:, :, None]
        index, shares = ops.arrays.upload(places[index], shares)
        return ops.sum(ops.take(vectors, index) * ops.arrays.tensor(shares), axis=1)


def count_tokens(windows: Windows) -> int:
    return sum(len(window.ids) for window in windows)


def split_evenly(ids: Sequence[int], room: int, least: int = 1) -> list[Sequence[int]]:
    """The fewest parts of at most `room` ids, but at least `least` parts."""
    count = max(least, -(-len(ids) // room))
    return [ids[n * len(ids) // count : (n + 1) * len(ids) // count] for n in range(count)]


def pair_windows(
    first: Sequence[int], second: Sequence[int], room: int
) -> list[tuple[Sequence[int], Sequence[int]]]:
    """Both texts advance together. One that fits in half of the room is whole in every window."""
    if len(first) > len(second):
        return [(a, b) for b, a in pair_windows(second, first, room)]
    short = split_evenly(first, room // 2)
    long = split_evenly(second, room - max(map(len, short)), least=len(short))
    return [(short[n * len(short) // len(long)], part) for n, part in enumerate(long)]
