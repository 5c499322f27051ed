"""Restore disguised spam SMS with UniLM's prefix mask (Dong et al., 2019)."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.settings import FromFile
from nlpkit.core.task import Column, Example, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tasks.generation.instructed import InstructedSettings, InstructedTask
from nlpkit.plugins.tasks.generation.published import CONTINUES, published_generator
from nlpkit.plugins.tasks.sms import demo
from nlpkit.plugins.tasks.sms.contacts import keep_contacts
from nlpkit.plugins.tasks.sms.disguises import synthetic_pairs
from nlpkit.plugins.tasks.sms.edits import rewritten
from nlpkit.plugins.tasks.sms.parts import aligned_parts, windows
from nlpkit.plugins.tasks.sms.restoring import Restorer, learn_disguises

_SHORTEST_WINDOW, _PUBLISHED_WINDOW = 32, 256


class UnilmSmsSettings(InstructedSettings):
    keep_contacts: bool = Field(
        True,
        description="Keep links, numbers and undisguised words, whatever the model wrote. "
        "Off gives the model's own output",
    )
    disguises: NonNegativeFloat = Field(
        0.0, frozen=True, description="Synthetic pairs to add for each training pair"
    )
    clean_texts: Annotated[list[str], FromFile()] = Field(
        [], frozen=True, exclude=True, description="A file of clean messages, to disguise and add"
    )


class UnilmSms(InstructedTask):
    Settings = UnilmSmsSettings
    columns = (
        Column(
            "disguised", ("raw_data", "source", "src", "input", "text", "原文", "变体"), kind="text"
        ),
        Column("restored", ("right_data", "target", "tgt", "output", "还原", "正确"), kind="text"),
    )
    metrics = ("bleu", "rouge", "exact-match", "cer")
    output_kind = "rewrite"
    default_instructions: ClassVar[dict[str, str]] = {
        "zh": "下面的短信用了谐音字、形近字和多余的符号。"
        "请还原成正常的写法，其余内容不变，只输出还原后的短信。"
    }

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        """Of an instruction model's settings, a penalty on repeats would punish every copy."""
        state = cls.with_instructions(published_generator(checkpoint, folder, CONTINUES), folder)
        if "default_instructions" not in state.facts:
            return TaskState()
        facts = state.facts | {"usual_longest_source": _PUBLISHED_WINDOW, "total_lengths": {}}
        # It may refuse or comment, so its edits are judged too, with no pairs to go by.
        facts["disguises"] = learn_disguises([])
        return TaskState(
            facts=facts, trained=True, settings={"max_length": state.settings["max_length"]}
        )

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
        return super().study(rows, tokenizer, settings) | {
            "usual_longest_source": lengths[len(lengths) * 99 // 100],
            "disguises": learn_disguises(rows),
        }

    @classmethod
    def inherit(cls, earlier: TaskState, facts: dict[str, Any]) -> TaskState:
        """A model that is trained further still knows the disguises in its earlier data."""
        known, new = earlier.facts.get("disguises", {}), facts["disguises"]
        both = {
            key: " ".join(sorted({*known.get(key, "").split(), *new[key].split()})) for key in new
        }
        return super().inherit(earlier, facts | {"disguises": both})

    @cached_property
    def _restorer(self) -> Callable[[str, str], str]:
        """A run that recorded no disguises can judge only the edits to links and numbers."""
        if "disguises" in self.facts:
            return Restorer(self.facts["disguises"])
        return lambda source, output: "".join(keep_contacts(source, rewritten(source, output, {})))

    @property
    def _longest_part(self) -> int:
        """The longest part leaves room for a restoration that is somewhat longer than itself."""
        return self.target_room(0) * 9 // 20

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        """Shortening each side of a long pair would teach the model to invent or drop text."""
        examples = []
        for row, whole in zip(rows, super().encode(rows), strict=True):
            if whole.cut and whole.data.source:
                parts = aligned_parts(row, self.tokenizer, 2 * self._longest_part)
                examples += super().encode(parts)
            else:
                examples.append(whole)
        return examples

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        # A part is no longer than the messages that the model was trained on.
        most = min(self._longest_part, max(self.facts["usual_longest_source"], _SHORTEST_WINDOW))
        split = [windows(source, self.tokenizer, most) for (source,) in inputs]
        sources = self.tokenizer.encode([window for parts in split for window in parts])
        limits = [2 * len(source) + 16 for source in sources]
        restored = iter(self.generate(sources, limits, batch_size))
        outputs = []
        for (source,), parts in zip(inputs, split, strict=True):
            options = list(islice(restored, len(parts)))
            texts = [
                "".join(option[n % len(option)] for option in options)
                for n in range(max(map(len, options)))
            ]
            if self.settings.keep_contacts:
                texts = [self._restorer(source, text) for text in texts]
            outputs.append(self.as_output(texts))
        return outputs

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        """A long message is restored in windows, so all of it is read."""
        return [None] * len(inputs)
