"""Where a source and its target sit in one sequence, and which token sees which."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nlpkit.core.tokens import UNSEEN, Array, Tokens, grid

Ids = Sequence[Sequence[int]]


class Layout(ABC):
    """A source's tokens all see each other. The target follows the source, and is causal."""

    opening: tuple[int, ...] = ()
    """Fed before a target's first token. With none, the source's last token predicts that one."""
    flows = 1
    """Tokens through the backbone per target token."""

    def __init__(self, segment: int, decoder_start: int | None = None) -> None:
        self.segment = segment
        self.shares_positions = decoder_start is None
        """False if the target has a stack of its own, in which its positions count from 0."""
        if decoder_start is not None:
            self.opening = (decoder_start,)

    @property
    def is_built_in(self) -> bool:
        """Whether continuations differ only in their ids and by a shift of their positions."""
        methods = (
            getattr(self, name, None) for name in ("continuation", "target_flow", "query_flow")
        )
        return all(method.__module__ == __name__ for method in methods if method)

    @abstractmethod
    def continuation(self, fed: Ids, first_positions: Array) -> Tokens:
        """The tokens that append `fed`. A row's last len(fed[row]) predict what follows each."""

    def whole(self, sources: Ids, targets: Ids) -> tuple[Tokens, Array]:
        """One pass over pairs, and the tokens whose states predict each target and its end."""
        source_flow = self.source_flow(sources)
        fed = [[*self.opening, *target] for target in targets]
        first_positions = source_flow.lengths * self.shares_positions
        tokens = Tokens.join(source_flow, self.continuation(fed, first_positions))
        return tokens, last_tokens(tokens, np.array([len(target) + 1 for target in targets]))

    def source_flow(self, sources: Ids) -> Tokens:
        return Tokens.bidirectional(sources)

    def target_flow(self, fed: Ids, first_positions: Array) -> Tokens:
        flow = Tokens.bidirectional(fed)
        return replace(
            flow,
            positions=flow.positions + first_positions.repeat(flow.lengths),
            segments=flow.segments + self.segment,
            levels=flow.positions + 1,
            reaches=flow.positions + 1,
        )


class PrefixLayout(Layout):
    """UniLM: each target token predicts the next."""

    def continuation(self, fed: Ids, first_positions: Array) -> Tokens:
        return self.target_flow(fed, first_positions)


class InfillingLayout(Layout):
    """ERNIE-GEN: a query token stands at each position, sees what precedes it, and is filled in."""

    flows = 2

    def __init__(
        self, segment: int, start_id: int, query_id: int, decoder_start: int | None = None
    ) -> None:
        super().__init__(segment, decoder_start)
        self.opening = self.opening or (start_id,)
        self.query_id = query_id

    def continuation(self, fed: Ids, first_positions: Array) -> Tokens:
        target_flow = self.target_flow(fed, first_positions)
        return Tokens.join(target_flow, self.query_flow(target_flow))

    def query_flow(self, target_flow: Tokens) -> Tokens:
        return replace(
            target_flow,
            ids=np.full_like(target_flow.ids, self.query_id),
            positions=target_flow.positions + 1,
            levels=np.full_like(target_flow.levels, UNSEEN),
        )


def last_tokens(tokens: Tokens, counts: Array) -> Array:
    """The indices of each sequence's last `counts` tokens."""
    index, real = grid(tokens.starts + tokens.lengths - counts, counts)
    return np.asarray(index[real])
