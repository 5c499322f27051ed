"""ERNIE-GEN (Xiao et al., 2020): continue a text by infilling, trained on noised targets."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt

from nlpkit.core.backbone import Backbone, Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Example, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tasks.ernie_gen import demo
from nlpkit.plugins.tasks.generation.instructed import InstructedSettings, InstructedTask
from nlpkit.plugins.tasks.generation.layouts import InfillingLayout, Layout
from nlpkit.plugins.tasks.generation.published import CONTINUES, published_generator
from nlpkit.plugins.tasks.generation.task import GeneratingTask, joined


class ErnieGenSettings(InstructedSettings):
    max_source_length: PositiveInt = Field(128, description="Tokens kept from a source's end")
    max_target_length: PositiveInt = Field(
        128, description="Tokens kept from a target's start, and the most that are generated"
    )
    pair_length: int = Field(62, ge=4, description="Characters per target cut from a document")
    noise: float = Field(
        0.0, ge=0, le=1, description="Share of target tokens that the model sees replaced"
    )
    noise_with: Literal["random", "token"] = Field(
        "random", description="The noise: random tokens, or [NOISE] ([MASK] if there is none)"
    )


class ErnieGen(InstructedTask):
    Settings = ErnieGenSettings
    needs = "infilling"
    special_tokens = ("end", "mask")
    output_kind = "continuation"
    cut_warning = "Long texts are continued from their last {} tokens."
    columns = (
        Column("source", ("src", "input", "prompt", "text", "content", "原文", "上文")),
        Column(
            "target", ("tgt", "output", "continuation", "completion", "续写", "下文"), optional=True
        ),
    )
    metrics = ("rouge", "bleu")
    default_instructions: ClassVar[dict[str, str]] = {
        "zh": "续写下面的文字，只输出续写的部分。",
        "en": "Continue this text. Write only the continuation.",
    }
    prompt = GeneratingTask.prompt  # It can be streamed, as its `spell` only appends.

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        """A published language model continues texts as it is, a token at a time."""
        state = published_generator(checkpoint, folder, CONTINUES)
        if state.trained:
            state.settings["max_source_length"] = state.settings["max_length"]
        return cls.with_instructions(state, folder)

    @classmethod
    def special_tokens_for(cls, tokenizer: Tokenizer) -> tuple[str, ...]:
        return ("end",) if tokenizer.chat_template else cls.special_tokens

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        if tokenizer.chat_template and settings.noise_with == "token":
            raise NlpkitError("A model with a chat template takes only --set noise_with=random.")
        return super().study(rows, tokenizer, settings)

    def make_layout(self) -> Layout:
        """An instruction model keeps to predicting the next token, as it was taught."""
        if self.facts.get("published") or self.tokenizer.chat_template:
            return super().make_layout()
        return infilling_layout(self.backbone, self.tokenizer)

    @classmethod
    def looks_swapped(cls, rows: Sequence[Row]) -> bool:
        """In the right order, the two characters where the texts meet are a familiar pair."""
        seen = {text[n : n + 2] for row in rows for text in row for n in range(len(text) - 1)}
        forward = sum(row[0][-1] + row[-1][0] in seen for row in rows)
        backward = sum(row[-1][-1] + row[0][0] in seen for row in rows)
        return backward > 1.5 * forward + 10

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        """A row with no target is a document."""
        size, rows = settings.pair_length, [tuple(map(joined, row)) for row in rows]
        pairs = [pair for row in rows for pair in ([row] if row[1:] else _pairs(row[0], size))]
        if not pairs:
            raise NlpkitError("The documents are too short to cut into sources and targets.")
        return pairs

    def cut(self, source: list[int], target: list[int]) -> tuple[list[int], list[int]]:
        """A continuation follows the source's end, so that is the part to keep."""
        kept, target = super().cut(source, target)
        return source[len(source) - len(kept) :], target

    def vary(self, example: Example, rng: np.random.Generator, progress: float) -> Example:
        if not self.settings.noise:
            return example
        by_token = self.settings.noise_with == "token"
        fed = noised(example.data.target, self.settings.noise, self.tokenizer, rng, by_token)
        return replace(example, data=example.data._replace(fed=fed))

    def spell(self, source: Sequence[int], output: Sequence[int]) -> str:
        if self.facts.get("published") and not self.template:
            return self.spell_after(source, output)
        return self.tokenizer.decode(output)

    def source_texts(self, inputs: Row) -> list[str]:
        return list(map(joined, inputs))


def infilling_layout(backbone: Backbone, tokenizer: Tokenizer) -> InfillingLayout:
    start, query = tokenizer.special_id("start", "end"), tokenizer.special_id("query", "mask")
    return InfillingLayout(backbone.segment_count - 1, start, query, backbone.decoder_start)


def noised(
    target: list[int], share: float, tokenizer: Tokenizer, rng: np.random.Generator, by_token: bool
) -> list[int]:
    count, fed = int(share * len(target)), np.array(target, dtype=np.int64)
    fed[rng.choice(len(target), count, replace=False)] = (
        tokenizer.special_id("noise", "mask")
        if by_token
        else rng.integers(1, len(tokenizer), count)
    )
    return list(fed.tolist())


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
