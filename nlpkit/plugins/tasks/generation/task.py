"""The base of tasks that turn a source into a target."""

import copy
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise, takewhile
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Decoder
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.task import Example, Export, Row, Task, TaskState
from nlpkit.core.tokens import grid
from nlpkit.helpers.text import IDEOGRAPH, TOKEN_SEPARATOR
from nlpkit.plugins.tasks.batching import batches
from nlpkit.plugins.tasks.generation.alignment import Alignment, padded
from nlpkit.plugins.tasks.generation.copying import Pointer, Sources
from nlpkit.plugins.tasks.generation.head import token_losses
from nlpkit.plugins.tasks.generation.layouts import Ids, Layout, PrefixLayout
from nlpkit.plugins.tasks.generation.published import (
    GENERATION_KEYS,
    PUBLISHED_FACTS,
    generation_config,
)
from nlpkit.plugins.tasks.generation.step import CachedStep
from nlpkit.plugins.tasks.readability import warn_if_unreadable

logger = logging.getLogger(__name__)

# A batch's cache and attention scores grow with its sources' tokens.
_MOST_SOURCE_TOKENS = {"cpu": 8192, "gpu": 131072}
# Chinese and Japanese put no space beside their characters or their full-width punctuation.
_UNSPACED = re.compile(f"{IDEOGRAPH.pattern}|[\\s\u3000-\u30ff\uff00-\uffef]")


class GeneratingSettings(Settings):
    use_copy: bool | None = Field(
        None,
        alias="copy",
        frozen=True,
        description="The copy mechanism. Default: on for encoders, off for backbones that generate",
    )
    label_smoothing: float = Field(
        0.0, ge=0, lt=1, description="Applied to the vocabulary's distribution"
    )
    max_length: int = Field(
        512,
        ge=16,
        description="Positions for source and target together, or for each in an encoder-decoder, "
        "up to the backbone's limit",
    )


class Pair(NamedTuple):
    source: list[int]
    target: list[int]
    fed: list[int] | None = None
    """The target as the model sees it in training, if that isn't the clean one."""


