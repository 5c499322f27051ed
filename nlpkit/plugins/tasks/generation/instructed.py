"""A task that asks a backbone with a chat template for its output, in words."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Export, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tasks.generation.layouts import Ids
from nlpkit.plugins.tasks.generation.step import CachedStep
from nlpkit.plugins.tasks.generation.task import GeneratingSettings, GeneratingTask
from nlpkit.plugins.tasks.generation.templates import Template
from nlpkit.plugins.tokenizers.markers import has_chat_template

logger = logging.getLogger(__name__)

# A text and the template beside it may have a few more tokens together than apart.
_SPARE_TOKENS = 4


class InstructedSettings(GeneratingSettings):
    instruction: str | None = Field(
        None,
        description="What to ask of a backbone with a chat template. The text follows it, or "
        "replaces {text}. Empty uses no template. Default: the task's own",
    )


class InstructedTask(GeneratingTask):
    """A source is the user's text alone. The instruction and the template enclose it."""

    default_instructions: ClassVar[dict[str, str]]
    """For "zh", and for texts with no Chinese in them "en". A run keeps those that it had."""

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        given = getattr(settings, "instruction", None)
        facts: dict[str, Any] = {} if given is None else {"instruction": given}
        return (
            facts | {"default_instructions": cls.default_instructions}
            if tokenizer.chat_template
            else {}
        )

    @classmethod
    def with_instructions(cls, state: TaskState, folder: Path) -> TaskState:
        """A published model's state, with the default instructions if it can follow them."""
        if not (state.trained and has_chat_template(folder)):
            return state
        return replace(
            state, facts=state.facts | {"default_instructions": cls.default_instructions}
        )

    @property
    def instructions(self) -> dict[str, str]:
        """The instruction for each language. With none, no template is used."""
        given = getattr(self.settings, "instruction", None)
        if not self.tokenizer.chat_template:
            if given:
                raise NlpkitError(
                    "An instruction needs a backbone with a chat template, and that backbone's "
                    "own tokenizer. Choose an instruction model, or leave the setting out."
                )
            return {}
        given = self.facts.get("instruction") if given is None else given
        if given is None:
            return dict(self.facts.get("default_instructions", {}))
        return {"zh": given} if given else {}

    def make_template(self) -> Template | None:
        return Template(self.tokenizer) if self.instructions else None

    def build(self) -> None:
        super().build()
        if self.template and self.target_room(0) < 2 * _SPARE_TOKENS:
            raise NlpkitError(
                f"The instruction and the chat template take {self.frame} tokens, which leaves no "
                "room for a text. Raise max_length, or shorten the instruction."
            )

    @property
    def frame(self) -> int:
        if not self.template:
            return super().frame
        return _SPARE_TOKENS + max(
            len(_prompt(self.template, instruction, ""))
            for instruction in self.instructions.values()
        )

    def enclosed(self, sources: Ids) -> list[list[int]]:
        if not self.template:
            return super().enclosed(sources)
        by_language, prompts = self.instructions, []
        for source in sources:
            # Shortening a source may have cut a character's bytes apart.
            text = self.tokenizer.decode(source).strip("\ufffd")
            instruction = by_language.get("zh" if IDEOGRAPH.search(text) else "en")
            prompts.append(list(_prompt(self.template, instruction or by_language["zh"], text)))
        return prompts

    def step(self, sources: Ids, limits: Sequence[int]) -> CachedStep:
        step = super().step(sources, limits)
        if self.template:
            step.sources = sources  # Drafts come from the text, and not from what encloses it.
        return step

    def export(self, peer: str) -> Export:
        rules = self.decoder.settings.model_dump()
        has_rules = rules.get("no_repeat_ngram") or rules.get("repetition_penalty", 1) != 1
        if self.template and has_rules and not self.facts.get("published"):
            raise NlpkitError(
                f"{peer} counts the prompt in its rules against repeats, so the model couldn't "
                "quote its text. Export with --set no_repeat_ngram=0 --set repetition_penalty=1."
            )
        for instruction in self.instructions.values():
            logger.warning(
                "Give the exported model each text through its chat template, with thinking off, "
                "as the message %r.",
                _message(instruction, "{text}"),
            )
        return super().export(peer)


def _message(instruction: str, text: str) -> str:
    if "{text}" in instruction:
        return instruction.replace("{text}", text)
    return f"{instruction}\n\n{text}"


@lru_cache(maxsize=64)
def _prompt(template: Template, instruction: str, text: str) -> tuple[int, ...]:
    messages = [{"role": "user", "content": _message(instruction, text)}]
    return tuple(template.prompt(messages, thinking=False))
