"""Fit a conversation into a prompt of limited length."""

from bisect import bisect_left
from collections.abc import Callable

from nlpkit.core.errors import NlpkitError
from nlpkit.plugins.tasks.generation.templates import Messages


def characters(messages: Messages) -> int:
    return sum(len(turn["content"]) for turn in messages)


def shortened(
    messages: Messages, prompt: Callable[[Messages], list[int]], room: int
) -> tuple[Messages, list[int]]:
    """The messages that fit, and their prompt.

    The oldest exchanges go first, but never a system prompt or the last question. If those are
    still too long, the longest loses its middle: a question may come before its document or after.
    """
    if len(ids := prompt(messages)) <= room:
        return messages, ids

    def since(start: int) -> Messages:
        return [own for n, own in enumerate(messages) if n >= start or own["role"] == "system"]

    starts = [n for n, turn in enumerate(messages) if turn["role"] == "user"] or [0]
    first = bisect_left(starts[:-1], True, key=lambda start: len(prompt(since(start))) <= room)
    latest = since(starts[first])
    if len(ids := prompt(latest)) <= room:
        return latest, ids

    def within(most: int) -> Messages:
        return [{**turn, "content": _ends(turn["content"], most)} for turn in latest]

    # Doubling first keeps a text of a million characters from being tokenized again and again.
    most = room
    while len(prompt(within(most))) <= room:
        most *= 2
    most = bisect_left(range(1, most), True, key=lambda n: len(prompt(within(n))) > room)
    if not most:
        raise NlpkitError(
            f"The chat template alone fills the {room} tokens that a prompt may have. "
            "Raise max_length."
        )
    return within(most), prompt(within(most))


def _ends(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most // 2] + text[most // 2 - most :]
