"""Tokenize the next chunk of inputs on a thread, while this one is computed."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row, Task


def tokenized_ahead(chunks: Iterable[list[Row]], task: Task) -> Iterator[tuple[Task, list[Row]]]:
    """Each chunk, with a view of the task whose tokenizer already knows the chunk's texts."""

    def view(chunk: list[Row]) -> Task:
        texts, encode = (
            list({text for row in chunk for text in row if isinstance(text, str)}),
            task.tokenizer.encode,
        )
        known: dict[str, list[int]] = {}
        with suppress(NlpkitError):  # the task will meet it too, in order
            known = dict(zip(texts, encode(texts), strict=True))

        def look_up(asked: Sequence[str]) -> list[list[int]]:
            is_known = all(text in known for text in asked)
            return [list(known[text]) for text in asked] if is_known else encode(asked)

        ready = copy.copy(task)
        ready.tokenizer = copy.copy(task.tokenizer)
        ready.tokenizer.encode = look_up  # type: ignore[method-assign, assignment]
        return ready

    chunks = iter(chunks)
    current, following = next(chunks, None), next(chunks, None)
    if current is None or following is None:
        yield from [(task, current)] if current else []
        return
    ready = task
    with ThreadPoolExecutor(1) as thread:
        for chunk in chain([following], chunks):
            pending = thread.submit(view, chunk)
            yield ready, current
            ready, current = pending.result(), chunk
    yield ready, current
