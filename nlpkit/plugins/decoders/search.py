"""What the built-in decoders share: a batch of searches, whose steps never read the device."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from itertools import takewhile
from typing import Any, ClassVar, Self

import numpy as np

from nlpkit.core.arrays import State, Values
from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Decoder, Step
from nlpkit.core.tokens import Array
from nlpkit.helpers.padding import padded
from nlpkit.plugins.decoders.rules import Rules, RuleSettings

STEPS_BETWEEN_LOOKS = 8
"""On a device. Reading it there stalls the host, but finished sources compute until then."""
LEAST_WIDTH = 32


class Search(State, ABC):
    """Every array here has a row for each source, and a step keeps all the shapes as they are.

    So a step can be recorded, and a source that has finished is only masked. Between runs of steps
    the host looks, takes out the results, drops finished sources and may admit new ones.
    """

    longest_draft = 0
    ends_in_history = False
    """Whether the results are rows of `history`, and none is set aside when it ends."""

    def __init__(self, step: Step, settings: Any, names: Sequence[Hashable | None]) -> None:
        """`names` label the sources' results. A source named None only fills the batch."""
        self.step, self.settings, self.names = step, settings, list(names)
        self.xp = xp = step.backend.arrays
        self.rules = Rules(step, settings)
        prompts = (self.rules.reads_history and step.prompts) or [[]] * len(names)
        starts = np.array(list(map(len, prompts)))
        longest = int((starts + step.limits).max()) + 1 + self.longest_draft
        sources = padded(step.sources, xp.bucket(max(1, *map(len, step.sources)), LEAST_WIDTH))
        history = padded(prompts, xp.bucket(longest, LEAST_WIDTH))[:, None].repeat(self.rows, 1)
        self.history, self.starts, self.limits, self.sources = xp.upload(
            history, starts, np.array(step.limits, np.int64), sources
        )
        """`history` is [sources, rows, tokens]: the prompt, and from `starts` on the output."""
        self.lengths, self.done = xp.full([len(names)], 0), xp.full([len(names)], False)
        self._room = 0
        """At the last look, the most tokens that any source could still output."""
        self._spans: list[list[int]] = []
        self.begin()
        scores = step.start()
        if self.rows > 1:
            step.select(rows := np.arange(len(names)).repeat(self.rows))
            scores = step.backend.take(scores, rows)
        with np.errstate(all="ignore"):
            self.choose(scores)

    @property
    def rows(self) -> int:
        """The step's rows for each source, such as its beams."""
        return 1

    @property
    def key(self) -> Hashable:
        """What a step's operations depend on, beside the shapes."""
        return type(self), self.settings.model_dump_json(exclude={"seed"})

    def begin(self) -> None:
        """Add the arrays of this kind of search."""

    @abstractmethod
    def choose(self, scores: Tensor) -> None:
        """Extend `history` and `lengths`, and set `done`."""

    def advance(self) -> None:
        """One step: feed each row its last token, and choose the next."""
        self.choose(self.step.advance(self.for_step(self.latest())))

    @abstractmethod
    def outputs(self, finished: Array) -> list[Array]:
        """The rows of history that are those sources' results, best first."""

    def ranked(self, rows: Values, merits: Values, finished: Array, most: int) -> list[Array]:
        """Those sources' first rows, without the empty ones, whose merit is -inf."""
        xp, sources = self.xp, self.xp.asarray(finished)
        found = (xp.host(xp.take(x, sources)[:, :most]) for x in (rows, merits > -np.inf))
        return [own[is_real] for own, is_real in zip(*found, strict=True)]

    def plan(self) -> tuple[int, int]:
        """How many tokens each row will be fed in a step, and how many steps to take at once."""
        return 1, STEPS_BETWEEN_LOOKS if self.xp.on_device and self.step.on_device else 1

    @property
    def running(self) -> list[Any]:
        return [name for name in self.names if name is not None]

    def run(self) -> None:
        """Take some steps. On a device, this returns while they are being computed."""
        xp, count = self.xp, len(self.names)
        size = min(count, xp.bucket(len(self.running)))
        # A new shape costs a device more than a few idle rows do.
        if size < count and (not xp.on_device or 2 * size <= count):
            self._keep(size)
        tokens, steps = self.plan()
        steps = max(1, min(steps, self._room))
        self.step.prepare(tokens, steps)
        with np.errstate(all="ignore"):
            if not self.step.on_device:
                return self.advance()
            xp.repeat(self.advance, steps, self, (self.key, tokens, self.step.key))

    def look(self) -> dict[Any, list[list[int]]]:
        """The outputs of the sources that have finished since the last look, by name."""
        xp, names = self.xp, self.names
        facts = self.starts, self.lengths, xp.where(self.done, 0, self.limits - self.lengths)
        starts, lengths, room = xp.host(xp.concat([fact[None] for fact in facts], 0))
        finished = [n for n in np.flatnonzero(room <= 0).tolist() if names[n] is not None]
        results, ends = {}, self.step.end_ids
        for n, rows in zip(
            finished, self.outputs(np.array(finished)) if finished else (), strict=True
        ):
            written = rows[:, starts[n] : starts[n] + lengths[n]].tolist()
            results[names[n]] = [list(takewhile(lambda t: t not in ends, ids)) for ids in written]
            names[n] = None
        self._room = int(room[[name is not None for name in names]].max(initial=0))
        self._spans = [starts.tolist(), lengths.tolist()]
        return results

    def written(self) -> dict[Any, Array]:
        """Straight after a look, each running source's first row of output so far."""
        rows = zip(self.names, self.xp.host(self.history)[:, 0], *self._spans, strict=True)
        return {name: row[at : at + length] for name, row, at, length in rows if name is not None}

    def drop(self, names: Collection[Hashable]) -> None:
        self.names = [None if name in names else name for name in self.names]

    def join(self, other: Self) -> None:
        """Take in another search's sources. Both have just been looked at."""
        self._keep(len(self.running))
        self.step.join(other.step)
        for name, value in self._arrays().items():
            setattr(self, name, self.xp.stack(value, getattr(other, name)))
        self.names, self._room = self.names + other.names, max(self._room, other._room)

    def _keep(self, count: int) -> None:
        """Keep the running sources, and enough of the others to make that many."""
        if count < len(self.names):
            is_idle = [name is None for name in self.names]
            self.select(np.sort(np.argsort(is_idle, kind="stable")[:count]))

    def select(self, sources: Array) -> None:
        self.step.select((sources[:, None] * self.rows + np.arange(self.rows)).ravel())
        self.names, sources = [self.names[n] for n in sources], self.xp.asarray(sources)
        for name, value in self._arrays().items():
            setattr(self, name, self.xp.take(value, sources))

    def _arrays(self) -> dict[str, Values]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "shape")}

    def for_step(self, x: Values) -> Values:
        return x if self.step.on_device else self.xp.host(x)

    def ruled(self, scores: Tensor, drafted: int = 0) -> Tensor:
        """Apply the rules to each row's scores, and to those after each token of its draft."""
        xp, rules = self.xp, self.rules
        lengths = self.lengths[:, None] + xp.arange(drafted + 1)

        def apply(flat: Values) -> Values:
            own = first = flat.reshape([len(self.names), -1, flat.shape[1]])
            if rules.reads_history:
                ends = self.starts[:, None] + lengths
                own = rules.against_repeats(own, self.history, ends, self.sources)
            own = rules.by_length(own, lengths, self.limits)
            return flat if own is first else own.reshape(flat.shape)

        return xp.edit(scores, apply)

    def latest(self) -> Values:
        """Each row's last token: [sources * rows, 1]."""
        last = (self.starts + self.lengths - 1)[:, None, None]
        return self.xp.gather(self.history, last).reshape([-1, 1])

    def extended(self, history: Values, tokens: Values) -> Values:
        """Write [sources, rows, n] tokens after the outputs. They count once `lengths` does."""
        columns = (self.starts + self.lengths)[:, None, None] + self.xp.arange(tokens.shape[2])
        return self.xp.scatter(history, columns, tokens)

    def pick(self, x: Values, rows: Values) -> Values:
        """For each source, those of its rows of x: [sources, rows, ...]."""
        count, each, *shape = x.shape
        firsts = self.xp.arange(count)[:, None] * each
        return self.xp.take(x.reshape([count * each, *shape]), firsts + rows)

    def branch(self, parents: Values, tokens: Values) -> None:
        """Make each row its parent's output and one more token. Both are [sources, rows]."""
        xp = self.xp
        if self.rows > 1:
            self.history = self.pick(self.history, parents)
            rows = xp.arange(len(self.names))[:, None] * self.rows + parents
            self.step.reorder(self.for_step(rows.reshape([-1])))
        self.history = self.extended(self.history, tokens[..., None])
        self.lengths = self.lengths + xp.integers(~self.done)


class SearchingDecoder(Decoder):
    Settings: ClassVar[type[RuleSettings]] = RuleSettings
    search: ClassVar[type[Search]]

    @property
    def rows(self) -> int:
        """The rows that each source takes in a step."""
        return self.results

    @property
    def only_appends(self) -> bool:
        """Whether there is one output, whose tokens are final as soon as they are chosen."""
        is_own = type(self).decode is SearchingDecoder.decode
        return is_own and self.search.ends_in_history and self.rows == 1

    def decode(self, step: Step) -> list[list[list[int]]]:
        search = self.search(step, self.settings, range(len(step.sources)))
        results = search.look()
        while search.running:
            search.run()
            results |= search.look()
        return [results[n] for n in range(len(step.sources))]
