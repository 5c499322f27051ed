"""The base of tasks that turn a source into a target."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Decoder
from nlpkit.core.settings import Settings
from nlpkit.core.task import Example, Row, Task
from nlpkit.core.tokens import grid
from nlpkit.plugins.tasks.generation.alignment import Alignment, padded
from nlpkit.plugins.tasks.generation.copying import Pointer
from nlpkit.plugins.tasks.generation.head import token_losses
from nlpkit.plugins.tasks.generation.layouts import Ids, Layout
from nlpkit.plugins.tasks.generation.step import CachedStep


class GeneratingSettings(Settings):
    use_copy: bool | None = Field(None, alias="copy", frozen=True)
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    max_length: Annotated[int, Field(ge=16)] = 512


class GeneratingTask(Task):
    Settings = GeneratingSettings
    tokenizer_name = "lossless"
    decoder_name = "greedy"
    uses_lm_head = True
    most_dev_rows = 200
    baseline_name = "copy the source"
    decoder: Decoder

    def build(self) -> None:
        settings, backbone = self.settings, self.backbone
        self.layout = self.make_layout()
        copies = not backbone.generates if settings.use_copy is None else settings.use_copy
        self.pointer = Pointer(self) if copies else None
        positions = min(settings.max_length, backbone.max_positions)
        self.room: int = positions - len(self.layout.opening) - 3
        """Source and target tokens that fit together, beside the special tokens."""

    @abstractmethod
    def make_layout(self) -> Layout: ...

    def cut(self, source: list[int], target: list[int]) -> tuple[list[int], list[int]]:
        """Shorten the longer side until both fit. Ties cut the source."""
        target = target[: max(self.room - len(source), (self.room + 1) // 2)]
        return source[: self.room - len(target)], target

    def fed_target(self, target: list[int], rng: np.random.Generator) -> list[int]:
        """The target as the model sees it in training. The labels stay clean."""
        return target

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        sources, targets = (self.tokenizer.encode(texts) for texts in zip(*rows, strict=True))
        examples = []
        for whole in zip(sources, targets, strict=True):
            source, target = pair = self.cut(*whole)
            fed = len(self.layout.opening) + len(target)
            tokens = len(source) + 2 + self.layout.flows * fed
            examples.append(Example(pair, tokens, weight=len(target) + 1, cut=pair != whole))
        return examples

    def loss(self, examples: Sequence[Example], rng: np.random.Generator) -> Tensor:
        ops, end = self.backend, self.tokenizer.special_id("end")
        sources = self._enclosed([example.data[0] for example in examples])
        fed = [self.fed_target(example.data[1], rng) for example in examples]
        labels = np.concatenate([[*example.data[1], end] for example in examples])
        tokens, predicting = self.layout.whole(sources, fed)
        states = self.backbone.forward(tokens)
        smoothing = self.settings.label_smoothing
        if not self.pointer:
            states = ops.take(states, predicting)
            return ops.sum(token_losses(self.backbone, states, labels, smoothing))

        counts = np.array([len(target) + 1 for target in fed])
        cells, real = grid(np.cumsum(counts) - counts, counts)
        memory = ops.take(states, grid(tokens.starts, np.array([len(s) for s in sources]))[0])
        trail = Alignment.begin(sources).trail(padded(fed))
        pointing = self.pointer(ops.take(states, predicting[cells].ravel()), memory, trail)
        kept = np.flatnonzero(real)
        states, weights = ops.take(pointing.states, kept), ops.take(pointing.weights, kept)
        label_sources = trail[0].sources.repeat(counts, axis=0)
        return ops.sum(
            token_losses(self.backbone, states, labels, smoothing, weights, label_sources)
        )

    def baseline(self, inputs: Sequence[Row]) -> list[Any]:
        return [source for (source,) in inputs]

    def best_output(self, output: Any) -> Any:
        return output if isinstance(output, str) else output[0]

    def step(self, sources: Ids, limits: Sequence[int]) -> CachedStep:
        sources = self._enclosed(sources)
        return CachedStep(
            self.backbone, self.tokenizer, self.layout, self.pointer, sources, np.array(limits)
        )

    def generate(self, sources: Ids, limits: Sequence[int], batch_size: int) -> list[list[str]]:
        """Each source's outputs, of at most its limit in tokens. An empty source gives ""."""
        jobs = [
            (tuple(source), min(limit, self.room + 1 - len(source)))
            for source, limit in zip(sources, limits, strict=True)
        ]
        pending = sorted({job for job in jobs if job[0]}, key=lambda job: (-len(job[0]), job))
        size = max(1, batch_size // self.decoder.rows)
        done = {}
        for start in range(0, len(pending), size):
            batch = pending[start : start + size]
            step = self.step([source for source, _ in batch], [limit for _, limit in batch])
            for job, outputs in zip(batch, self.decoder.decode(step), strict=True):
                done[job] = [self.tokenizer.decode(ids) for ids in outputs]
        return [list(done.get(job) or [""] * self.decoder.results) for job in jobs]

    def as_output(self, texts: list[str]) -> str | list[str]:
        return texts if self.decoder.results > 1 else texts[0]

    def _enclosed(self, sources: Ids) -> list[list[int]]:
        start, end = self.tokenizer.special_id("start"), self.tokenizer.special_id("end")
        return [[start, *source, end] for source in sources]
