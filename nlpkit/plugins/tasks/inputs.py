"""Prepare tokenized inputs for prediction: batch them, and tell if many tokens are unknown."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from nlpkit.core.task import Task

T = TypeVar("T")

_MOST_UNKNOWN_SHARE = 0.15


def batches(
    longest_first: list[T], length: Callable[[T], int], rows: int, tokens: int
) -> Iterator[list[T]]:
    start = 0
    while start < len(longest_first):
        size = max(1, min(rows, tokens // length(longest_first[start])))
        yield longest_first[start : start + size]
        start += size


def warn_if_unreadable(task: Task, inputs: Sequence[Sequence[int]]) -> None:
    """A published model must keep its tokenizer, so saying so is all that can be done."""
    special = task.tokenizer.special
    unknown = special.get("unk")
    if unknown is None or unknown == special.get("end"):  # GPT-2 has one token for both
        return
    count = sum(ids.count(unknown) for ids in inputs)
    if count > _MOST_UNKNOWN_SHARE * sum(map(len, inputs)):
        task.warn_once(
            "The model's tokenizer doesn't know much of this text, so the results may mean little. "
            "Check that the model is for this language."
        )
    elif count:
        task.warn_once(
            "The model's tokenizer lacks some of these characters or words, and reads them all as "
            "one unknown token. Texts that differ only there get the same result."
        )
