"""The conformance check for decoders, and a step with no model behind it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nlpkit.core.backend import Backend, Tensor
from nlpkit.core.decoder import Step
from nlpkit.core.registry import registry
from nlpkit.core.tokens import Array
from nlpkit.engine.settings import pick
from nlpkit.testing.expecting import backend_names, exact_backend, expect, expect_alike

_VOCABULARY, _BANNED = 12, 1


class FunctionStep(Step):
    """Its scores are `scores(source, output so far)`."""

    end_id = 2

    def __init__(
        self,
        backend: Backend,
        scores: Callable[[Sequence[int], list[int]], Array],
        sources: Sequence[Sequence[int]],
        limits: int | Sequence[int],
    ) -> None:
        self.backend, self.sources, self._scores = backend, sources, scores
        self.limits = np.broadcast_to(limits, len(sources))
        self._rows: list[tuple[Sequence[int], list[int]]] = [(source, []) for source in sources]

    def start(self) -> Tensor:
        return self._tensor([self._scores(*row) for row in self._rows])

    def advance(self, tokens: Array) -> Tensor:
        pairs = zip(self._rows, tokens.tolist(), strict=True)
        self._rows = [(source, output + new) for (source, output), new in pairs]
        backs = range(tokens.shape[1] - 1, -1, -1)
        return self._tensor(
            [self._scores(s, o[: len(o) - n]) for s, o in self._rows for n in backs]
        )

    def select(self, rows: Array) -> None:
        self._rows = [self._rows[row] for row in rows]

    def rewind(self, counts: Array) -> None:
        pairs = zip(self._rows, counts.tolist(), strict=True)
        self._rows = [(source, output[: len(output) - n]) for (source, output), n in pairs]

    def _tensor(self, scores: list[Array]) -> Tensor:
        return self.backend.tensor(np.array(scores, np.float32))


def _random_scores(source: Sequence[int], output: list[int]) -> Array:
    scores = np.random.default_rng([len(output), *source, *output]).normal(size=_VOCABULARY)
    scores[_BANNED] += 3
    return scores


def _sure_scores(source: Sequence[int], output: list[int]) -> Array:
    wanted = [*source, FunctionStep.end_id][min(len(output), len(source))]
    return np.where(np.arange(_VOCABULARY) == wanted, 0.0, -100.0)


def check_decoder(name: str, *, backends: Sequence[str] | None = None, **settings: Any) -> None:
    kind = registry().load("decoder", name)
    decoder = kind(pick(kind.Settings, settings))
    sources, limits = [[3, 4, 5, 6, 7, 8], [9], [10, 4, 11], [5, 6]], [9, 3, 1, 12]

    def decode(ops: Backend, scores: Any, rows: Sequence[int], most: Sequence[int]) -> Any:
        step = FunctionStep(ops, scores, [sources[n] for n in rows], [most[n] for n in rows])
        step.banned_ids = [_BANNED]
        with ops.inference():
            return decoder.decode(step)

    results, every = [], range(len(sources))
    for ops in map(exact_backend, backend_names(backends)):
        results.append(together := decode(ops, _random_scores, every, limits))
        expect(len(together) == len(sources), "there is a result for each source")
        for outputs, limit in zip(together, limits, strict=True):
            expect(1 <= len(outputs) <= decoder.results, "a source has `results` outputs at most")
            for ids in outputs:
                expect(len(ids) <= limit, "an output keeps to its source's limit")
                expect(FunctionStep.end_id not in ids, "an output leaves the end token out")
                expect(_BANNED not in ids, "an output has no banned id")
        alone = [decode(ops, _random_scores, [n], limits)[0] for n in every]
        expect_alike(together, alone, "a source has the same outputs in a batch as alone")
        sure = [outputs[0] for outputs in decode(ops, _sure_scores, every, [20] * len(sources))]
        expect_alike(sure, sources, "a model that is sure of every token is followed")
    expect_alike(results[1:], results[:-1], "the backends agree")
