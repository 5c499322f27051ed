"""The base of the pretraining tasks, which cuts documents into sentences and passages."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from nlpkit.core.settings import Settings
from nlpkit.core.task import Export, PretrainingTask, Row
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tasks.ernie_gen import demo

_CLOSERS = "”’」』）》】\"')\\]"
_ABBREVIATIONS = ("Mr", "Mrs", "Ms", "Dr", "Prof", "St", "No", "Fig", "vs", "al", r"e\.g", r"i\.e")
_NOT_ABBREVIATED = "".join(rf"(?<!\b{word})" for word in (*_ABBREVIATIONS, "[A-Z]"))
_ENDING = rf"""(?: [。！？\n]+ | [!?]+(?=[{_CLOSERS}]*(?:\s|$|{IDEOGRAPH.pattern}))
    | (?<={IDEOGRAPH.pattern})\.(?={IDEOGRAPH.pattern})
    | {_NOT_ABBREVIATED}\.+(?=[{_CLOSERS}]*(?:\s+(?!%s)|$)) )[{_CLOSERS}]*\s*"""
# In a text that has capitals, a sentence doesn't begin with a small letter.
_SENTENCE_END = {
    True: re.compile(_ENDING % r"\s", re.X),
    False: re.compile(_ENDING % r"[a-z\s]", re.X),
}
_CLAUSE_END = re.compile(r"(?:[，；：、]|[,;:](?![0-9]))\s*")
_LETTERS_PER_TOKEN = 3


class PassageSettings(Settings):
    passage_length: int = Field(
        128, ge=16, description="About how many tokens of a document make one example"
    )


class PassageTask(PretrainingTask):
    decoder_name: ClassVar[str | None] = None

    @classmethod
    def demo(cls) -> list[Row]:
        texts = ["".join(row) for row in demo.rows()]
        return [("".join(texts[n : n + 4]),) for n in range(0, len(texts), 4)]

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        return [(part,) for (text,) in rows for part in passages(text, settings.passage_length)]

    def export(self, peer: str) -> Export:
        head = "" if peer == "sentence-transformers" else "lm"
        return Export(self.backbone.export(head, peer))


def sentences(text: str) -> list[str]:
    """Parts that add up to the text. Closing quotes stay with their sentence, decimals whole."""
    ends, start, quotes = [], 0, 0
    for match in _SENTENCE_END[text.islower()].finditer(text):
        quotes += text.count('"', start, start := match.end())
        # A straight quote that leaves one open begins the next sentence.
        ends.append(start - (quotes % 2 and text[start - 1] == '"'))
    return _cut_at(ends, text)


def clauses(text: str) -> list[str]:
    return _cut_at([match.end() for match in _CLAUSE_END.finditer(text)], text)


def at_least(count: int, text: str) -> list[str]:
    """The text's sentences or, where there are too few, its clauses or equal parts."""
    parts = sentences(text)
    if len(parts) < count:
        parts = [clause for sentence in parts for clause in clauses(sentence)]
    if len(parts) < count:
        size = max(1, len(text) // count)
        parts = [text[start : start + size] for start in range(0, len(text), size)]
    return parts


def passages(document: str, tokens: int) -> Iterator[str]:
    """Runs of whole sentences. Only a sentence that is too long by itself is cut."""
    is_chinese = 4 * len(IDEOGRAPH.findall(document)) > len(document)
    limit = tokens * (1 if is_chinese else _LETTERS_PER_TOKEN)
    passage = ""
    for sentence in sentences(document):
        for clause in [sentence] if len(sentence) <= limit else clauses(sentence):
            for start in range(0, len(clause), limit):
                part = clause[start : start + limit]
                if len(passage) + len(part) > limit:
                    yield from _unless_trivial(passage)
                    passage = ""
                passage += part
    yield from _unless_trivial(passage)


def _unless_trivial(passage: str) -> list[str]:
    return [passage] if len(passage.strip()) >= 4 else []


def _cut_at(ends: list[int], text: str) -> list[str]:
    parts = (text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True))
    return [part for part in parts if part]
