"""Rules that every decoder applies to the scores before it chooses."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, NonNegativeInt, PositiveFloat

from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Step
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.tokens import Array


class RuleSettings(Settings):
    min_length: NonNegativeInt = Field(0, description="The fewest tokens in an output")
    repetition_penalty: PositiveFloat = Field(
        1.0, description="Above 1, lowers the scores of tokens already output"
    )
    no_repeat_ngram: NonNegativeInt = Field(0, description="Forbid repeating n-grams of this size")
    repeat_source: bool = Field(
        False, description="Exempt the source's n-grams from no_repeat_ngram"
    )
    forced_first_id: NonNegativeInt | None = Field(None, description="A token that must come first")
    forced_last_id: NonNegativeInt | None = Field(
        None, description="A token that must come last, if the length limit is reached"
    )


def apply_rules(
    scores: Tensor, outputs: Array, owners: Array, step: Step, rules: RuleSettings
) -> Tensor:
    """`outputs` has each row's tokens so far, padded with -1, and `owners` each row's source."""
    ops = step.backend
    row_count, vocabulary = scores.shape
    rows, lengths = np.arange(row_count), (outputs >= 0).sum(axis=1)
    cells, firsts = scores.reshape([-1, 1]), rows[:, None] * vocabulary
    banned = [
        (firsts + np.array(step.banned_ids, dtype=np.int64)).ravel(),
        (firsts[lengths < rules.min_length] + np.array(step.end_ids)).ravel(),
    ]
    n = rules.no_repeat_ngram
    if rules.repetition_penalty != 1 or n:
        history = _history(outputs, owners, step)
        if rules.repetition_penalty != 1 and history.size:
            used = np.unique((firsts + history)[history >= 0])
            old = ops.numpy(ops.take(cells, used))
            new = np.where(old < 0, old * rules.repetition_penalty, old / rules.repetition_penalty)
            cells = ops.put(cells, used, ops.tensor(new))
        if 0 < n <= history.shape[1]:
            ngrams = sliding_window_view(history, n, axis=1)
            latest = history[:, None, history.shape[1] - n + 1 :]
            repeats = (ngrams[:, :, :-1] == latest).all(axis=2) & (ngrams[:, :, 0] >= 0)
            for row, at in np.argwhere(repeats) if rules.repeat_source else ():
                repeats[row, at] = not _occurs(ngrams[row, at], step.sources[owners[row]])
            banned.append((firsts + history[:, n - 1 :])[repeats])
    if len(places := np.concatenate(banned)):
        cells = ops.put(cells, places, ops.tensor(np.full((len(places), 1), -np.inf, np.float32)))

    scores = _force(cells.reshape(scores.shape), rows[lengths == 0], rules.forced_first_id, step)
    return _force(scores, rows[step.limits[owners] == lengths + 1], rules.forced_last_id, step)


def _history(outputs: Array, owners: Array, step: Step) -> Array:
    """Each row's prompt and output, with all the padding on the left."""
    if step.prompts:
        prompts = np.full((len(step.prompts), max(map(len, step.prompts))), -1)
        for row, prompt in zip(prompts, step.prompts, strict=True):
            row[: len(prompt)] = prompt
        outputs = np.hstack([prompts[owners], outputs])
    return np.take_along_axis(outputs, np.argsort(outputs >= 0, axis=1, kind="stable"), axis=1)


def _occurs(ngram: Array, source: Sequence[int]) -> bool:
    fits = len(ngram) <= len(source)
    return fits and bool((sliding_window_view(source, len(ngram)) == ngram).all(axis=1).any())


def _force(scores: Tensor, rows: Array, token_id: int | None, step: Step) -> Tensor:
    if token_id is None or not len(rows):
        return scores
    if token_id >= scores.shape[1]:
        raise NlpkitError(f"The forced id {token_id} is past the last id, {scores.shape[1] - 1}.")
    forced = np.full((len(rows), scores.shape[1]), -np.inf, np.float32)
    forced[:, token_id] = 0
    return step.backend.put(scores, rows, step.backend.tensor(forced))


def without_end(ids: Array, step: Step) -> list[int]:
    ends = step.end_ids
    return [token for token in ids.tolist() if token not in ends]


def best_cells(candidates: Array, mine: Array, count: int) -> list[tuple[int, int]]:
    """The (row, column) of the highest finite candidates in the rows that `mine` marks."""
    rows = np.flatnonzero(mine)
    flat = candidates[rows].ravel()
    best = np.argsort(-flat, kind="stable")[:count]
    row, column = np.divmod(best[np.isfinite(flat[best])], candidates.shape[1])
    return list(zip(rows[row].tolist(), column.tolist(), strict=True))
