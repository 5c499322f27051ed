"""Rules that every decoder applies to the scores before it chooses."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import NonNegativeInt, PositiveFloat

from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Step
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.tokens import Array


class RuleSettings(Settings):
    min_length: NonNegativeInt = 0
    repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram: NonNegativeInt = 0
    repeat_source: bool = False
    forced_first_id: NonNegativeInt | None = None
    forced_last_id: NonNegativeInt | None = None


def apply_rules(
    scores: Tensor, outputs: Array, owners: Array, step: Step, rules: RuleSettings
) -> Tensor:
    """`outputs` is [rows, generated so far], and `owners` has each row's source."""
    ops = step.backend
    row_count, vocabulary = scores.shape
    rows, length = np.arange(row_count), outputs.shape[1]
    history = np.hstack([np.tile(np.array(step.prompt, dtype=np.int64), (row_count, 1)), outputs])
    cells = scores.reshape([-1, 1])
    history_cells = rows[:, None] * vocabulary + history

    if rules.repetition_penalty != 1 and history.size:
        used = np.unique(history_cells)
        old = ops.numpy(ops.take(cells, used))
        new = np.where(old < 0, old * rules.repetition_penalty, old / rules.repetition_penalty)
        cells = ops.put(cells, used, ops.tensor(new))

    banned_ids = [*step.banned_ids, *([step.end_id] if length < rules.min_length else [])]
    banned = (rows[:, None] * vocabulary + np.array(banned_ids, dtype=np.int64)).ravel()
    n = rules.no_repeat_ngram
    if 0 < n <= history.shape[1]:
        ngrams = sliding_window_view(history, n, axis=1)
        repeats = (ngrams[:, :, :-1] == history[:, None, history.shape[1] - n + 1 :]).all(axis=2)
        for row, at in np.argwhere(repeats) if rules.repeat_source else ():
            repeats[row, at] = not _occurs(ngrams[row, at], step.sources[owners[row]])
        banned = np.union1d(banned, history_cells[:, n - 1 :][repeats])
    if len(banned):
        cells = ops.put(cells, banned, ops.tensor(np.full((len(banned), 1), -np.inf, np.float32)))

    scores = cells.reshape([row_count, vocabulary])
    if length == 0:
        scores = _force(scores, rows, rules.forced_first_id, step)
    return _force(scores, rows[step.limits[owners] == length + 1], rules.forced_last_id, step)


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
    return [int(token) for token in ids if token != step.end_id]


def best_cells(candidates: Array, mine: Array, count: int) -> list[tuple[int, int]]:
    """The (row, column) of the highest finite candidates in the rows that `mine` marks."""
    rows = np.flatnonzero(mine)
    flat = candidates[rows].ravel()
    best = np.argsort(-flat, kind="stable")[:count]
    row, column = np.divmod(best[np.isfinite(flat[best])], candidates.shape[1])
    return list(zip(rows[row].tolist(), column.tolist(), strict=True))
