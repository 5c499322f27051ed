"""Read conversations as they are saved: OpenAI's messages, ShareGPT, Alpaca, or two columns.

Each gives the same row: the messages so far, and the assistant's reply to them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nlpkit.core.data import Column
from nlpkit.core.errors import NlpkitError
from nlpkit.engine.data.cells import are_messages, as_value, is_message
from nlpkit.engine.data.columns import ColumnChoice, Layout, Sample, chosen, key
from nlpkit.engine.data.formats.tables import Table
from nlpkit.helpers.labels import from_json

_SYSTEM = ("system", "system_prompt")
_ASIDE = (*_SYSTEM, "history", "tools")
_NOTHING = re.compile(r"\s*(\[\s*\])?\s*")


def is_conversation(inputs: Any, columns: Sequence[Column]) -> bool:
    """Whether a list is the messages of one input, rather than several inputs."""
    return _has_messages(columns) and isinstance(inputs, list | tuple) and are_messages(inputs)


def _has_messages(columns: Sequence[Column]) -> bool:
    return [column.kind for column in columns if not column.is_reply] == ["messages"]


def with_whole_conversations(table: Table, columns: Sequence[Column]) -> Table:
    """A row, or a whole JSON file, may be a bare list of messages."""
    if not _has_messages(columns):
        return table
    name = columns[0].name

    def rows() -> Iterator[tuple[int, Any]]:
        loose = []
        for place, row in table.rows():
            if not is_message(row):
                yield place, {name: row} if isinstance(row, list) and are_messages(row) else row
            elif table.unit == "line" or table.format == "Parquet":
                raise NlpkitError(
                    f"{table.name} has one message a {table.unit}. Put each conversation on one, "
                    'as {"messages": [...]}.'
                )
            else:
                loose.append(row)
        if loose:
            yield 1, {name: loose}

    return replace(table, rows=rows)


@dataclass(frozen=True)
class _ConversationLayout(Layout):
    header: tuple[str, ...] = ()
    takes_input: bool = False
    """Whether the messages are Alpaca's instruction, for which no early row had an input."""

    def values(self, cells: Sequence[Any], original: Any = None) -> list[Any]:
        """A row's own keys are read, as a system prompt may first appear late in a file."""
        (column, place), *replies = self.places.items()
        pairs = (
            original.items()
            if isinstance(original, dict)
            else zip(self.header, cells, strict=False)
        )
        others = {key(name): cell for name, cell in pairs if not _is_nothing(cell)}
        if "tools" in others:
            raise NlpkitError("the conversation has tools, which nlpkit doesn't run")
        asked, *answer = super().values(cells)
        if self.takes_input and "input" in others:
            asked = f"{asked}\n{others['input']}"
        turns = [*_context(others, column), *as_value(asked, column)]
        if _is_nothing(asked):
            turns = []
        if not replies:
            return [turns]
        if replies[0][1] != place and are_messages(from_json(answer[0])):
            turns += as_value(answer[0], column)
        elif replies[0][1] != place and not (turns and turns[-1]["role"] == "assistant"):
            return [turns, *answer]
        if not turns or turns[-1]["role"] != "assistant" or turns[-1].get("weight") == 0:
            raise NlpkitError("the conversation doesn't end with an answer to learn")
        turns = list(map(_with_reasoning, turns))
        return [turns[:-1], turns[-1]["content"]]


def _is_nothing(cell: Any) -> bool:
    return bool(_NOTHING.fullmatch(cell)) if isinstance(cell, str) else cell in (None, [], ())


def _context(others: Mapping[str, Any], column: Column) -> Iterator[Any]:
    """The system prompt and the earlier exchanges, where these have columns of their own."""
    for name in _SYSTEM:
        if name in others:
            yield from as_value([{"role": "system", "content": others[name]}], column)
    history = from_json(others.get("history", []))
    if are_messages(history):
        yield from as_value(history, column)
        return
    for exchange in history if isinstance(history, list) else [history]:
        if not (isinstance(exchange, list) and len(exchange) == 2):
            raise NlpkitError(
                f"the history takes a JSON list of [question, answer] pairs, not {exchange!r:.60}"
            )
        turns = zip(("user", "assistant"), exchange, strict=True)
        yield from as_value([{"role": role, "content": text} for role, text in turns], column)


def _with_reasoning(turn: dict[str, Any]) -> dict[str, Any]:
    if not (reasoning := turn.get("reasoning_content")):
        return turn
    content = f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"
    return {**turn, "content": content, "reasoning_content": None}


def locate(
    sample: Sample,
    columns: Sequence[Column],
    choice: ColumnChoice,
    others: Sequence[Column] = (),
    spare: int = 0,
) -> Layout:
    """As `Sample.locate`, which it leaves every table to but those of a task that replies."""
    if not [*columns, *others][-1].is_reply:
        return sample.locate(columns, choice, others, spare)
    header, parts = tuple(map(key, sample.header or ())), chosen(choice)
    sample, asked = replace(sample, aside=_ASIDE), columns[0]
    lists = [n for n, cell in enumerate(sample.rows[0]) if are_messages(from_json(cell))]
    lists = [n for n in lists if not header or header[n] not in _ASIDE]
    named = [header.index(name) for name in (asked.name, *asked.aliases) if name in header]
    if len(parts) == 1:
        found = sample.locate([asked], choice)
    elif not parts and (whole := [n for n in named if n in lists] or lists * (len(lists) == 1)):
        found = Layout({asked: whole[0]})
    else:
        found = sample.locate(columns, choice, others, spare)
    places, place = dict(found.places), found.places[asked]
    for reply in columns[1:]:
        named = [header.index(name) for name in (reply.name, *reply.aliases) if name in header]
        unnamed = [1 - place] * (not header and len(sample.numbers) == 2)
        places.setdefault(reply, [*(named + unnamed) * (not parts), place][0])
    takes_input = not parts and header[place : place + 1] == ("instruction",)
    return _ConversationLayout(places, found.instruction, header, takes_input)
