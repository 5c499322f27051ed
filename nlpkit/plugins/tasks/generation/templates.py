"""Turn a conversation into a prompt's ids, through a chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import ChatTemplate, Tokenizer

Messages: TypeAlias = Sequence[Mapping[str, str]]

THINKING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
"""The block with which a reasoning model opens its answer."""

PLAIN = (
    "{% for message in messages %}"
    "{{ {'user': 'Q: ', 'assistant': 'A: '}.get(message.role, '') + message.content + '\\n' }}"
    "{% endfor %}{{ 'A:' if add_generation_prompt }}"
)
"""The template of a backbone that has none."""

_PROBE = "\ufdd2"


class Template:
    """Only the template writes markers. A message that spells one keeps it as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._own = own = tokenizer.chat_template or ChatTemplate(PLAIN, {}, {}, [])
        spelled = "|".join(map(re.escape, sorted(own.markers, key=len, reverse=True))) or "(?!)"
        self._marker, self._marker_start = re.compile(f"({spelled})"), re.compile(f"(?={spelled}).")
        self._break = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
        """Stands inside a message's markers while the template runs, so that none is matched."""
        self._closing = self._turn_closing() if own.markers else ""
        ends = [own.markers[self._closing]] if self._closing else []
        ends += own.end_ids or [tokenizer.special_id("end")]
        self.end_ids = list(dict.fromkeys(ends))
        """The marker that closes the assistant's turn, then the model's other end tokens."""

    def prompt(self, messages: Messages, thinking: bool | None = None) -> list[int]:
        """The ids after which the assistant's next turn begins."""
        if any(turn["role"] == "system" for turn in messages) and not self._shows_system:
            raise NlpkitError(
                "The model's chat template leaves out system prompts. Put that text at the start "
                "of the user's first message."
            )
        return self._encode(self._render(messages, True, thinking))

    def answer(self, messages: Messages, answer: str, thinking: bool | None = None) -> list[int]:
        """The ids that should follow the messages' prompt, without the closing marker."""
        if not self._own.markers:
            return self._tokenizer.encode([answer])[0]
        turn = {"role": "assistant", "content": answer}
        prompt = self._render(messages, True, thinking)
        whole = self._render([*messages, turn], False, thinking)
        thought = block[1].strip() if (block := THINKING.match(self._escaped(turn))) else ""
        if whole.startswith(prompt) and thought in whole[len(prompt) :]:
            text = whole[len(prompt) :]
            text = text.partition(self._closing)[0] if self._closing else text
        else:  # Some templates drop the thinking even of the last turn.
            opened = prompt.rstrip().endswith("<think>")
            text = self._escaped(turn)
            text = re.sub(r"\A\s*<think>\s*", "", text) if opened else text
            text = "</think>\n\n" * (opened and not block) + text
        # An answer can't change the prompt's last token, so a merge across their edge is undone.
        before, both = self._encode(prompt), self._encode(prompt + text)
        return both[len(before) :] if both[: len(before)] == before else self._encode(text, True)

    @cached_property
    def _shows_system(self) -> bool:
        turns = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "?"}]
        return _PROBE in self._render(turns, True, None)

    def _turn_closing(self) -> str:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        before, answer, after = self._render(turns, False, None).partition(_PROBE)
        if not answer or "?" not in before:
            raise NlpkitError("The model's chat template leaves out the text of the messages.")
        return found[0] if (found := self._marker.search(after)) else ""

    def _render(self, messages: Messages, opens_turn: bool, thinking: bool | None) -> str:
        from nlpkit.plugins.tasks.generation.sandbox import render  # Jinja is slow to import

        turns = [{"role": turn["role"], "content": self._escaped(turn)} for turn in messages]
        variables = {"messages": turns, "add_generation_prompt": opens_turn}
        variables |= {} if thinking is None else {"enable_thinking": thinking}
        unused = {"tools": None, "documents": None}
        return render(self._own.source, {**self._own.variables, **unused, **variables})

    def _escaped(self, turn: Mapping[str, str]) -> str:
        def escape(text: str) -> str:
            return self._marker_start.sub(lambda first: first[0] + self._break, text)

        text = turn["content"]
        if turn["role"] == "assistant" and (block := THINKING.match(text)):
            start, end, after = *block.span(1), block.end()
            return text[:start] + escape(block[1]) + text[end:after] + escape(text[after:])
        return escape(text)

    def _encode(self, text: str, continues: bool = False) -> list[int]:
        """Text that `continues` another gets no prefix, such as SentencePiece's space."""
        parts = [part.replace(self._break, "") for part in self._marker.split(text)]
        return self._tokenizer.encode_marked(["", ""] * continues + parts)
