"""ERNIE-GEN (Xiao et al., 2020): continue a text by infilling, trained on noised targets."""

import logging
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Row
from nlpkit.plugins.tasks.demos import announcements
from nlpkit.plugins.tasks.generation.layouts import InfillingLayout, Layout
from nlpkit.plugins.tasks.generation.task import GeneratingSettings, GeneratingTask

logger = logging.getLogger(__name__)


class ErnieGenSettings(GeneratingSettings):
    max_source_length: PositiveInt = 128
    max_target_length: PositiveInt = 128
    pair_length: Annotated[int, Field(ge=4)] = 62
    noise: Annotated[float, Field(ge=0, le=1)] = 0.0
    noise_with: Literal["random", "token"] = "random"


class ErnieGen(GeneratingTask):
    Settings = ErnieGenSettings
    columns = (
        Column("source", ("src", "input", "prompt", "text", "content", "原文", "上文")),
        Column(
            "target", ("tgt", "output", "continuation", "completion", "续写", "下文"), optional=True
        ),
    )
    metrics = ("rouge", "bleu")

    @classmethod
    def demo(cls) -> list[Row]:
        return announcements.rows()

    def make_layout(self) -> Layout:
        query = self.tokenizer.special_id("query", "mask")
        return InfillingLayout(
            self.backbone.segment_count - 1, self.tokenizer.special_id("start"), query
        )

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        """A row with no target is a document."""
        size = settings.pair_length
        pairs = [pair for row in rows for pair in ([row] if row[1:] else _pairs(row[0], size))]
        if not pairs:
            raise NlpkitError("The documents are too short to cut into sources and targets.")
        return pairs

    def cut(self, source: list[int], target: list[int]) -> tuple[list[int], list[int]]:
        """A continuation follows the source's end, so that is the part to keep."""
        kept, target = super().cut(
            source[: self.settings.max_source_length], target[: self.settings.max_target_length]
        )
        return source[len(source) - len(kept) :], target

    def fed_target(self, target: list[int], rng: np.random.Generator) -> list[int]:
        count = int(self.settings.noise * len(target))
        noised = np.array(target, dtype=np.int64)
        noised[rng.choice(len(target), count, replace=False)] = (
            rng.integers(1, len(self.tokenizer), count)
            if self.settings.noise_with == "random"
            else self.tokenizer.special_id("noise", "mask")
        )
        return [int(token) for token in noised]

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        limit = self.settings.max_target_length
        whole = self.tokenizer.encode([source for (source,) in inputs])
        sources = [self.cut(source, [0] * limit)[0] for source in whole]
        if cut := [len(s) for s, w in zip(sources, whole, strict=True) if len(s) < len(w)]:
            logger.info("%d long texts are continued from their last %d tokens.", len(cut), cut[0])
        outputs = self.generate(sources, [limit] * len(sources), batch_size)
        return [self.as_output(texts) for texts in outputs]


def _pairs(document: str, size: int) -> list[Row]:
    """Consecutive targets, each with the text before it.

    Sources vary in length, as typed text does, and the first is the document's opening.
    """
    rng = np.random.default_rng(zlib.crc32(document.encode()))
    first = int(rng.integers(1, max(1, min(size, len(document) // 2)) + 1))
    lengths = rng.integers(size // 4, size + size // 2, size=len(document) // size + 1)
    return [
        (document[max(0, start - length) : start], document[start : start + size])
        for start, length in zip(range(first, len(document), size), lengths, strict=False)
    ]
