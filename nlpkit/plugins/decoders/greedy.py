"""Greedy decoding."""

from nlpkit.core.arrays import Values
from nlpkit.core.backend import Tensor
from nlpkit.core.tokens import Array
from nlpkit.plugins.decoders.search import Search, SearchingDecoder


class GreedySearch(Search):
    ends_in_history = True

    def choose(self, scores: Tensor) -> None:
        self.append(self.xp.top_k(self.ruled(scores), 1)[1])

    def append(self, tokens: Values) -> None:
        self.branch(None, tokens)
        self.done = self.done | self.rules.is_end(tokens[:, 0]) | (self.lengths >= self.limits)

    def outputs(self, finished: Array) -> list[Array]:
        return list(self.xp.host(self.xp.take(self.history, finished)))


class Greedy(SearchingDecoder):
    search = GreedySearch
