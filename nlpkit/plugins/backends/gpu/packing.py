"""Describe an uncached batch in one vector of integers, from which a GPU makes all that it needs.

Tokens keep their cells through a whole stack, so no layer pads or unpads. If flash attention can
take the batch, its sequences lie end to end. Otherwise they are packed into rows of equal length,
and a mask keeps a row's sequences apart. Spare cells hold filler, whose states nobody reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from nlpkit.core.backend import Heads
from nlpkit.core.tokens import Array, Tokens, count_up
from nlpkit.helpers.padding import bucket_size

# A token's linear layers cost about as much as its attention to this many keys.
_KEYS_WORTH_A_TOKEN = 3000
_ROW_MULTIPLE = 16  # Fused kernels copy a mask whose rows aren't aligned.
_LEAST_CELLS, _LEAST_LONGEST = 64, 128
FILLER = -1
"""The owner of a spare cell."""


class Shape(NamedTuple):
    """All that a stack's operations depend on, apart from the values of its arrays."""

    rows: int
    """0 for sequences that lie end to end."""
    longest: int
    """The length of a row, or a bound on that of a sequence."""
    is_causal: bool
    counts_up: bool
    """Whether the positions in every sequence rise one at a time."""
    sizes: tuple[tuple[str, int], ...]
    """The arrays' names and lengths, in the vector's order."""


@dataclass(frozen=True)
class Packing:
    shapes: tuple[Shape, ...]
    """One for each stack."""
    numbers: Array
    cells: list[Array]
    """For each stack, its tokens' cells."""
    sizes: list[int]
    """How many cells each stack has."""


def pack(stacks: Sequence[tuple[Tokens, Heads]], has_flash: bool, bucketed: bool) -> Packing:
    """`bucketed` rounds every size up to one of a few, so that batches can share a recording."""
    lengths = np.array([tokens.lengths for tokens, _ in stacks])
    is_plain = all(
        heads.bias is None
        and heads.window is None
        and (tokens.are_bidirectional or tokens.are_causal)
        for tokens, heads in stacks
    )
    place = _end_to_end if has_flash and is_plain and lengths.all() else _in_rows
    shapes, parts, all_cells, sizes = [], list[Array](), [], []
    for (tokens, heads), (rows, longest, bounds) in zip(
        stacks, place(lengths, bucketed), strict=True
    ):
        size, sequences = rows * longest or int(bounds[-1]), len(tokens.lengths)
        cells = bounds[:sequences].repeat(tokens.lengths) + count_up(tokens.lengths)
        names = (
            "ids",
            "positions",
            "segments",
            "tasks",
            *("levels", "reaches", "owners") * (rows > 0),
        )
        arrays = {name: np.full(size, FILLER * (name == "owners")) for name in names}
        for name in names:
            arrays[name][cells] = getattr(tokens, name)
        counts_up = True
        if not rows:
            arrays["bounds"] = bounds
        elif heads.bias is not None and heads.bucket is not None:
            counts_up = bool(
                ((np.diff(tokens.positions) == 1) | (np.diff(tokens.owners) > 0)).all()
            )
            most = longest if counts_up else _bucket(int(tokens.positions.max()) + 1, longest)
            arrays["buckets"] = heads.bucket(np.arange(-most, most + 1))
        is_causal = not rows and not tokens.are_bidirectional
        own_sizes = tuple((name, len(array)) for name, array in arrays.items())
        shapes.append(Shape(rows, longest, is_causal, counts_up, own_sizes))
        parts += arrays.values()
        all_cells.append(cells)
        sizes.append(size)
    return Packing(tuple(shapes), np.concatenate(parts), all_cells, sizes)


def _bucket(size: int, least: int = 1) -> int:
    """Round up by less than a quarter."""
    return bucket_size(max(size, least), 3)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _end_to_end(lengths: Array, bucketed: bool) -> list[tuple[int, int, Array]]:
    """For each stack: no rows, a bound on a sequence's length, and the sequences' bounds.

    A cell outside every sequence would be left unwritten, so filler makes up sequences of its own.
    Every stack has as many, and none is empty, so that a decoder's filler has some memory to see.
    """
    longest, totals = lengths.max(axis=1).tolist(), lengths.sum(axis=1)
    if bucketed:
        longest = [_power_of_two(max(own, _LEAST_LONGEST)) for own in longest]
        for pieces in count(1):
            spare = np.array([_bucket(int(n) + pieces, _LEAST_CELLS) for n in totals]) - totals
            if (spare <= pieces * np.array(longest)).all():
                break
        filler = (spare[:, None] + np.arange(pieces)) // pieces
        sequences = lengths.shape[1] + pieces
        empty = np.zeros((len(lengths), _power_of_two(sequences) - sequences), np.int64)
        lengths = np.hstack([lengths, filler, empty])
    return [(0, most, np.cumsum([0, *own])) for most, own in zip(longest, lengths, strict=True)]


def _in_rows(lengths: Array, bucketed: bool) -> list[tuple[int, int, Array]]:
    """For each stack: the rows, their length, and each sequence's first cell.

    Sequences are dealt to the rows back and forth, longest first. A source and its target share a
    row. Fewer rows leave less filler, but their attention costs more.
    """
    ranks = np.argsort(np.argsort(-lengths.sum(axis=0), kind="stable"))
    options = []
    for rows in {-(-len(ranks) // each) for each in (1, 2, 4, 8, 16, len(ranks))}:
        rows = _bucket(rows) if bucketed else rows
        turn, column = np.divmod(ranks, rows)
        homes = np.where(turn % 2, rows - 1 - column, column)
        needed = [max(1, int(np.bincount(homes, own).max())) for own in lengths]
        needed = list(map(_bucket, needed)) if bucketed else needed
        longest = [-(-n // _ROW_MULTIPLE) * _ROW_MULTIPLE for n in needed]
        cost = sum(rows * n * (n + _KEYS_WORTH_A_TOKEN) for n in longest)
        options.append((cost, rows, longest, homes))
    _, rows, longest, homes = min(options, key=lambda option: option[:2])
    order, placed = np.argsort(homes, kind="stable"), []
    for own, length in zip(lengths, longest, strict=True):
        before = np.cumsum(own[order]) - own[order]
        columns = before - before[np.searchsorted(homes[order], homes[order])]
        placed.append((rows, length, homes * length + columns[np.argsort(order)]))
    return placed
