"""Beam search, as transformers defines it."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from nlpkit.core.decoder import Decoder, Step
from nlpkit.plugins.decoders.rules import RuleSettings, apply_rules, best_cells, without_end


class BeamSettings(RuleSettings):
    beams: PositiveInt = Field(4, description="How many hypotheses the search keeps")
    n: PositiveInt = Field(1, description="How many results to give, best first")
    length_penalty: float = Field(1.0, description="The exponent α. Higher favours longer outputs")
    length_penalty_style: Literal["transformers", "ernie-gen"] = Field(
        "transformers", description="Divide a score by length^α, or by ((5 + length) / 6)^α"
    )
    early_stopping: bool | Literal["never"] = Field(
        False, description="Stop once `beams` hypotheses have ended, as in transformers"
    )

    @model_validator(mode="after")
    def _enough_beams(self) -> Self:
        if self.n > self.beams:
            raise ValueError(f"n = {self.n} needs as many beams. Add --set beams={self.n}")
        return self


class Beam(Decoder):
    Settings = BeamSettings
    settings: BeamSettings

    @property
    def results(self) -> int:
        return self.settings.n

    def decode(self, step: Step) -> list[list[list[int]]]:
        beams, ops, ends = self.settings.beams, step.backend, step.end_ids
        # Enough candidates are left even if every beam chooses every end token.
        width = (1 + len(ends)) * beams
        finished: list[list[tuple[float, list[int]]]] = [[] for _ in step.sources]
        owners = np.arange(len(finished))
        outputs = np.zeros((len(owners), 0), dtype=np.int64)
        totals = np.zeros(len(owners), dtype=np.float32)
        scores = step.start()
        while True:
            scores = ops.log_softmax(scores)
            scores = apply_rules(scores, outputs, owners, step, self.settings)
            gains, tokens = ops.top_k(scores, min(width, scores.shape[1]))
            candidates = totals[:, None] + gains
            length = outputs.shape[1] + 1
            chosen: list[tuple[int, int]] = []
            for source in np.unique(owners):
                limit, done = step.limits[source], finished[source]
                going = []
                for rank, cell in enumerate(best_cells(candidates, owners == source, width)):
                    if tokens[cell] not in ends and length < limit:
                        going.append(cell)
                    elif rank < beams:
                        ids = without_end(np.append(outputs[cell[0]], tokens[cell]), step)
                        done.append((candidates[cell] / self._penalty(length, len(ids)), ids))
                done.sort(key=lambda hypothesis: -hypothesis[0])
                del done[beams:]
                if going and self._can_improve(done, candidates[going[0]], length, limit):
                    chosen += going[:beams]
            if not chosen:
                return [[ids for _, ids in done[: self.results]] for done in finished]
            parents, columns = np.array(chosen).T
            step.select(parents)
            owners, totals = owners[parents], candidates[parents, columns]
            outputs = np.column_stack([outputs[parents], tokens[parents, columns]])
            scores = step.advance(outputs[:, -1:])

    def _penalty(self, length: int, length_without_end: int) -> float:
        ernie_gen = self.settings.length_penalty_style == "ernie-gen"
        base = (5 + length_without_end) / 6 if ernie_gen else length
        return float(base**self.settings.length_penalty)

    def _can_improve(
        self, done: list[tuple[float, list[int]]], best_total: float, length: int, limit: int
    ) -> bool:
        if len(done) < self.settings.beams:
            return True
        if self.settings.early_stopping is True:
            return False
        if self.settings.early_stopping == "never" and self.settings.length_penalty > 0:
            length = limit
        return best_total / self._penalty(length, length) > done[-1][0]
