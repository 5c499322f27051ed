"""Greedy decoding. A pass may also check drafted tokens, and keeps those it would have chosen."""

from typing import ClassVar

import numpy as np

from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Decoder, Step
from nlpkit.core.tokens import Array
from nlpkit.plugins.decoders.rules import RuleSettings, apply_rules, without_end


class Drafter:
    """Guesses what each running row outputs next. This one never does."""

    def draft(self, outputs: list[Array], owners: Array) -> Array:
        return np.zeros((len(owners), 0), dtype=np.int64)

    def learn(self, owners: Array, drafts: Array, picks: Array, accepted: Array) -> None:
        """`picks` has the model's choice in place of each drafted token, and after the last."""


class Greedy(Decoder):
    Settings: ClassVar[type[RuleSettings]] = RuleSettings

    def drafter(self, step: Step) -> Drafter:
        return Drafter()

    def decode(self, step: Step) -> list[list[list[int]]]:
        owners, drafter = np.arange(len(step.sources)), self.drafter(step)
        outputs = np.full((len(owners), step.limits.max()), -1)
        lengths = np.zeros(len(owners), dtype=np.int64)
        drafts, scores = outputs[:, :0], step.start()
        while True:
            so_far = outputs[owners, : lengths.max()]
            picks = self._picks(scores, so_far, drafts, owners, step)
            accepted = (picks[:, :-1] == drafts).cumprod(axis=1).sum(axis=1)
            drafter.learn(owners, drafts, picks, accepted)
            before_end = (picks[..., None] != step.end_ids).all(axis=2).cumprod(axis=1).sum(axis=1)
            room = step.limits[owners] - lengths
            counts = np.minimum(np.minimum(accepted, before_end) + 1, room)
            rows, columns = np.nonzero(np.arange(picks.shape[1]) < counts[:, None])
            outputs[owners[rows], lengths[rows] + columns] = picks[rows, columns]
            running = (counts <= before_end) & (counts < room)
            if not running.any():
                return [[without_end(ids[ids >= 0], step)] for ids in outputs]
            if drafts.size:
                step.rewind(drafts.shape[1] - accepted)
            if not running.all():
                step.select(np.flatnonzero(running))
            owners, lengths = owners[running], (lengths + counts)[running]
            written = [outputs[n, :length] for n, length in zip(owners, lengths, strict=True)]
            drafts = drafter.draft(written, owners)
            scores = step.advance(np.column_stack([outputs[owners, lengths - 1], drafts]))

    def _picks(
        self, scores: Tensor, outputs: Array, drafts: Array, owners: Array, step: Step
    ) -> Array:
        """The best token after each row's output, and after each beginning of its draft."""
        count = drafts.shape[1] + 1
        beginnings = np.where(np.tri(count, count - 1, -1, bool), drafts[:, None, :], -1)
        outputs = np.hstack(
            [outputs.repeat(count, axis=0), beginnings.reshape(len(owners) * count, count - 1)]
        )
        scores = apply_rules(scores, outputs, owners.repeat(count), step, self.settings)
        return step.backend.top_k(scores, 1)[1].reshape(len(owners), count)
