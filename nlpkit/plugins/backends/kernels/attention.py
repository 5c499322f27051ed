"""Attention straight over packed tokens. Each key head of each lane is one thread's task.

A head's keys are stored transposed, in blocks of LANES slots, and its values as they come. Both
products are then `multiply`. The stores hold words: a float32, or a pair of bf16 that are summed
together, so two features of a key or two slots of a value. The query heads that share a key head
also share a tile.
"""

from typing import Any, NamedTuple

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.plugins.backends.host import aligned
from nlpkit.plugins.backends.kernels.launching import (
    inlined,
    kernel,
    most_threads,
    team_size,
    thread_number,
)
from nlpkit.plugins.backends.kernels.tiles import (
    LOG2_E,
    ROWS,
    exp2,
    larger,
    multiply,
    prefetch_vector,
    round_up,
)
from nlpkit.plugins.backends.kernels.vectors import (
    LANES,
    full,
    highest,
    if_above,
    item_size,
    lane_numbers,
    load,
    store,
    supports,
    total,
    with_half,
)

_HIDDEN = -1e30
_HAS_BF16 = supports("bf16")


class Layout(NamedTuple):
    """A lane is a sequence, or the beams that share one. LANES, in contrast, is a vector's size."""

    heads: int
    key_heads: int
    scale: float
    token_counts: tuple[int, int]
    """The number of queries, and of arrivals."""
    slot_count: int
    band: tuple[int, int]
    """How far before and after a query's column a slot may be, if the query is to see it."""
    queries: Array
    """[lanes, longest]: the query tokens, padded with -1."""
    arrivals: Array
    """[lanes, longest]: the tokens whose keys and values are to be stored, padded with -1."""
    slots: Array
    """The slot of each arrival."""
    lengths: Array
    """[lanes]: how many slots are read."""
    sees: Array
    """[lanes, longest, slots] of uint8, or empty if the band alone decides."""
    bias: Array
    """[heads, offsets], or empty."""
    query_offsets: Array
    """[lanes, longest]. With a key's position added, this is the column of the bias."""
    key_positions: Array
    """[lanes, slots]"""


