"""Answer a conversation. Training learns the assistant's turns, and nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Column, Example, Export, Row, TaskState
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tasks.chat import demo
from nlpkit.plugins.tasks.chat.shortening import characters, shortened
from nlpkit.plugins.tasks.generation.layouts import Ids
from nlpkit.plugins.tasks.generation.published import CONTINUES, published_generator
from nlpkit.plugins.tasks.generation.step import CachedStep
from nlpkit.plugins.tasks.generation.task import GeneratingSettings, GeneratingTask, Pair
from nlpkit.plugins.tasks.generation.templates import PLAIN, THINKING, Messages, Template
from nlpkit.plugins.tokenizers.markers import has_chat_template

_ROLES = ("system", "user", "assistant")
_LEAST_OUTPUT, _PUBLISHED_OUTPUT = 256, 1024


class ChatSettings(GeneratingSettings):
    max_length: int = Field(
        2048,
        ge=16,
        description="Positions for a conversation and its answer together, or for each in an "
        "encoder-decoder, up to the backbone's limit",
    )
    max_target_length: PositiveInt | None = Field(
        None,
        description="The most tokens in an answer. Default: 1,024 for a published model, and "
        "after training 1.5 times the 99th percentile of the answers' lengths, or 256 if more",
    )
    system: str | None = Field(
        None, description="The system prompt of conversations that have none"
    )
    thinking: bool | None = Field(
        None,
        description="Whether a model such as Qwen3 thinks before it answers. Default: a published "
        "model's own choice, or whether any training answer thinks",
    )
    template: bool = Field(
        True, description="Off continues the user's text as it is, with no chat template"
    )


class Chat(GeneratingTask):
    Settings = ChatSettings
    columns = (
        Column(
            "messages",
            (
                *("conversations", "conversation", "dialogue", "dialog", "chat", "prompt"),
                *("question", "query", "instruction", "input", "user", "human", "q"),
                *("对话", "问题", "提问", "问", "指令", "输入"),
            ),
            kind="messages",
        ),
        Column(
            "answer",
            (
                *("output", "response", "completion", "reply", "assistant", "target", "a"),
                *("回答", "答案", "回复", "答", "输出"),
            ),
            kind="text",
            is_reply=True,
        ),
    )
    metrics = ("rouge", "bleu")
    decoder_name = "greedy"
    baseline_name = "repeat the question"
    most_dev_rows = 100

    @classmethod
    def demo(cls) -> list[Row]:
        return demo.rows()

    @classmethod
    def default_tokenizer(cls, family: str) -> str:
        return "lossless" if family == "encoder" else "pretrained"

    @classmethod
    def adopt(cls, checkpoint: Checkpoint, folder: Path) -> TaskState:
        if not has_chat_template(folder):
            return TaskState()
        return published_generator(checkpoint, folder, CONTINUES)

    @classmethod
    def check(cls, row: Row) -> None:
        _check_turns(row[0])
        answers = [turn["content"] for turn in row[0] if _is_learned(turn)]
        if not all(map(str.strip, [*answers, row[1]])):
            raise NlpkitError("one of the assistant's turns is empty")

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        if not settings.template:
            raise NlpkitError("template=false is for predicting. To train on text, run ernie-gen.")
        answers = [answer for row in rows for _, answer in _exchanges(row)]
        lengths = sorted(map(len, tokenizer.encode(answers)))
        return {
            "longest_output": max(_LEAST_OUTPUT, lengths[len(lengths) * 99 // 100] * 3 // 2),
            "thinking": any(map(THINKING.match, answers)),
        }

    def make_template(self) -> Template | None:
        if self.facts.get("published") and not self.tokenizer.chat_template:
            raise NlpkitError("To read the model's chat template, nlpkit needs its tokenizer.json.")
        return self._template if self.tokenizer.chat_template else None

    @cached_property
    def _template(self) -> Template:
        """The backbone's own template, or the plain one."""
        return Template(self.tokenizer)

    @property
    def _thinking(self) -> bool | None:
        given: bool | None = self.settings.thinking
        return self.facts.get("thinking") if given is None else given

    @property
    def longest_output(self) -> int:
        usual = self.facts.get("longest_output", _PUBLISHED_OUTPUT)
        return int(self.settings.max_target_length or usual)

    @property
    def max_length(self) -> int:
        return self._prompt_room() + self.frame

    def _prompt_room(self, answer: int | None = None) -> int:
        """An answer may take half of the positions from its prompt, and all that it leaves."""
        if not self.layout.shares_positions:
            return self._positions - self.frame
        answer = answer or self._own_limit or self.facts.get("longest_output", _PUBLISHED_OUTPUT)
        return int(self.target_room(0) - min(answer, self.target_room(0) // 2))

    def _fitted(self, messages: Messages, room: int) -> tuple[int, list[int]]:
        """How many characters had to be left out, and the prompt."""
        if not self.settings.template:
            return self._fitted_text("".join(turn["content"] for turn in messages), room)
        prompt = partial(self._template.prompt, thinking=self._thinking)
        kept, ids = shortened(messages, prompt, room)
        return characters(messages) - characters(kept), ids

    def _fitted_text(self, text: str, room: int) -> tuple[int, list[int]]:
        opening = self.tokenizer.opening if self.template else []
        [ids] = self.tokenizer.encode([text])
        kept = range(len(ids))[len(opening) - room :]
        lost = self._characters_outside(kept, text) if len(kept) < len(ids) else 0
        return lost, opening + ids[kept.start :]

    def _with_system(self, messages: Messages) -> Messages:
        system = self.settings.template and self.settings.system
        if not system or any(turn["role"] == "system" for turn in messages):
            return messages
        return [{"role": "system", "content": system}, *messages]

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [example for row in rows for example in self._examples(row)]

    def _examples(self, row: Row) -> list[Example]:
        """Each turn is learned after the very prompt that it would be predicted from.

        Turns share one sequence where a causal model's next prompt only adds to the last.
        """
        examples: list[Example] = []
        joins = self.template and self.backbone.family == "decoder" and not self.pointer
        for messages, answer in _exchanges((self._with_system(row[0]), row[1])):
            if self.settings.thinking is False and (block := THINKING.match(answer)):
                answer = answer[block.end() :]
            whole = self._template.answer(messages, answer, self._thinking)
            lost, source = self._fitted(messages, self._prompt_room(len(whole) + 1))
            target = whole[: self.target_room(len(source))][: self.settings.max_target_length]
            # An answer that was cut must not teach the model to stop there.
            learned = [True] * (len(self.lead) + len(target)) + [target == whole]
            pair, cut = (
                Pair(source, [*self.lead, *target], None, learned),
                bool(lost) or not learned[-1],
            )
            if joins and examples and (both := self._joined(examples[-1].data, pair)):
                pair, cut = both, examples.pop().cut or cut
            tokens = self.frame + len(pair.source) + len(self.layout.opening) + len(pair.target)
            examples.append(Example(pair, tokens, sum(pair.learned or ()), cut))
        return examples

    def _joined(self, first: Pair, second: Pair) -> Pair | None:
        before = [*first.source, *first.target, self.end_id]
        if second.source[: len(before)] != before:
            return None
        between = [False] * (len(second.source) - len(before))
        learned = [*(first.learned or ()), *between, *(second.learned or ())]
        target = second.source[len(first.source) :] + second.target
        return Pair(first.source, target, None, learned)

    def _asked(self, inputs: Row) -> Messages:
        messages = list(inputs[0])
        if messages[1:] and messages[-1]["role"] == "assistant":
            self.warn_once("A conversation ends with an answer, which is written afresh.")
            messages.pop()
        if characters(messages):
            _check_turns(messages)
        return self._with_system(messages) if characters(messages) else []

    def _prompts(self, inputs: Sequence[Row]) -> Iterator[tuple[int, list[int]]]:
        for messages in map(self._asked, inputs):
            yield self._fitted(messages, self._prompt_room()) if messages else (0, [])

    def _sources(self, inputs: Sequence[Row]) -> list[list[int]]:
        prompts = list(self._prompts(inputs))
        if any(lost for lost, _ in prompts):
            self.warn_once(
                f"Conversations of over {self._prompt_room()} tokens lose their oldest turns, and "
                "then the middle of their longest. To read more, raise max_length."
            )
        return [source for _, source in prompts]

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        sources = self._sources(inputs)
        return list(map(self.as_output, self.generate(sources, self.limits(sources), batch_size)))

    def prompt(self, inputs: Row) -> tuple[GeneratingTask, list[int], int]:
        [source] = self._sources([inputs])
        return self, source, self.limits([source])[0]

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        return [
            max(0, characters(row[0]) - lost) if lost else None
            for row, (lost, _) in zip(inputs, self._prompts(inputs), strict=True)
        ]

    def step(self, sources: Ids, limits: Sequence[int]) -> CachedStep:
        step = super().step(sources, limits)
        if self.template:  # As in transformers, the rules against repetition count the prompt.
            step.prompts = step.sources
        return step

    def spell(self, source: Sequence[int], output: Sequence[int]) -> str:
        if self.settings.template:
            return self.tokenizer.decode(output)
        return self.spell_after(source, output)

    def baseline(self, inputs: Sequence[Row]) -> list[Any]:
        return [messages[-1]["content"] for (messages,) in inputs]

    def export(self, peer: str) -> Export:
        exported = super().export(peer)
        if self.template:
            return exported
        # The exported tokenizer calls the start token cls_token.
        template = "{{ cls_token }}" * bool(self.opening) + PLAIN + "{{ eos_token }}"
        options = {"chat_template": template, "split_special_tokens": False}
        return replace(
            exported, json_files=exported.json_files | {"tokenizer_config.json": options}
        )


def _is_learned(turn: Any) -> bool:
    """OpenAI's files give a weight of 0 to the answers that are only context."""
    return bool(turn["role"] == "assistant" and turn.get("weight", 1))


def _exchanges(row: Row) -> Iterator[tuple[Messages, str]]:
    """Each answer to learn, with the messages before it. A greeting that nobody asked for isn't."""
    messages, answer = row
    asked = False
    for n, turn in enumerate(messages):
        if asked and _is_learned(turn):
            yield messages[:n], turn["content"]
        asked |= turn["role"] == "user"
    yield messages, answer


def _check_turns(messages: Messages) -> None:
    for n, turn in enumerate(messages, 1):
        if turn["role"] not in _ROLES:
            raise NlpkitError(
                f"message {n} has the role {turn['role']!r:.40}. chat takes system, user and "
                "assistant, and runs no tools"
            )
    if not any(turn["role"] == "user" for turn in messages):
        raise NlpkitError("the conversation has no message from the user")
