"""Give an output's text as it is generated, in pieces that are never taken back."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, cast

from nlpkit.core.decoder import SamplingParams
from nlpkit.core.task import Row
from nlpkit.plugins.decoders.search import SearchingDecoder
from nlpkit.plugins.tasks.generation.batching import Ticket, queued
from nlpkit.plugins.tasks.inputs import warn_if_unreadable

if TYPE_CHECKING:
    from nlpkit.plugins.tasks.generation.task import GeneratingTask

_CONTEXT = 8
"""A token's text depends on no more than this many tokens before it."""
_PATIENCE = 32


class Detokenizer:
    """Spells only a window of the latest ids, so the work is linear in the output's length."""

    def __init__(
        self, spell: Callable[[list[int]], str], is_settled: Callable[[list[int]], bool]
    ) -> None:
        self._spell, self._is_settled = spell, is_settled
        self._window: list[int] = []
        self._given = 0
        """Characters of the window's text."""
        self._next_start = 0
        self._waited = self._next_try = 0
        """Tokens since the last piece."""

    def add(self, token: int) -> str:
        """The text that this token has made final."""
        window = self._window
        window.append(token)
        self._waited += 1
        if self._waited < self._next_try:
            return ""
        # The window grows while nothing settles, so it is then spelled less and less often.
        self._next_try = self._waited + self._waited // _PATIENCE
        if not (self._is_settled(window) and (piece := self._spell(window)[self._given :])):
            return ""
        self._given, self._waited, self._next_try = self._given + len(piece), 0, 0
        recent = window[self._next_start :]
        if len(recent) >= _CONTEXT and (length := len(self._spell(recent))) >= _CONTEXT:
            self._window, self._given, self._next_start = recent, length, len(recent)
        return piece


class StopStrings:
    """Cuts a text before the first of these strings, and holds back whatever may begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = list(filter(None, strings)), ""
        self.is_met = False

    def add(self, piece: str, is_last: bool = False) -> str:
        text, strings = self._held + piece, self._strings
        if found := [(at + len(own), at) for own in strings if (at := text.find(own)) >= 0]:
            self.is_met = True
            return text[: min(found)[1]]
        starts = range(len(text)) if strings and not is_last else ()
        end = next((n for n in starts if any(own.startswith(text[n:]) for own in strings)), None)
        self._held = "" if end is None else text[end:]
        return text[:end]


class TextStream:
    """One row's output in progress. Without `sampling`, its text is exactly `predict`'s."""

    def __init__(
        self,
        task: "GeneratingTask",
        inputs: Row,
        sampling: SamplingParams | None = None,
        stop: Sequence[str] = (),
    ) -> None:
        task, source, limit = task.prompt(inputs)
        warn_if_unreadable(task, [source])
        job = tuple(source), min(limit, task.target_room(len(source)) + 1)
        self.task, self.ticket = task, Ticket(job, deque(), sampling or SamplingParams(), True)
        self.decoder = cast(SearchingDecoder, task.decoder_for(source))
        self.prompt_tokens, self.completion_tokens = len(task.enclosed([source])[0]), 0
        self.finish_reason: Literal["stop", "length"] | None = None
        self._detokenizer = Detokenizer(partial(task.spell, source), task.tokenizer.is_settled)
        self._stop, self._spelled = StopStrings(stop), 0
        self._is_prediction = sampling is None

    def read(self) -> str:
        """The text that has become final since the last call."""
        (source, limit), [ids], text = self.ticket.job, self.ticket.outputs, ""
        for token in ids[self.completion_tokens :]:
            piece = self._detokenizer.add(token)
            self.completion_tokens += 1
            self._spelled += len(piece)
            text += self._stop.add(piece)
            if self._stop.is_met:
                self.finish_reason = "stop"
                return text
        if self.ticket.finished:
            has_ended = len(ids) < limit + len(self.task.lead)
            if self._is_prediction:
                whole = self.task.finished_text(source, limit, ids)
            else:  # `finish_reason` tells of a cut, and half a character is of no use.
                whole = self.task.spell(source, ids).rstrip("" if has_ended else "\ufffd")
            text += self._stop.add(whole[self._spelled :], is_last=True)
            self.completion_tokens += has_ended  # the end token
            self.finish_reason = "stop" if has_ended or self._stop.is_met else "length"
        elif not source:
            self.finish_reason = "stop"
        return text


def spells_as_it_goes(task: object) -> bool:
    """A class that overrides how outputs are made vouches for them by having its own `prompt`."""
    for kind in type(task).__mro__:
        if "prompt" in vars(kind):
            return True
        if vars(kind).keys() & {"predict", "write", "generate", "spell", "as_output"}:
            break
    return False


def follow(streams: Sequence[TextStream], most_sources: int) -> Iterator[dict[int, str]]:
    """After each step, the new text of the streams that have some or have ended, by their places.

    The streams have one model. Closing the iterator ends their decoding.
    """
    groups = defaultdict[str, dict[int, TextStream]](dict)
    for n, own in enumerate(streams):
        groups[own.decoder.settings.model_dump_json()][n] = own
    for running in groups.values():
        first = streams[min(running)]
        tickets = [own.ticket for own in running.values() if own.ticket.job[0]]
        with queued(first.task, first.decoder, tickets, most_sources) as pool:
            while running:
                pool.wait()
                pieces = {n: own.read() for n, own in running.items()}
                ended = {n: running.pop(n).ticket for n in pieces if streams[n].finish_reason}
                if ended:
                    pool.withdraw(set(ended.values()))
                yield {n: piece for n, piece in pieces.items() if piece or n in ended}


def text_pieces(task: "GeneratingTask", inputs: Row) -> Iterator[str] | None:
    only_appends = isinstance(task.decoder, SearchingDecoder) and task.decoder.only_appends
    if not (only_appends and spells_as_it_goes(task)):
        return None
    return (new[0] for new in follow([TextStream(task, inputs)], 1) if new.get(0))