def new_stores(lanes: int, heads: int, slots: int, width: int, in_bf16: bool) -> list[Array]:
    per_word, slots = 1 + in_bf16, round_up(slots)
    keys = aligned((lanes, heads, slots // LANES * -(-width // per_word), LANES), np.float32)
    values = aligned((lanes, heads, slots // per_word, round_up(width)), np.float32)
    values.fill(0)  # half a word may be read before it is written
    return [keys, values]


def attend(
    in_bf16: bool,
    out: Array,
    queries: Array,
    memory: Array,
    layout: Layout,
    stores: list[Array] | None,
) -> None:
    """`memory` ends in its tokens' keys and values. With no stores, each thread gets its own."""
    threads, width = most_threads(), out.shape[1] // layout.heads
    if out.shape[1] % layout.heads or (len(queries), len(memory)) != layout.token_counts:
        raise ValueError(f"{queries.shape} and {memory.shape} don't fit the plan")
    if len(memory) and memory.shape[1] < 2 * layout.key_heads * width:
        raise ValueError(f"{memory.shape} doesn't fit queries of {out.shape}")
    # The 32 spare columns stop the rows from mapping to the same set of the CPU's cache.
    shape = threads * ROWS, round_up(max(layout.slot_count, width)) + 32
    left = np.zeros(shape, np.uint16 if in_bf16 and _HAS_BF16 else np.float32)
    key = np.empty((threads, round_up(width) + 32), np.uint16 if in_bf16 else np.float32)
    kept = stores or new_stores(threads, 1, layout.slot_count, width, in_bf16)
    scratch = left, key, key.view(np.float32), np.empty(shape, np.float32)
    run = kernel(_attend, "bf16" if in_bf16 else "fp32")
    run(threads, (out, queries, memory, *kept, stores is not None, *scratch, layout))


def _attend(
    out: Array,
    queries: Array,
    memory: Array,
    all_keys: Array,
    all_values: Array,
    keeps: bool,
    left: Array,
    key: Array,
    words: Array,
    scores: Array,
    layout: Layout,
) -> None:
    """Each thread has rows to multiply in `left`, and a row of `key`, which `words` views."""
    heads, me, per_word = layout.key_heads, thread_number(), 4 // item_size(key)
    mine, group, width = me * ROWS, layout.heads // heads, out.shape[1] // layout.heads
    depth = (width + per_word - 1) // per_word
    for task in range(me, len(layout.lengths) * heads, team_size()):
        lane, head = divmod(task, heads)
        place = (lane, head) if keeps else (me, 0)
        keys, values, length = all_keys[place], all_values[place], layout.lengths[lane]
        key_at = memory.shape[1] - (2 * heads - head) * width
        if not keeps and length % per_word:  # or the last task's NaN would stay in half a word
            for j in range(0, width, LANES):
                store(values, (length // per_word, j), LANES, full(0))
        for column in range(_count(layout.arrivals, lane)):
            token, slot = layout.arrivals[lane, column], layout.slots[lane, column]
            _fetch(key, me, memory, token, key_at, width, 1.0)
            for k in range(depth):
                keys[np.uint64(slot // LANES * depth + k), slot % LANES] = words[np.uint64(me), k]
            _write_value(values, slot, per_word, memory, token, key_at + heads * width, width)
        count = _count(layout.queries, lane) * group
        for first in range(0, count, ROWS):
            rows = min(ROWS, count - first)
            for row in range(rows):
                column, own = _query(first + row, head, group)
                token, scale = layout.queries[lane, column], layout.scale * LOG2_E
                _fetch(left, mine + row, queries, token, own * width, width, scale)
            # A cache comes from main memory, so this thread's next head is fetched meanwhile.
            skip = team_size() * (keeps and not first)
            low, high = _band(layout, lane, first // group, (first + rows - 1) // group)
            for j in range(low, high, LANES):
                block = keys[j // LANES * depth : (j // LANES + 1) * depth]
                sums = multiply(left, mine, rows, block, 0, per_word, (skip * keys.size, LANES))
                for row in range(rows):
                    store(scores, (mine + row, j), LANES, sums[row])
            for row in range(rows):
                column, own = _query(first + row, head, group)
                _softmax(left, scores, mine + row, layout, (lane, own, column), low, high)
            for j in range(0, width, LANES):
                read = values[low // per_word : (high + per_word - 1) // per_word]
                fetch = skip * values.size + j * len(read), LANES
                sums = multiply(left, mine, rows, read, j, per_word, fetch)
                for row in range(rows):
                    column, own = _query(first + row, head, group)
                    at = layout.queries[lane, column], own * width + j
                    store(out, at, width - j, sums[row] * scores[mine + row, 0])


@inlined
def _query(number: int, key_head: int, group: int) -> tuple[int, int]:
    """The column and the head of a key head's query of this number."""
    column = number if group == 1 else number // group
    return column, (key_head - column) * group + number


@inlined
def _count(tokens: Array, lane: int) -> int:
    count = 0
    while count < tokens.shape[1] and tokens[lane, count] >= 0:
        count += 1
    return count


@inlined
def _fetch(left: Array, row: int, x: Array, token: int, at: int, width: int, scale: float) -> None:
    for j in range(0, width, LANES):
        store(left, (row, j), LANES, load(x, (token, at + j), width - j) * scale)
        prefetch_vector(x, token, at + j + team_size() * width)  # this thread's next head


@inlined
def _write_value(
    values: Array, slot: int, per_word: int, x: Array, token: int, at: int, width: int
) -> None:
    for j in range(0, width, LANES):
        value = load(x, (token, at + j), width - j)
        if per_word == 2:
            value = with_half(load(values, (slot // 2, j), LANES), value, slot % 2)
        store(values, (slot // per_word, j), LANES, value)
        prefetch_vector(x, token, at + j + team_size() * width)  # this thread's next head


@inlined
def _band(layout: Layout, lane: int, first: int, last: int) -> tuple[int, int]:
    """The slots that the queries of these columns may see, from the start of a block."""
    low = max(0, first - layout.band[0]) // LANES * LANES
    return low, min(layout.lengths[lane], last + layout.band[1] + 1)


@inlined
def _softmax(
    left: Array, scores: Array, row: int, layout: Layout, query: Any, low: int, high: int
) -> None:
    """Write a query's unnormalized weights to `left`, and 1 / their sum over its first score."""
    (lane, head, column), tops, sums = query, full(_HIDDEN), full(0)
    start, end = column - layout.band[0], min(high, column + layout.band[1] + 1)
    if len(layout.bias):
        offset = layout.query_offsets[lane, column]
        for j in range(low, high):
            bias = layout.bias[head, np.uint64(offset + layout.key_positions[lane, j])]
            scores[row, np.uint64(j)] += bias
    for j in range(low, high, LANES):
        seen = end - j - lane_numbers()
        if len(layout.sees):
            seen = load(layout.sees, (lane, column, j), high - j)
        elif j < start:
            seen = if_above(start - j, lane_numbers(), 0, seen)
        own = if_above(seen, 0, load(scores, (row, j), LANES), _HIDDEN)
        store(scores, (row, j), LANES, own)
        tops = larger(tops, own)
    top = highest(tops)
    for j in range(low, high, LANES):
        weights = exp2(load(scores, (row, j), LANES) - top)
        store(left, (row, j - low), LANES, weights)
        sums = sums + weights
    scores[row, 0] = 1 / total(sums)
