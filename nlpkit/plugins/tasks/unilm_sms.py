"""Restore disguised spam SMS with UniLM's prefix mask (Dong et al., 2019)."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat

from nlpkit.core.settings import FromFile
from nlpkit.core.task import Column, Row
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tasks.contacts import CONTACT, keep_contacts
from nlpkit.plugins.tasks.demos import messages
from nlpkit.plugins.tasks.disguises import synthetic_pairs
from nlpkit.plugins.tasks.generation.task import GeneratingSettings, GeneratingTask

_BREAK = re.compile(r"[。！？；，!?;,\n]")
_SHORTEST_WINDOW = 32


class UnilmSmsSettings(GeneratingSettings):
    keep_contacts: bool = Field(
        True, description="Undo any change that the model made to a link or a long number"
    )
    disguises: NonNegativeFloat = Field(
        0.0, frozen=True, description="Synthetic pairs to add for each training pair"
    )
    clean_texts: Annotated[list[str], FromFile()] = Field(
        [], frozen=True, exclude=True, description="A file of clean messages, to disguise and add"
    )


class UnilmSms(GeneratingTask):
    Settings = UnilmSmsSettings
    columns = (
        Column("disguised", ("raw_data", "source", "src", "input", "text", "原文", "变体")),
        Column("restored", ("right_data", "target", "tgt", "output", "还原", "正确")),
    )
    metrics = ("bleu", "rouge", "exact-match", "cer")
    output_kind = "rewrite"

    @classmethod
    def demo(cls) -> list[Row]:
        return messages.rows()

    @classmethod
    def augment(cls, rows: list[Row], settings: Any) -> list[Row]:
        wanted = settings.disguises or settings.clean_texts
        return synthetic_pairs(rows, settings.clean_texts, settings.disguises) if wanted else []

    @classmethod
    def looks_swapped(cls, rows: Sequence[Row]) -> bool:
        """Disguises draw on more characters than plain text does."""
        disguised, restored = (len(set("".join(texts))) for texts in zip(*rows, strict=True))
        return restored > 1.1 * disguised

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        lengths = sorted(map(len, tokenizer.encode([source for source, _ in rows])))
        return {"usual_longest_source": lengths[len(lengths) * 99 // 100]}

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        windows = [self._windows(source) for (source,) in inputs]
        sources = self.tokenizer.encode([window for parts in windows for window in parts])
        limits = [2 * len(source) + 16 for source in sources]
        restored = iter(self.generate(sources, limits, batch_size))
        outputs = []
        for (source,), parts in zip(inputs, windows, strict=True):
            options = list(islice(restored, len(parts)))
            texts = [
                "".join(option[n % len(option)] for option in options)
                for n in range(max(map(len, options)))
            ]
            if self.settings.keep_contacts:
                texts = [keep_contacts(source, text) for text in texts]
            outputs.append(self.as_output(texts))
        return outputs

    def _windows(self, text: str) -> list[str]:
        """Parts that leave room for their restoration, and are as long as the model is used to."""
        most = min(
            self.target_room(0) * 9 // 20, max(self.facts["usual_longest_source"], _SHORTEST_WINDOW)
        )
        starts = [start for start, _ in self.tokenizer.offsets(text)]
        windows, start, first_token = [], 0, 0
        while first_token + most < len(starts):
            end = _break_point(text, start, max(starts[first_token + most], start + 1))
            windows.append(text[start:end])
            start, first_token = end, bisect_right(starts, end - 1)
        return [*windows, text[start:]]


def _break_point(text: str, start: int, limit: int) -> int:
    """After the last punctuation in the second half, else at the limit; never inside a contact."""
    contacts = [match.span() for match in CONTACT.finditer(text, start, 2 * limit - start)]
    breaks = [match.end() for match in _BREAK.finditer(text, (start + limit) // 2, limit)]
    for end in (*reversed(breaks), *range(limit, start, -1)):
        if not any(first < end < last for first, last in contacts):
            return end
    return limit
