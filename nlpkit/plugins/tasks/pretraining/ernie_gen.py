"""ERNIE-GEN's pretraining (Xiao et al., 2020): fragments, written word by word and span by span."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Tensor
from nlpkit.core.task import Example, Row
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.core.tokens import Array, Tokens, grid
from nlpkit.plugins.tasks.ernie_gen.task import infilling_layout, noised
from nlpkit.plugins.tasks.generation.copying import token_losses
from nlpkit.plugins.tasks.generation.layouts import InfillingLayout, Layout
from nlpkit.plugins.tasks.generation.task import GeneratingSettings, GeneratingTask, Pair
from nlpkit.plugins.tasks.pretraining.passages import PassageSettings, PassageTask

_MOST_NGRAMS = {3: 50_000, 2: 200_000}
_LEAST_T = 2.576  # the 99.5% point: a rarer n-gram may be chance
_SAMPLE_PASSAGES = 8000
_ID_BITS = 20


class FragmentSettings(PassageSettings, GeneratingSettings):
    use_copy: Literal[False] = Field(
        False, alias="copy", frozen=True, description="Always off: copying would reveal a span"
    )
    target_share: float = Field(0.25, gt=0, lt=1, description="Share of a passage in the target")
    noise: float = Field(
        0.05, ge=0, le=1, description="Share of target tokens that the model sees replaced"
    )
    word_weight: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The word flow's share of the loss. The rest is the span flow's",
    )


class ErnieGenPretrain(PassageTask, GeneratingTask):
    Settings = FragmentSettings
    needs = "infilling"
    special_tokens = ("end", "mask")
    layout: InfillingLayout

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        step = max(1, len(rows) // _SAMPLE_PASSAGES)
        texts = (rows[n][0] for n in islice(range(0, len(rows), step), _SAMPLE_PASSAGES))
        return {"spans": collocations(tokenizer.encode(list(texts)))}

    def make_layout(self) -> Layout:
        self._spans = set(self.facts["spans"])
        return infilling_layout(self.backbone, self.tokenizer)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        most = self.target_room(0) * 2 // 3
        return [Example(ids[:most], 0) for ids in self.tokenizer.encode([text for (text,) in rows])]

    def vary(self, example: Example, rng: np.random.Generator, progress: float) -> Example:
        """A mask stands for each fragment in the source, and comes between them in the target."""
        ids, mask = example.data, self.tokenizer.special_id("mask")
        source, target, start = list[int](), list[int](), 0
        for first, past in fragments(len(ids), self.settings.target_share, rng):
            source += [*ids[start:first], mask]
            target += [mask] * bool(target) + ids[first:past]
            start = past
        example = self.example(source + ids[start:], target)
        target = example.data.target
        fed = noised(target, self.settings.noise, self.tokenizer, rng, by_token=False)
        tokens = example.tokens + example.weight
        return replace(example, data=example.data._replace(fed=fed), tokens=tokens)

    def flows(self, pairs: Sequence[Pair]) -> tuple[Tokens, Array]:
        """The source, target, word queries and span queries, and the indices of the queries."""
        layout = self.layout
        sources = Tokens.bidirectional(self.enclosed([pair.source for pair in pairs]))
        fed = [[*layout.opening, *(pair.fed or pair.target)] for pair in pairs]
        targets = layout.target_flow(fed, sources.lengths * layout.shares_positions)
        words = layout.query_flow(targets)
        starts = [span_starts([*pair.target, self.end_id], self._spans) for pair in pairs]
        spans = replace(words, reaches=np.concatenate(starts) + 1)
        tokens = Tokens.join(sources, targets, words, spans)
        ends, counts = tokens.starts + tokens.lengths, words.lengths
        index, real = grid(ends - 2 * counts, counts)
        return tokens, np.concatenate([index[real], index[real] + counts.repeat(counts)])

    def _losses(self, examples: Sequence[Example]) -> Tensor:
        """The word flow's sum and the span flow's."""
        pairs = [example.data for example in examples]
        tokens, queries = self.flows(pairs)
        labels = np.concatenate([[*pair.target, self.end_id] for pair in pairs] * 2)
        states = self.backbone.forward(tokens, wanted=queries)
        losses = token_losses(self.backbone, states, labels, self.settings.label_smoothing)
        return self.backend.sum(losses.reshape([2, -1]))

    @property
    def _shares(self) -> Array:
        return np.array([self.settings.word_weight, 1 - self.settings.word_weight], np.float32)

    def loss(self, examples: Sequence[Example]) -> Tensor:
        return self.backend.sum(self._losses(examples) * self.backend.tensor(self._shares))

    def measure(self, examples: Sequence[Example]) -> dict[str, tuple[float, int]]:
        word, span = both = self.backend.numpy(self._losses(examples))
        sums = {"loss": both @ self._shares, "word-loss": word, "span-loss": span}
        count = sum(example.weight for example in examples)
        return {name: (float(total), count) for name, total in sums.items()}


def fragments(length: int, share: float, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Spans that don't touch: 1 to 4 tokens long four times in ten, and otherwise 4 to 32."""
    sizes, left = list[int](), min(length, max(1, round(share * length)))
    kept = length - left
    while left and len(sizes) <= kept:
        low, high = (1, 4) if rng.random() < 0.4 else (4, 32)
        sizes.append(min(left, int(rng.integers(low, high + 1))))
        left -= sizes[-1]
    rng.shuffle(sizes)
    gaps = np.sort(rng.choice(kept + 1, len(sizes), replace=False))
    starts = gaps + np.cumsum(sizes, dtype=int) - sizes
    return [(int(start), int(start) + size) for start, size in zip(starts, sizes, strict=True)]


def _code(ids: Iterable[Any]) -> Any:
    """One number for an n-gram, of ids or of arrays of them."""
    code: Any = 0
    for token in ids:
        code = (code << _ID_BITS) + token + 1
    return code


def collocations(sequences: Sequence[Sequence[int]]) -> list[int]:
    """The codes of the trigrams and bigrams with the highest t-statistics."""
    ids = np.array([token for sequence in sequences for token in (*sequence, -1)], dtype=np.int64)
    chances = np.bincount(ids[ids >= 0], minlength=1) / max(1, (ids >= 0).sum())
    found = []
    for n, most in _MOST_NGRAMS.items():
        ngrams = np.stack([ids[k : max(k, len(ids) - n + 1 + k)] for k in range(n)])
        ngrams = ngrams[:, (ngrams >= 0).all(axis=0)]
        codes, first, counts = np.unique(_code(ngrams), return_index=True, return_counts=True)
        p = counts / max(1, counts.sum())
        by_chance = chances[ngrams[:, first]].prod(axis=0)
        t = (p - by_chance) / np.sqrt(np.maximum(p * (1 - p), 1e-12) / max(1, counts.sum()))
        best = np.argsort(-t, kind="stable")[:most]
        found += codes[best[t[best] >= _LEAST_T]].tolist()
    return found


def span_starts(ids: Sequence[int], spans: set[int]) -> list[int]:
    """For each token, where its span starts: a known trigram, or bigram, or the token alone."""
    starts: list[int] = []
    while (at := len(starts)) < len(ids):
        fitting = (n for n in (3, 2) if at + n <= len(ids) and _code(ids[at : at + n]) in spans)
        starts += [at] * next(fitting, 1)
    return starts
