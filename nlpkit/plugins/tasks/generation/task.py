"""The base of tasks that turn a source into a target. See docs/plugins/generating.md."""

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise, takewhile
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from nlpkit.core.backbone import Backbone
from nlpkit.core.backend import Tensor
from nlpkit.core.decoder import Decoder
from nlpkit.core.errors import NlpkitError
from nlpkit.core.settings import Settings
from nlpkit.core.task import Example, Export, Row, Task, TaskState
from nlpkit.helpers.text import IDEOGRAPH, TOKEN_SEPARATOR
from nlpkit.plugins.backends.base import FrameworkBackend
from nlpkit.plugins.decoders.search import SearchingDecoder
from nlpkit.plugins.tasks.generation.batching import decode_all
from nlpkit.plugins.tasks.generation.copying import Pointer, token_losses
from nlpkit.plugins.tasks.generation.layouts import Ids, Layout, PrefixLayout
from nlpkit.plugins.tasks.generation.published import (
    GENERATION_KEYS,
    PUBLISHED_FACTS,
    generation_config,
)
from nlpkit.plugins.tasks.generation.step import CachedStep
from nlpkit.plugins.tasks.generation.streaming import text_pieces
from nlpkit.plugins.tasks.generation.templates import Template
from nlpkit.plugins.tasks.inputs import warn_if_unreadable

logger = logging.getLogger(__name__)

# Chinese and Japanese put no space beside their characters or their full-width punctuation.
_UNSPACED = re.compile(f"{IDEOGRAPH.pattern}|[\\s\u3000-\u30ff\uff00-\uffef]")
_MOST_TOKENS_A_CHARACTER = 4


class GeneratingSettings(Settings):
    use_copy: bool | None = Field(
        None,
        alias="copy",
        frozen=True,
        description="The copy mechanism. Default: on for encoders, off for backbones that generate",
    )
    label_smoothing: float = Field(
        0.0, ge=0, lt=1, description="Label smoothing, applied to the vocabulary's distribution"
    )
    max_length: int = Field(
        512,
        ge=16,
        description="Positions for source and target together, or for each in an encoder-decoder, "
        "up to the backbone's limit",
    )


class LengthSettings(GeneratingSettings):
    max_source_length: PositiveInt | None = Field(
        None, description="Tokens kept from a source's start. Default: as many as fit"
    )
    max_target_length: PositiveInt | None = Field(
        None, description="The most tokens in an output. Default: half of max_length"
    )


class Pair(NamedTuple):
    source: list[int]
    target: list[int]
    fed: list[int] | None = None
    """The target as the model sees it in training, if that isn't the clean one."""
    learned: list[bool] | None = None
    """Which of the target's tokens, and of its end token, the loss counts. By default, all."""


