"""What ROUGE and BLEU share: cutting texts into units, and averaging over pairs."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field

from nlpkit.core.metric import Metric
from nlpkit.core.settings import Settings
from nlpkit.helpers.text import IDEOGRAPH

# Aligning two texts takes time by the square of their length, and can't be interrupted.
MOST_CHARACTERS = 100_000

# Ideographs, then Thai and Lao, Tibetan and Burmese, Khmer, and kana.
_UNSPACED = re.compile(f"{IDEOGRAPH.pattern}|[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


class OverlapSettings(Settings):
    unit: Literal["auto", "char", "word"] = Field(
        "auto", description="What is counted. auto is characters for unspaced text, such as Chinese"
    )


class OverlapMetric(Metric):
    Settings = OverlapSettings
    takes = str
    several_references = True
    most_characters = MOST_CHARACTERS
    names: ClassVar[tuple[str, ...]]

    def compute(
        self, predictions: Sequence[str], references: Sequence[Sequence[str]]
    ) -> dict[str, float]:
        unit = self.settings.unit
        by_character = unit == "char" or (unit == "auto" and _is_unspaced([*chain(*references)]))
        scores = []
        for text, options in zip(predictions, references, strict=True):
            prediction = self._units(text, by_character)
            wanted = [units for option in options if (units := self._units(option, by_character))]
            scorable = prediction and wanted
            scores.append(self.best(prediction, wanted) if scorable else [0.0] * len(self.names))
        return dict(zip(self.names, map(fmean, zip(*scores, strict=True)), strict=True))

    def best(self, prediction: list[str], references: list[list[str]]) -> Sequence[float]:
        """Each score against the reference that suits it best."""
        scores = [self.pair(prediction, reference) for reference in references]
        return list(map(max, zip(*scores, strict=True)))

    def _units(self, text: str, by_character: bool) -> list[str]:
        characters = "".join(text.split())
        if not characters.strip("."):
            return []
        return list(characters) if by_character else self.words(text)

    def words(self, text: str) -> list[str]:
        return text.split()

    @abstractmethod
    def pair(self, prediction: list[str], reference: list[str]) -> Sequence[float]:
        """One score per name."""


def _is_unspaced(texts: Sequence[str]) -> bool:
    """A Chinese name in English text doesn't count; a long link in Chinese text doesn't hide it."""
    characters = sum(len(_UNSPACED.findall(text)) for text in texts)
    spaced_words = sum(len(_UNSPACED.sub(" ", text).split()) for text in texts)
    return characters > 0 and 2 * characters >= spaced_words
