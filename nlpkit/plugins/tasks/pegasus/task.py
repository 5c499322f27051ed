"""Summaries and titles (Zhang et al., 2020), on any backbone that can write from a source."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, ClassVar

from pydantic import Field, PositiveInt

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.task import Column, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tasks.generation.instructed import InstructedSettings, InstructedTask
from nlpkit.plugins.tasks.generation.published import CONTINUES, TRANSLATES, published_generator
from nlpkit.plugins.tasks.generation.task import GeneratingTask, LengthSettings, joined
from nlpkit.plugins.tasks.pegasus import demo

_USUAL_LONGEST_OUTPUT = 128
_T5_INSTRUCTION = re.compile(r"\s*(summarize|translate (\w+ )*to \w+):", re.IGNORECASE)


class PegasusSettings(InstructedSettings, LengthSettings):
    max_target_length: PositiveInt | None = Field(
        None,
        description="The most tokens in a summary. Default: a published model's own limit, or "
        "1.5 times the 99th percentile of the training summaries' lengths",
    )
    prefix: str | None = Field(
        None, description="Text put before every source. Default: the model's own, such as T5's"
    )


class Pegasus(InstructedTask):
    Settings = PegasusSettings
    columns = (
        Column(
            "content",
            ("source", "text", "article", "document", "input", "src", "正文", "内容", "原文"),
            takes=(str, int, list),
        ),
        Column(
            "title",
            ("summary", "target", "highlights", "headline", "output", "tgt", "标题", "摘要"),
            takes=(str, int, list),
        ),
    )
    metrics = ("rouge", "bleu")
    decoder_name = "beam"
    baseline_name = "the source's start"
    default_instructions: ClassVar[dict[str, str]] = {
        "zh": "用一句话概括下面的文章，只输出这句话。",
        "en": "Summarize this text in one sentence. Write only that sentence.",
    }

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def default_tokenizer(cls, family: str) -> str:
        """A backbone that was pretrained to generate does best with its own tokenizer."""
        return "lossless" if family == "encoder" else "pretrained"

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        state = published_generator(checkpoint, folder, TRANSLATES + CONTINUES)
        return cls.with_instructions(state, folder)

    @classmethod
    def check(cls, row: Row) -> None:
        if not _references(row[1]):
            raise NlpkitError("the title is empty")

    @classmethod
    def looks_swapped(cls, rows: Sequence[Row]) -> bool:
        return sum(len(_references(b)[0]) > len(joined(a)) for a, b in rows) > 0.8 * len(rows)

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        titles = [title for row in rows for title in _references(row[1])]
        lengths = sorted(map(len, tokenizer.encode(titles)))
        return super().study(rows, tokenizer, settings) | {
            **({} if settings.prefix is None else {"prefix": settings.prefix}),
            "longest_output": lengths[len(lengths) * 99 // 100] * 3 // 2 + 2,
            "usual_characters": int(median(map(len, titles))),
        }

    @property
    def longest_output(self) -> int:
        usual = self.facts.get("longest_output", _USUAL_LONGEST_OUTPUT)
        return int(self.settings.max_target_length or usual)

    def target_texts(self, reference: Any) -> Sequence[str]:
        return _references(reference)

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        texts = [self.source_texts(row)[0] for row in inputs]
        instructions = list(map(self._instruction, texts))
        outputs: dict[str, Any] = {}
        for instruction in dict.fromkeys(instructions):
            part = [t for t, own in zip(texts, instructions, strict=True) if own == instruction]
            task = self if instruction is None else self._following(instruction)
            outputs.update(zip(part, task.write(part, batch_size), strict=True))
        return [outputs[text] for text in texts]

    def prompt(self, inputs: Row) -> tuple[GeneratingTask, list[int], int]:
        instruction = self._instruction(self.source_texts(inputs)[0])
        task = self if instruction is None else self._following(instruction)
        return GeneratingTask.prompt(task, inputs)

    def _instruction(self, text: str) -> str | None:
        """Which of a published model's other tasks the text asks for. None is a summary."""
        others, text = self.facts.get("instructions"), text.lower()
        if not others or text.startswith(self.facts["prefix"].strip().lower()):
            return None
        return str(max(filter(text.startswith, others), key=len))

    def _following(self, instruction: str) -> "Pegasus":
        """A copy of the task with this instruction's settings, but for those the user changed.

        Held to a summary's least length, T5 would pad a translation with inventions.
        """
        summary, other = self._saved.settings, self.facts["instructions"][instruction]

        def changed(settings: Settings) -> Any:
            update = {
                key: other.get(key, field.default)
                for key, field in type(settings).model_fields.items()
                if key in summary and getattr(settings, key) == summary[key]
            }
            return settings.model_copy(update=update)

        task = copy.copy(self)
        task.settings = changed(self.settings)
        task.decoder = type(self.decoder)(changed(self.decoder.settings))
        return task

    def questions(self, rows: Sequence[Row]) -> tuple[list[Row], list[Any]]:
        references = [_references(title) for _, title in rows]
        return [row[:1] for row in rows], [r if r[1:] else r[0] for r in references]

    def baseline(self, inputs: Sequence[Row]) -> list[Any]:
        texts = [joined(text) for (text,) in inputs]
        usual = self.facts.get("usual_characters")
        return [text[: usual or (30 if IDEOGRAPH.search(text) else 200)] for text in texts]

    @property
    def prefix(self) -> str:
        given = self.settings.prefix
        return str(self.facts.get("prefix", "") if given is None else given)

    def source_texts(self, inputs: Row) -> list[str]:
        prefix, text = self.prefix, joined(inputs[0])
        if prefix and self.facts.get("published") and self.settings.prefix is None:
            if _T5_INSTRUCTION.match(text):
                return [text.lstrip()]
            self.warn_once(f"{prefix!r} is put before each text. To stop that, add --set prefix=")
        return [prefix + text if text.strip() else ""]


def _references(cell: str | tuple[str, ...]) -> list[str]:
    titles = map(joined, [cell] if isinstance(cell, str) else cell)
    return [title for title in titles if title.strip()]