class GeneratingTask(Task):
    """A subclass needs only `columns` and `metrics`. Its inputs together make the source."""

    Settings: ClassVar[type[Settings]] = LengthSettings
    needs = "source-to-target"
    tokenizer_name = "lossless"
    decoder_name: ClassVar[str | None] = "speculative"
    most_dev_rows = 200
    baseline_name = "copy the source"
    output_kind = "text"
    cut_warning = "Texts longer than {} tokens are read only that far."
    decoder: Decoder

    @classmethod
    def inherit(cls, earlier: TaskState, facts: dict[str, Any]) -> TaskState:
        """Training drops a published model's generation settings, except for its prefix."""
        kept = {key: value for key, value in earlier.facts.items() if key not in PUBLISHED_FACTS}
        return super().inherit(replace(earlier, facts=kept), facts)

    def build(self) -> None:
        settings, backbone, tokenizer = self.settings, self.backbone, self.tokenizer
        self.layout = self.make_layout()
        copies = backbone.family == "encoder" if settings.use_copy is None else settings.use_copy
        self.pointer = Pointer(self) if copies else None
        self.template = template = self.make_template()
        """The backbone's chat template, if it frames the sources in place of special tokens."""
        self.end_id = template.end_ids[0] if template else tokenizer.special_id("end")
        published = self.facts.get("published", False)
        own_ends = template.end_ids if template else self.facts.get("end_ids", [])
        self.end_ids = [n for n in own_ends if n < backbone.vocabulary_size] or [self.end_id]
        """The tokens that end an output. A published model's may differ from a source's end."""
        # The pointer needs a first token, to stand for generating.
        self.opening = tokenizer.opening or ([self.end_id] if copies else [])
        self.closing = [] if published and backbone.family == "decoder" else [self.end_id]
        self.lead = [] if published or self.layout.shares_positions else tokenizer.opening
        """The tokens that begin every target, such as BART's start token."""
        if template:
            self.opening, self.closing, self.lead = [], [], []
        self.banned_ids = (
            self.facts.get("banned_ids", [])
            if published
            else sorted(
                (tokenizer.special_ids - {*self.end_ids, *self.lead})
                | set(range(len(tokenizer), backbone.vocabulary_size))
            )
        )
        positions = min(settings.max_length, backbone.max_positions)
        self._source_room: int = positions - self.frame
        self._target_frame = len(self.layout.opening) + len(self.lead) + 1
        self._positions: int = positions
        self._own_limit = getattr(settings, "max_target_length", None)
        """The model's own `max_target_length`, whatever the user asks for on loading it."""
        if self._saved.trained and (field := self.Settings.model_fields.get("max_target_length")):
            self._own_limit = self._saved.settings.get("max_target_length", field.default)

    def make_layout(self) -> Layout:
        start = self.facts.get("decoder_start", self.backbone.decoder_start)
        return PrefixLayout(min(1, self.backbone.segment_count - 1), start)

    def make_template(self) -> Template | None:
        return None

    @property
    def frame(self) -> int:
        """How many tokens enclose a source."""
        return len(self.opening) + len(self.closing)

    def target_room(self, source_length: int) -> int:
        """The most tokens that fit in a target beside such a source, without its end token."""
        if self.layout.shares_positions:
            return self._source_room - source_length - self._target_frame
        return self._positions - self._target_frame

    @property
    def longest_output(self) -> int:
        return getattr(self.settings, "max_target_length", None) or self.target_room(0) // 2

    @property
    def max_length(self) -> int:
        """The most tokens of a source that are read, with its special tokens."""
        return self.frame + len(self._parts_read([[[0] * self._positions]])[0][0])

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

    def source_texts(self, inputs: Row) -> list[str]:
        """The texts that make a row's source. Each is tokenized and shortened by itself."""
        return [joined(cell) if isinstance(cell, tuple) else str(cell) for cell in inputs]

    def target_texts(self, reference: Any) -> Sequence[str]:
        return [reference] if isinstance(reference, str) else list(reference)

    def join(self, parts: Ids) -> list[int]:
        """A source, from the ids of its texts. The end token separates them."""
        return [token for part in parts for token in (self.end_id, *part)][1:]

    def cut(self, source: list[int], target: list[int]) -> tuple[list[int], list[int]]:
        """Apply the length settings, then shorten the longer side until both fit."""
        source = source[: getattr(self.settings, "max_source_length", None)]
        target = target[: getattr(self.settings, "max_target_length", None)]
        room = self.target_room(0)
        if not self.layout.shares_positions:
            return source[: self._source_room], target[:room]
        target = target[: max(room - len(source), (room + 1) // 2)]
        return source[: room - len(target)], target

    def _shortened(self, parts: Ids, target: list[int]) -> Ids:
        """What fits of a source's texts beside the target. The longest text is cut first."""
        if len(parts) == 1:
            return [self.cut(list(parts[0]), target)[0]]
        whole, kept = self.join(parts), list(parts)
        room = max(0, sum(map(len, parts)) - len(whole) + len(self.cut(whole, target)[0]))
        for done, n in enumerate(sorted(range(len(parts)), key=lambda n: len(parts[n]))):
            kept[n] = parts[n][: room // (len(parts) - done)]
            room -= len(kept[n])
        return kept

    def _parts_read(self, sources: Sequence[Ids]) -> list[Ids]:
        """What `write` keeps of each source. Asking for a longer output doesn't shorten it."""
        own = copy.copy(self)
        own.settings = self.settings.model_copy(update={"max_target_length": self._own_limit})
        room = [0] * own.longest_output
        return [own._shortened(parts, room) for parts in sources]

    def _tokenized(self, sources: Sequence[Sequence[str]]) -> list[Ids]:
        ids = iter(self.tokenizer.encode(list(chain.from_iterable(sources))))
        return [list(islice(ids, len(texts))) for texts in sources]

    def characters_read(self, inputs: Sequence[Row]) -> list[int | None]:
        sources = list(map(self.source_texts, inputs))
        wholes = [[range(len(ids)) for ids in parts] for parts in self._tokenized(sources)]
        counts: list[int | None] = []
        for row, *parts in zip(inputs, sources, wholes, self._parts_read(wholes), strict=True):
            unread = [
                self._characters_outside(kept, text)
                for text, whole, kept in zip(*parts, strict=True)
                if len(kept) < len(whole)
            ]
            # Counting back from the inputs' length leaves out a prefix that the task has added.
            total = sum(len(joined(cell)) for cell in row if isinstance(cell, str | tuple))
            counts.append(max(0, total - sum(unread)) if unread else None)
        return counts

    def _characters_outside(self, places: Sequence[int], text: str) -> int:
        """How many of the text's characters don't lie wholly in this run of its tokens."""
        if not places:
            return len(text)
        spans = self.tokenizer.offsets(text)
        before, after = spans[: places[0]], spans[places[-1] + 1 :]
        return (before[-1][1] if before else 0) + (len(text) - after[0][0] if after else 0)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        """A row with several references gives an example for each."""
        rows = [(*row[:-1], target) for row in rows for target in self.target_texts(row[-1])]
        sources = self._tokenized([self.source_texts(row[:-1]) for row in rows])
        targets, examples = self.tokenizer.encode([row[-1] for row in rows]), []
        for parts, target in zip(sources, targets, strict=True):
            kept = self._shortened(parts, target)
            example = self.example(self.join(kept), target)
            examples.append(example if kept == parts else replace(example, cut=True))
        return examples

    def example(self, whole_source: list[int], whole_target: list[int]) -> Example:
        source, target = self.cut(whole_source, whole_target)
        cut = len(source) + len(target) < len(whole_source) + len(whole_target)
        target = [*self.lead, *target]
        tokens = self.frame + len(source)
        tokens += self.layout.flows * (len(self.layout.opening) + len(target))
        return Example(Pair(source, target), tokens, weight=len(target) + 1, cut=cut)

    def loss(self, examples: Sequence[Example]) -> Tensor:
        ops, smoothing = self.backend, self.settings.label_smoothing
        pairs: list[Pair] = [example.data for example in examples]
        sources = self.enclosed([pair.source for pair in pairs])
        fed = [pair.target if pair.fed is None else pair.fed for pair in pairs]
        labels = np.concatenate([[*pair.target, self.end_id] for pair in pairs])
        tokens, predicting = self.layout.whole(sources, fed)
        learned = np.concatenate(
            [pair.learned or [True] * (len(pair.target) + 1) for pair in pairs]
        )
        if not self.pointer:
            predicting, labels = predicting[learned], labels[learned]
            states = self.backbone.forward(tokens, wanted=predicting)
            return ops.sum(token_losses(self.backbone, states, labels, smoothing))

        pointing, labels = self.pointer.whole(
            self.backbone, tokens, predicting, sources, fed, labels
        )
        losses = token_losses(self.backbone, pointing.states, labels, smoothing, pointing)
        if not learned.all():
            losses = ops.take(losses.reshape([-1, 1]), np.flatnonzero(learned)).reshape([-1])
        return ops.sum(losses)

    def baseline(self, inputs: Sequence[Row]) -> list[Any]:
        return [max(self.source_texts(row), key=len) for row in inputs]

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
        elif not self.closing and self.facts.get("published"):
            step.prompts = sources
        return step

    @property
    def joins_batches(self) -> bool:
        has_lanes = type(self.backbone).cache is Backbone.cache
        has_lanes &= isinstance(self.backend, FrameworkBackend)
        return has_lanes and type(self.decoder).decode is SearchingDecoder.decode

    def generate(self, sources: Ids, limits: Sequence[int], batch_size: int) -> list[list[str]]:
        """Each source's outputs, of at most its limit in tokens. An empty source gives ""."""
        warn_if_unreadable(self, sources)
        jobs = [
            (tuple(source), min(limit, self.target_room(len(source)) + 1))
            for source, limit in zip(sources, limits, strict=True)
        ]
        pending = sorted({job for job in jobs if job[0]}, key=lambda job: (-len(job[0]), job))
        done = {}
        # `min_length` includes the prompt, so batch prompts by how many tokens they still need.
        for _, same in groupby(pending, lambda job: self._owed(job[0])):
            group = list(same)
            for job, outputs in decode_all(self, self.decoder_for(group[0][0]), group, batch_size):
                done[job] = [self.finished_text(*job, ids) for ids in outputs]
        return [list(done.get(job) or [""] * self.decoder.results) for job in jobs]

    def finished_text(self, source: Sequence[int], limit: int, output: list[int]) -> str:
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

    def _owed(self, source: Sequence[int]) -> int:
        least = self.total_lengths.get("min_length", 0)
        return least and max(0, least - self.frame - len(source))

    def decoder_for(self, source: Sequence[int]) -> Decoder:
        if not (owed := self._owed(source)):
            return self.decoder
        return type(self.decoder)(self.decoder.settings.model_copy(update={"min_length": owed}))

    def spell(self, source: Sequence[int], output: Sequence[int]) -> str:
        return self.tokenizer.decode(output)

    def spell_after(self, source: Sequence[int], output: Sequence[int]) -> str:
        """Decode after the source's last character, or the output would lose a leading space."""
        decode = self.tokenizer.decode
        [before] = self.tokenizer.encode([decode(source[-_MOST_TOKENS_A_CHARACTER:])[-1:]])
        return decode([*before, *output])[len(decode(before)) :]

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        return self.write(list(map(self.source_texts, inputs)), batch_size)

    def write(
        self, texts: Sequence[str | Sequence[str]], batch_size: int, cut_warning: str = ""
    ) -> list[Any]:
        """The output for each source, which is given as one text or as several."""
        outputs = self.generate(*self.sources_and_limits(texts, cut_warning), batch_size)
        return list(map(self.as_output, outputs))

    def prompt(self, inputs: Row) -> tuple["GeneratingTask", list[int], int]:
        """For streaming: the task, source and limit with which `predict` generates for this row."""
        [source], [limit] = self.sources_and_limits([self.source_texts(inputs)])
        return self, source, limit

    def text_pieces(self, inputs: Row) -> Iterator[str] | None:
        return text_pieces(self, inputs)

    def sources_and_limits(
        self, texts: Sequence[str | Sequence[str]], cut_warning: str = ""
    ) -> tuple[list[list[int]], list[int]]:
        wholes = self._tokenized([[text] if isinstance(text, str) else text for text in texts])
        read = self._parts_read(wholes)
        sources = [self.join(parts) if any(parts) else [] for parts in read]
        if cut := [len(s) for s, a, b in zip(sources, read, wholes, strict=True) if a != b]:
            self.warn_once((cut_warning or self.cut_warning).format(cut[0]))
        return sources, self.limits(sources)

    def limits(self, sources: Ids) -> list[int]:
        """The most tokens to output for each source."""
        limits = [self.longest_output] * len(sources)
        if most := self.total_lengths.get("max_length"):
            limits = [most - len(prompt) for prompt in self.enclosed(sources)]
            if min(limits) < 1:
                raise NlpkitError(
                    f"The model's own max_length is {most} tokens with the text, and a text has "
                    f"{most - min(limits)}. Say how many to add: --set max_target_length=N."
                )
        return limits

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
        if self.input_columns[1:]:
            logger.warning("Give the exported model one text a row, joined as the task joins it.")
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
    """Whether two tokens of a Chinese text are separate words, and not letters of one word."""
    edges = before[-1:] + after[0]
    are_whole = bool(before) and len(before + after) > 2
    return are_whole and edges.isalnum() and not _UNSPACED.search(edges)