class GeneratingTask(Task):
    Settings: ClassVar[type[Settings]] = GeneratingSettings
    needs = "source-to-target"
    tokenizer_name = "lossless"
    decoder_name: ClassVar[str | None] = "speculative"
    most_dev_rows = 200
    baseline_name = "copy the source"
    output_kind = "text"
    decoder: Decoder

    @classmethod
    def inherit(cls, earlier: TaskState, facts: dict[str, Any]) -> TaskState:
        """Of a published model's ways of generating, training keeps only the prefix."""
        kept = {key: value for key, value in earlier.facts.items() if key not in PUBLISHED_FACTS}
        return super().inherit(replace(earlier, facts=kept), facts)

    def build(self) -> None:
        settings, backbone, tokenizer = self.settings, self.backbone, self.tokenizer
        self.layout = self.make_layout()
        copies = backbone.family == "encoder" if settings.use_copy is None else settings.use_copy
        self.pointer = Pointer(self) if copies else None
        self.end_id = tokenizer.special_id("end")
        published = self.facts.get("published", False)
        own_ends = self.facts.get("end_ids", [])
        self.end_ids = [n for n in own_ends if n < backbone.vocabulary_size] or [self.end_id]
        """The tokens that end an output. A published model's may differ from a source's end."""
        # The pointer needs a first token, to stand for generating.
        self.opening = tokenizer.opening or ([self.end_id] if copies else [])
        self.closing = [] if published and backbone.family == "decoder" else [self.end_id]
        self.lead = [] if published or self.layout.shares_positions else tokenizer.opening
        """What begins every target. BART's begin with the start token."""
        self.banned_ids = (
            self.facts.get("banned_ids", [])
            if published
            else sorted(
                (tokenizer.special_ids - {self.end_id, *self.lead})
                | set(range(len(tokenizer), backbone.vocabulary_size))
            )
        )
        positions = min(settings.max_length, backbone.max_positions)
        self._source_room: int = positions - len(self.opening) - len(self.closing)
        self._target_frame = len(self.layout.opening) + len(self.lead) + 1
        self._positions: int = positions
        self._own_limit = getattr(settings, "max_target_length", None)
        """The model's own `max_target_length`, whatever the user asks for on loading it."""
        if self._saved.trained and (field := self.Settings.model_fields.get("max_target_length")):
            self._own_limit = self._saved.settings.get("max_target_length", field.default)

    def make_layout(self) -> Layout:
        start = self.facts.get("decoder_start", self.backbone.decoder_start)
        return PrefixLayout(min(1, self.backbone.segment_count - 1), start)

    def target_room(self, source_length: int) -> int:
        """The most tokens that fit in a target beside such a source, its end token apart."""
        shared = self.layout.shares_positions
        return (
            self._source_room - source_length if shared else self._positions
        ) - self._target_frame

    @property
    def longest_output(self) -> int:
        return getattr(self.settings, "max_target_length", None) or self.target_room(0) // 2

    @property
    def max_length(self) -> int:
        """The most tokens of a source that are read, with its special tokens."""
        return len(self.enclosed(self.parts_read([[0] * self._positions]))[0])

    @property
    def total_lengths(self) -> dict[str, int]:
        """A published decoder's `max_length` and `min_length`, unless a setting replaces them."""
        decoding = self.decoder.settings
        applies = {
            "max_length": "max_target_length" not in self.settings.model_fields_set,
            "min_length": "min_length"
            in type(decoding).model_fields.keys() - decoding.model_fields_set,
        }
        return {key: n for key, n in self.facts.get("total_lengths", {}).items() if applies[key]}

    @property
    def prefix(self) -> str:
        return ""

    def cut(self, source: list[int], target: list[int]) -> tuple[list[int], list[int]]:
        """Shorten the longer side until both fit. Ties cut the source."""
        room = self.target_room(0)
        if not self.layout.shares_positions:
            return source[: self._source_room], target[:room]
        target = target[: max(room - len(source), (room + 1) // 2)]
        return source[: room - len(target)], target

    def parts_read(self, sources: Ids) -> list[list[int]]:
        """What `write` keeps of each source. Asking for a longer output doesn't shorten it."""
        own = copy.copy(self)
        own.settings = self.settings.model_copy(update={"max_target_length": self._own_limit})
        room = [0] * own.longest_output
        return [own.cut(list(source), room)[0] for source in sources]

    def source_text(self, row: Row) -> tuple[str, str]:
        """The prefix and the text that `predict` gives to `write`, for an input."""
        return self.prefix, joined(row[0])

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        prefixed = list(map(self.source_text, inputs))
        whole = self.tokenizer.encode(list(map("".join, prefixed)))
        places = self.parts_read([range(len(ids)) for ids in whole])
        return [
            None if len(kept) == len(ids) else self._characters_at(kept, *parts)
            for kept, ids, parts in zip(places, whole, prefixed, strict=True)
        ]

    def _characters_at(self, places: list[int], prefix: str, text: str) -> int:
        """The characters of `text` that lie wholly in this run of its tokens."""
        if not places:
            return 0
        spans = self.tokenizer.offsets(prefix + text)
        before, after = spans[: places[0]], spans[places[-1] + 1 :]
        start = max(len(prefix), before[-1][1] if before else 0)
        return max(0, (after[0][0] if after else len(prefix + text)) - start)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        sources, targets = (self.tokenizer.encode(texts) for texts in zip(*rows, strict=True))
        return list(map(self.example, sources, targets))

    def example(self, whole_source: list[int], whole_target: list[int]) -> Example:
        source, target = self.cut(whole_source, whole_target)
        cut = len(source) + len(target) < len(whole_source) + len(whole_target)
        target = [*self.lead, *target]
        tokens = len(self.opening) + len(source) + len(self.closing)
        tokens += self.layout.flows * (len(self.layout.opening) + len(target))
        return Example(Pair(source, target), tokens, weight=len(target) + 1, cut=cut)

    def loss(self, examples: Sequence[Example]) -> Tensor:
        ops, smoothing = self.backend, self.settings.label_smoothing
        pairs: list[Pair] = [example.data for example in examples]
        sources = self.enclosed([pair.source for pair in pairs])
        fed = [pair.target if pair.fed is None else pair.fed for pair in pairs]
        labels = np.concatenate([[*pair.target, self.end_id] for pair in pairs])
        tokens, predicting = self.layout.whole(sources, fed)
        if not self.pointer:
            states = self.backbone.forward(tokens, wanted=predicting)
            return ops.sum(token_losses(self.backbone, states, labels, smoothing))

        states = self.backbone.forward(tokens)
        counts = np.array([len(target) + 1 for target in fed])
        cells = grid(tokens.starts, np.array([len(source) for source in sources]))[0]
        memory = Sources(
            ops, ops.take(ops.lower(states), cells), np.arange(len(fed)).repeat(counts)
        )
        trail = Alignment.begin(sources).trail(padded(fed))
        kept = np.flatnonzero(np.arange(counts.max()) < counts[:, None])
        pointing = self.pointer(ops.take(states, predicting), memory, trail, kept)
        return ops.sum(token_losses(self.backbone, pointing.states, labels, smoothing, pointing))

    def baseline(self, inputs: Sequence[Row]) -> list[Any]:
        return [source for (source,) in inputs]

    def best_output(self, output: Any) -> Any:
        return output if isinstance(output, str) else output[0]

    def step(self, sources: Ids, limits: Sequence[int]) -> CachedStep:
        sources, layout = self.enclosed(sources), self.layout
        step = CachedStep(
            self.backbone,
            layout,
            self.pointer,
            sources,
            np.array(limits) + len(self.lead),
            self.end_ids,
            self.banned_ids,
        )
        if not layout.shares_positions:
            step.prompts = [layout.opening] * len(sources)
        elif not self.closing:
            step.prompts = sources
        return step

    def generate(self, sources: Ids, limits: Sequence[int], batch_size: int) -> list[list[str]]:
        """Each source's outputs, of at most its limit in tokens. An empty source gives ""."""
        warn_if_unreadable(self, sources)
        jobs = [
            (tuple(source), min(limit, self.target_room(len(source)) + 1))
            for source, limit in zip(sources, limits, strict=True)
        ]
        pending = sorted({job for job in jobs if job[0]}, key=lambda job: (-len(job[0]), job))
        # A decoder has one minimum, so prompts that fall short by different amounts go apart.
        least = self.total_lengths.get("min_length", 0) - len(self.opening)
        done, most_tokens = {}, _MOST_SOURCE_TOKENS[self.backend.device]
        for owed, group in groupby(pending, lambda job: max(0, least - len(job[0]))):
            decoder = self.decoder_with_minimum(owed) if owed else self.decoder
            for batch in batches(list(group), lambda job: len(job[0]), batch_size, most_tokens):
                step = self.step([source for source, _ in batch], [limit for _, limit in batch])
                for job, outputs in zip(batch, decoder.decode(step), strict=True):
                    done[job] = [self._finish(*job, ids) for ids in outputs]
        return [list(done.get(job) or [""] * self.decoder.results) for job in jobs]

    def _finish(self, source: Sequence[int], limit: int, output: list[int]) -> str:
        # A plugin's decoder may know of only one end token.
        output = list(takewhile(lambda token: token not in self.end_ids, output))
        if len(output) >= limit + len(self.lead):
            if limit < self.longest_output and limit > self.target_room(len(source)):
                self.warn_once(
                    "Some outputs are cut off, as they and their sources fill the model's "
                    "positions. To leave them more, lower max_source_length."
                )
            elif self.output_kind == "text":
                self.warn_once("Some outputs are cut off. To allow more, raise max_target_length.")
        return self.spell(source, output)

    def decoder_with_minimum(self, length: int) -> Decoder:
        return type(self.decoder)(self.decoder.settings.model_copy(update={"min_length": length}))

    def spell(self, source: Sequence[int], output: Sequence[int]) -> str:
        return self.tokenizer.decode(output)

    def write(self, texts: Sequence[str], batch_size: int, cut_warning: str) -> list[Any]:
        """Each text's output. `cut_warning` has {} for the tokens kept of a long text."""
        whole = self.tokenizer.encode(texts)
        sources = self.parts_read(whole)
        if cut := [len(s) for s, w in zip(sources, whole, strict=True) if len(s) < len(w)]:
            self.warn_once(cut_warning.format(cut[0]))
        limits = [self.longest_output] * len(sources)
        if most := self.total_lengths.get("max_length"):
            limits = [most - len(prompt) for prompt in self.enclosed(sources)]
            if min(limits) < 1:
                raise NlpkitError(
                    f"The model's own max_length is {most} tokens with the text, and a text has "
                    f"{most - min(limits)}. Say how many to add: --set max_target_length=N."
                )
        return list(map(self.as_output, self.generate(sources, limits, batch_size)))

    def as_output(self, texts: list[str]) -> str | list[str]:
        return texts if self.decoder.results > 1 else texts[0]

    def enclosed(self, sources: Ids) -> list[list[int]]:
        return [[*self.opening, *source, *self.closing] for source in sources]

    def refuse_copy_head(self, peer: str) -> None:
        if self.pointer:
            raise NlpkitError(f"{peer} has no copy head. Train the model with --set copy=false.")

    def export(self, peer: str) -> Export:
        self.refuse_copy_head(peer)
        if peer == "sentence-transformers":
            raise NlpkitError("A model that generates is exported --to transformers or paddlenlp.")
        if self.backbone.family == "encoder" or not isinstance(self.layout, PrefixLayout):
            raise NlpkitError(
                f"{peer} can't generate with an encoder's prefix mask or by infilling. Train "
                "pegasus or unilm-sms with a --backbone that generates, such as T5 or PEGASUS."
            )
        checkpoint = self.backbone.export("lm", peer)
        decoding, limit = self.decoder.settings.model_dump(), self.longest_output + len(self.lead)
        config = generation_config(decoding, limit, self.total_lengths) | {
            "eos_token_id": self.end_ids if self.end_ids[1:] else self.end_ids[0],
            "pad_token_id": self.tokenizer.special_id("pad", "end"),
            "decoder_start_token_id": next(iter(self.layout.opening), None),
            "suppress_tokens": self.banned_ids or None,
        }
        described = {k: v for k, v in checkpoint.config.items() if k not in GENERATION_KEYS}
        if prefix := self.prefix:
            logger.warning("Put %r before each text that you give the exported model.", prefix)
        described["task_specific_params"] = {"summarization": {"prefix": prefix}}
        return Export(
            replace(checkpoint, config=described),
            {"generation_config.json": config},
            bool(self.closing),
        )


def joined(cell: str | tuple[str, ...]) -> str:
    """A text may be a list of sentences, or have U+0002 between its tokens as PaddleNLP's do."""
    if not isinstance(cell, str):
        sentences = [joined(sentence) for sentence in cell if sentence]
        spaced = (
            after if _UNSPACED.search(before[-1:] + after[:1]) else f" {after}"
            for before, after in pairwise([" ", *sentences])
        )
        return "".join(spaced)
    if TOKEN_SEPARATOR not in cell:
        return cell
    if not IDEOGRAPH.search(cell):
        return cell.replace(TOKEN_SEPARATOR, " ")
    tokens = ["", *filter(None, cell.split(TOKEN_SEPARATOR))]
    return "".join(" " * _are_words(before, after) + after for before, after in pairwise(tokens))


def _are_words(before: str, after: str) -> bool:
    """Whether two tokens of a Chinese text are words that a space parts, and not letters of one."""
    edges = before[-1:] + after[0]
    are_whole = bool(before) and len(before + after) > 2
    return are_whole and edges.isalnum() and not _UNSPACED.search(edges)
