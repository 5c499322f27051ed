"""Gap-sentence generation (Zhang et al., 2020): write the sentences taken out of a passage."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from nlpkit.core.settings import FromFile
from nlpkit.core.task import Example, Export, Row
from nlpkit.plugins.tasks.generation.task import GeneratingSettings, GeneratingTask
from nlpkit.plugins.tasks.pegasus.task import Pegasus
from nlpkit.plugins.tasks.pretraining import gaps
from nlpkit.plugins.tasks.pretraining.passages import PassageSettings, PassageTask, at_least


class GapSettings(PassageSettings, GeneratingSettings):
    passage_length: int = Field(
        256, ge=16, description="About how many tokens of a document make one example"
    )
    selection: Literal["lead", "random", "independent", "sequential", "rouge-l"] = Field(
        "independent", description="Which sentences become the target"
    )
    count_repeats: bool = Field(
        True,
        description="Count repeated words when scoring sentences: the paper's Orig, or else Uniq",
    )
    gap_ratio: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None,
        description="Share of the sentences that become the target (0.3). For rouge-l, their "
        "characters divided by the other sentences' (0.25)",
    )
    keep_share: float = Field(
        0.1, ge=0, le=1, description="Share of the chosen sentences that stay in the source too"
    )
    stop_words: Annotated[list[str], FromFile()] = Field(
        [], description="Words to ignore when scoring sentences: A,B,C or a file of one a line"
    )


class PegasusPretrain(PassageTask, GeneratingTask):
    Settings = GapSettings
    special_tokens = ("end", "mask")

    @classmethod
    def default_tokenizer(cls, family: str) -> str:
        return Pegasus.default_tokenizer(family)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        split = [at_least(2, passage) for (passage,) in rows]
        ids = iter(self.tokenizer.encode(list(chain.from_iterable(split))))
        return [Example([(text, next(ids)) for text in parts], tokens=0) for parts in split]

    def vary(self, example: Example, rng: np.random.Generator, progress: float) -> Example:
        # Sentences that can't fit go first, so that cutting never loses a gap.
        room = self.target_room(0) * 2 // 3 if self.layout.shares_positions else self.target_room(0)
        ends = accumulate(len(ids) + 1 for _, ids in example.data)
        parts = example.data[: max(2, sum(end <= room for end in ends))]
        chosen = self._select([text for text, _ in parts], rng)
        gap = [self.tokenizer.special_id("gap", "mask")]
        masked = {n for n in chosen if rng.random() >= self.settings.keep_share}
        longest = room // 2 if len(parts) == 2 else room
        pieces = [ids[:longest] for _, ids in parts]
        source = [i for n, ids in enumerate(pieces) for i in (gap if n in masked else ids)]
        return self.example(source, [i for n in chosen for i in pieces[n]])

    def _select(self, texts: list[str], rng: np.random.Generator) -> list[int]:
        settings = self.settings
        count = min(len(texts) - 1, max(1, round((settings.gap_ratio or 0.3) * len(texts))))
        if settings.selection in ("lead", "random"):
            order = rng.permutation(len(texts)) if settings.selection == "random" else range(count)
            return sorted(map(int, order[:count]))
        units = [gaps.scoring_units(text, self._stop_words) for text in texts]
        if settings.selection == "rouge-l":
            lengths, ratio = list(map(len, texts)), settings.gap_ratio or 0.25
            return gaps.by_rouge_l(units, lengths, ratio, settings.count_repeats)
        select = gaps.independent if settings.selection == "independent" else gaps.sequential
        return select(units, count, settings.count_repeats)

    @cached_property
    def _stop_words(self) -> set[str]:
        return {word.lower() for word in self.settings.stop_words}

    def measure(self, examples: Sequence[Example]) -> dict[str, tuple[float, int]]:
        total = self.backend.numpy(self.loss(examples)).item()
        return {"loss": (total, sum(example.weight for example in examples))}

    def export(self, peer: str) -> Export:
        self.refuse_copy_head(peer)
        return super().export(peer)
