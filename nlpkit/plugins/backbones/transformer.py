"""The base of the architectures: loading, the stack of layers, saving and export.

docs/plugins/architecture.md shows how to extend it.
"""

import logging
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import ValidationError

from nlpkit.core.backbone import Backbone, Changes, Checkpoint, Weights, carry_over
from nlpkit.core.backend import Backend, Cache, HeadNorms, Heads, Tensor
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.settings import describe
from nlpkit.core.tokens import Array, Tokens
from nlpkit.helpers.mapped import StoredWeight, are_equal
from nlpkit.plugins.backbones.design import Config as Config
from nlpkit.plugins.backbones.design import Design as Design
from nlpkit.plugins.backbones.heads import head_names
from nlpkit.plugins.backbones.lora import AdaptedTensors
from nlpkit.plugins.backbones.weights import (
    VOCABULARY,
    Renames,
    Tensors,
    WeightTable,
    as_array,
    renamed,
)
from nlpkit.plugins.backends.base import FrameworkBackend
from nlpkit.plugins.backends.gpu.attention import PackedStack
from nlpkit.plugins.backends.gpu.passes import DevicePasses

logger = logging.getLogger(__name__)

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_OLD_NAMES = ((r"\.beta$", ".bias"), (r"\.gamma$", ".weight"))
_LAYER = re.compile(r"(?:(\w+)\.)?\d+\.qkv\.weight")

Find = Callable[[str], Array | None]
"""Gives the checkpoint's tensor of this name, or None."""


class _Attending(NamedTuple):
    """What the layers of one kind, global or local, need for a batch."""

    heads: Heads
    plan: Any
    rotation: Any


@dataclass(frozen=True)
class Memory:
    """An encoder's output. A cache keeps it after the first pass, and then both are None."""

    states: Tensor | None
    lengths: Array | None


class Transformer(Backbone):
    """A method's `side` is "encoder" or "decoder" in a model with two stacks, and otherwise ""."""

    config_kind: ClassVar[type[Config]]
    prefix: ClassVar[str] = "model"
    """A pattern for what a checkpoint may put before every name."""
    other_names: ClassVar[Sequence[Renames]] = ()
    """Other ways in which checkpoints spell the table's names. The first is PaddleNLP's."""
    head_prefixes: ClassVar[tuple[str, ...]] = ("lm_head.", "classifier.")
    """How the stored names of the weights outside the model's body begin."""
    stores_transposed: ClassVar[bool] = False
    assumed: ClassVar[dict[str, Any]] = {}
    """Keys of a published config that would change the results, and the one value that is run."""
    constant_weights: frozenset[str] = frozenset()
    trains_adapters = True

    config: Any
    design: Design

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, changes: Changes | None = None
    ) -> None:
        changes = changes or Changes()
        self.backend = backend
        # `extend` mustn't bypass a subclass's own `forward`.
        self.extends_on_device = type(self).forward in (Transformer.forward, EncoderDecoder.forward)
        self.config = self._changed_config(checkpoint.config, changes)
        self.design = design = self.make_design()
        if design.activation not in _ACTIVATIONS:
            raise unknown_name("activation", design.activation, _ACTIVATIONS)
        self.activation = _ACTIVATIONS[design.activation]
        self.width, self.dropout = design.width, design.dropout
        self.max_positions, self.segment_count = design.max_positions, design.segment_count

        self._stored_names = {self.bare_name(name): name for name in checkpoint.weights}
        stored = {bare: checkpoint.weights[name] for bare, name in self._stored_names.items()}
        find = partial(self._find, stored)
        self.table = self.weight_table(find, changes)
        self._layers = Counter(m[1] or "" for m in map(_LAYER.fullmatch, self.table) if m)
        rng = np.random.default_rng(changes.random_seed or 0)
        self._transposed = transposed = checkpoint.transposed or self.stores_transposed
        optional = (self._new_head(find, rng) | self.optional_weights(find, rng)).items()
        weights: dict[str, Array | StoredWeight]
        weights = {k: v for k, v in optional if not self.table[k].is_stored(find, transposed)}
        needed = WeightTable({k: v for k, v in self.table.items() if k not in weights})
        if changes.random_seed is None:
            weights |= needed.locate(find, transposed)
        else:
            weights |= {ours: weight.fresh(ours, rng) for ours, weight in needed.items()}
        if changes.origins is not None:
            self._move_vocabulary(weights, changes.origins, bool(changes.lora))
        self.vocabulary_size = self.config.vocab_size
        self.weights = (
            AdaptedTensors(backend, self.table, changes, self.family == "encoder")
            if changes.lora
            else Tensors(backend)
        )
        for name in self.table:
            trains = changes.trains and name not in self.constant_weights
            self.weights.add(name, weights.pop(name), trains)
        self._no_bias = backend.tensor(np.zeros(self.width, np.float32)) if design.centres else None
        self.weights.tie("head.output.weight", "words.weight")
        if self.family == "encoder-decoder":
            self.decoder_start = self.config.decoder_start_token_id

    @cached_property
    def parameters(self) -> dict[str, Tensor]:  # type: ignore[override]
        if isinstance(self.weights, AdaptedTensors):
            return {name: self.weights[name] for name in self.weights.trained}
        return {k: self.weights[k] for k in self.table if k not in self.constant_weights}

    @classmethod
    def bare_name(cls, name: str) -> str:
        return renamed(re.sub(f"^({cls.prefix})\\.", "", name), _OLD_NAMES)

    @classmethod
    def published_config(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        config = checkpoint.config
        for key, value in cls.assumed.items():
            if config.get(key) not in (None, value):
                raise NlpkitError(
                    f"The model's config has {key} = {config[key]!r}, which nlpkit's own "
                    f"{config['model_type']} doesn't run. Name it through a bridge: "
                    "transformers:MODEL on torch, or paddlenlp:MODEL on paddle."
                )
        return config

    @abstractmethod
    def make_design(self) -> Design: ...

    @abstractmethod
    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        """Every weight. A stack has as many layers as the table has entries named N.qkv."""

    @abstractmethod
    def embed(self, tokens: Tokens, side: str) -> Tensor:
        """The first layer's input, [tokens, width]."""

    def optional_weights(self, find: Find, rng: np.random.Generator) -> Weights:
        """Values for the weights that a checkpoint may lack, or keep in another shape."""
        return {}

    def _new_head(self, find: Find, rng: np.random.Generator) -> Weights:
        """An encoder is often published without its language-model head."""
        head = {ours: weight for ours, weight in self.table.items() if ours.startswith("head.")}
        if self.family != "encoder" or any(find(w.names[0]) is not None for w in head.values()):
            return {}
        if head and find(self.table["words.weight"].names[0]) is not None:  # else all are new
            logger.info("The backbone has no language-model head, so a new one is trained.")
        return {ours: weight.fresh(ours, rng) for ours, weight in head.items()}

    def _changed_config(self, values: dict[str, Any], changes: Changes) -> Config:
        try:
            config = self.config_kind(**values)
        except ValidationError as error:
            raise NlpkitError(f"The model's config can't be used: {describe(error)}") from error
        if changes.layers is not None:
            counts = {key: getattr(config, key) for key in config.layer_counts}
            if changes.layers > max(counts.values()):
                raise NlpkitError(
                    f"--layers is {changes.layers}, but the backbone has {max(counts.values())}."
                )
            for key, count in counts.items():
                setattr(config, key, min(count, changes.layers))
        for key in config.dropouts if changes.dropout is not None else ():
            setattr(config, key, changes.dropout)
        return config

    def _find(self, stored: dict[str, Any], name: str) -> Any:
        spellings = (renamed(name, renames) for renames in ((), *self.other_names))
        return next((stored[spelling] for spelling in spellings if spelling in stored), None)

    def is_untied(self, find: Find, name: str, words: str) -> bool:
        """Whether the checkpoint has this table apart from the word embeddings."""
        own, shared = find(name), find(words)
        return own is not None and (shared is None or not are_equal(own, shared))

    def _move_vocabulary(
        self, weights: dict[str, Any], origins: Sequence[Sequence[int]], is_frozen: bool
    ) -> None:
        for name in weights.keys() & VOCABULARY:
            is_table = isinstance(weights[name], StoredWeight) and len(weights[name].shape) == 2
            if not (is_frozen and is_table):  # which `AdaptedTensors` moves
                weights[name] = carry_over(as_array(weights[name]), origins)
        self.config.vocab_size = len(origins)
        for key in self.config.token_ids:
            old = [getattr(self.config, key, None)]
            new = next((n for n, ids in enumerate(origins) if list(ids) == old), None)
            setattr(self.config, key, new)

    def checkpoint(self) -> Checkpoint:
        if not isinstance(self.weights, AdaptedTensors):
            return Checkpoint(self._stored_config(), self._stored_weights(False))
        trained = self.weights.adapter(
            lambda name: self._find(self._stored_names, name) or name, self._transposed
        )
        return Checkpoint(self._stored_config(), trained)

    def _stored_config(self) -> dict[str, Any]:
        """transformers loads weights in the type that a config names, and ours are float32."""
        config: dict[str, Any] = self.config.model_dump(exclude_none=True, by_alias=True)
        return config | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")

    def _stored_weights(self, transposed: bool) -> Weights:
        weights = {name: self.weights.array(name) for name in self.table}
        return self.table.write(weights, transposed or self.stores_transposed)

    def exported_as(self, head: str, peer: str) -> tuple[str, dict[str, Any]]:
        """What the peer puts before the names of the body's weights, and keys for its config."""
        raise NlpkitError("This backbone can't be exported.")

    def exported_weights(self, head: str, transposed: bool) -> Weights:
        weights = self._stored_weights(transposed).items()
        return {k: v for k, v in weights if head == "lm" or not k.startswith(self.head_prefixes)}

    def export(self, head: str, peer: str, task_weights: Weights | None = None) -> Checkpoint:
        body, changed = self.exported_as(head, peer)
        to_paddlenlp = peer == "paddlenlp"
        if peer == "peft":  # An adapter needs only their names.
            stored = {name: np.empty(0) for weight in self.table.values() for name in weight.names}
        else:
            stored = self.exported_weights(head, to_paddlenlp)
        for name, value in (task_weights or {}).items():
            layer, part = name.split(".")
            theirs = head_names(self.config.model_type, head)[layer]
            stored[f"{theirs}.{part}"] = np.ascontiguousarray(value.T) if to_paddlenlp else value
        renames = self.other_names[0] if to_paddlenlp and self.other_names else ()
        weights = {
            ("" if name.startswith(self.head_prefixes) else body) + renamed(name, renames): value
            for name, value in stored.items()
        }
        config = self._stored_config() | changed
        return Checkpoint(config, weights, to_paddlenlp)

    def forward(
        self, tokens: Tokens, cache: Cache | None = None, wanted: Array | None = None
    ) -> Tensor:
        tokens = tokens.causal() if self.family == "decoder" else tokens
        if cache is None and self._device_passes:
            return self._on_device({"": tokens}, wanted)
        return self._stack("", tokens, cache, wanted)

    @cached_property
    def _device_passes(self) -> DevicePasses | None:
        ops = self.backend
        if not (isinstance(ops, FrameworkBackend) and ops.arrays.on_device):
            return None
        return DevicePasses(ops, self.width, list(map(self._head_width, self._layers)))

    @cached_property
    def cached_per_token(self) -> int:
        side = "decoder" if self.family == "encoder-decoder" else ""
        return 2 * self.heads(side).keys * self._head_width(side) * self._layers[side]

    def _head_width(self, side: str) -> int:
        heads, qkv = self.heads(side), self.table[f"{side}.0.qkv.weight".lstrip(".")]
        return sum(qkv.part_rows) // (heads.count + 2 * heads.keys)

    def _on_device(self, sides: dict[str, Tokens], wanted: Array | None) -> Tensor:
        """A stack, or an encoder and then its decoder. `wanted` counts the tokens of both."""

        def compute(stacks: list[PackedStack], cells: Tensor | None) -> list[Tensor]:
            states: list[Tensor] = []
            for side, stack in zip(sides, stacks, strict=True):
                plans: list[Any] = [self._plans(side, stack.tokens, stack.plan)]
                memory = None
                if states:
                    plans.append(stack.plan_cross(stacks[0], self.heads(side)))
                    memory = Memory(self.backend.lower(states[0]), None)
                kept = cells if stack is stacks[-1] else None
                states.append(self._run_layers(side, stack.tokens, plans, kept, memory))
            return states

        assert self._device_passes
        stacks = [(tokens, self._kinds_of_heads(side)[-1]) for side, tokens in sides.items()]
        holders = [self.weights.data, vars(self).get("parameters", {})]
        return self._device_passes.run(stacks, wanted, compute, holders)

    def extend(self, tokens: Tokens, cache: Cache, wanted: Array | None = None) -> Tensor:
        """A step's tokens are too few for leaving some out of the last layer to save time."""
        if not self.extends_on_device:
            return super().extend(tokens, cache, wanted)
        if self.family == "encoder-decoder":
            states = self._stack("decoder", tokens, cache, None, Memory(None, None), is_step=True)
        else:
            states = self._stack("", tokens, cache, is_step=True)
        return states if wanted is None else self.backend.take(states, wanted)

    def _stack(
        self,
        side: str,
        tokens: Tokens,
        cache: Cache | None = None,
        wanted: Array | None = None,
        memory: Memory | None = None,
        is_step: bool = False,
    ) -> Tensor:
        ops, heads = self.backend, self.heads(side)
        plans = [self._plans(side, tokens, lambda own: ops.plan_attention(tokens, own, cache))]
        if memory:
            plans.append(ops.plan_cross_attention(tokens.lengths, memory.lengths, heads, cache))
        if wanted is None or len(wanted) < len(tokens.ids):
            return self._run_layers(side, tokens, plans, wanted, memory, is_step)
        return ops.take(self._run_layers(side, tokens, plans, None, memory), wanted)

    @cached_property
    def _has_plain_layers(self) -> bool:
        """A replay would skip whatever else a subclass does in these methods."""
        names = "linear", "norm", "expand", "_layer"
        return all(getattr(type(self), name) is getattr(Transformer, name) for name in names)

    def _kinds_of_heads(self, side: str) -> list[Heads]:
        """The global layers' heads, and then the local layers' if there are any."""
        heads, design = self.heads(side), self.design
        return [heads, replace(heads, window=design.window)] if design.local_layers else [heads]

    def _plans(self, side: str, tokens: Tokens, plan: Callable[[Heads], Any]) -> list[_Attending]:
        ops, design = self.backend, self.design
        rotaries = design.rotary, design.local_rotary or design.rotary
        return [
            _Attending(heads, plan(heads), rotary and ops.plan_rotation(tokens.positions, rotary))
            for heads, rotary in zip(self._kinds_of_heads(side), rotaries, strict=False)
        ]

    def _run_layers(
        self,
        side: str,
        tokens: Tokens,
        plans: list[Any],
        wanted: Array | None,
        memory: Memory | None,
        is_step: bool = False,
    ) -> Tensor:
        ops, name, layers = self.backend, side and f"{side}.", self._layers[side]
        states = self.embed(tokens, side)
        # Where a norm follows each residual sum, no sum grows long enough to need float32.
        states = states if self.design.pre_norm else ops.lower(states)
        # After the last attention, only the wanted tokens need be computed.
        steps = [
            partial(self._layer, f"{name}{n}", n, memory, wanted if n == layers - 1 else None)
            for n in range(layers)
        ]
        run = ops.step_layers if is_step and self._has_plain_layers else ops.layers
        states = run(steps, states, *plans)
        if self.design.pre_norm:
            states = self.norm(f"{name}final_norm", states)
        return ops.dropout(ops.float32(states), self.design.final_dropout)

    def _layer(
        self,
        name: str,
        n: int,
        memory: Memory | None,
        wanted: Array | None,
        states: Tensor,
        plans: list[_Attending],
        cross_plan: Any = None,
    ) -> Tensor:
        ops, design = self.backend, self.design
        norm, output = f"{name}.attention_norm", f"{name}.attention_out"
        qkv = self.linear(f"{name}.qkv", self._before(norm, states))
        heads, plan, rotation = plans[n in design.local_layers]
        if rotation:
            qkv = ops.rotate(qkv, rotation, heads, self._head_norms(name))
        attended = ops.attention(qkv, plan, n, design.attention_dropout)
        if memory:
            states = self._after(norm, output, attended, states)
            norm, output = f"{name}.cross_norm", f"{name}.cross_out"
            queries = self.linear(f"{name}.cross_query", self._before(norm, states))
            seen = memory.states
            seen = None if seen is None else self.linear(f"{name}.cross_memory", seen)
            attended = ops.cross_attention(queries, seen, cross_plan, n, design.attention_dropout)
        if wanted is not None:
            attended, states = ops.take(attended, wanted), ops.take(states, wanted)
        states = self._after(norm, output, attended, states)
        norm = f"{name}.output_norm"
        expanded = ops.dropout(self.expand(name, self._before(norm, states)), design.inner_dropout)
        return self._after(norm, f"{name}.contract", expanded, states)

    def _head_norms(self, layer: str) -> HeadNorms | None:
        if (queries := self.weights.get(f"{layer}.query_norm.weight")) is None:
            return None
        return HeadNorms(queries, self.weights[f"{layer}.key_norm.weight"], self.design.eps)

    def _before(self, norm: str, states: Tensor) -> Tensor:
        return self.norm(norm, states) if self.design.pre_norm else states

    def _after(self, norm: str, linear: str, x: Tensor, states: Tensor) -> Tensor:
        states = self.linear(linear, x, residual=states)
        return states if self.design.pre_norm else self.norm(norm, states)

    def heads(self, side: str) -> Heads:
        design = self.design
        if design.heads % (design.key_heads or 1):
            raise NlpkitError(
                f"The model's config has {design.key_heads} key heads for {design.heads} heads."
            )
        scale = (
            design.head_width**-0.5 if design.head_width else self.even_heads(design.heads).scale
        )
        return Heads(design.heads, scale, key_count=design.key_heads)

    def even_heads(self, count: int) -> Heads:
        """Heads that share the width equally, with the usual scale."""
        if self.width % count:
            raise NlpkitError(f"The model's config has {count} heads for a width of {self.width}.")
        return Heads(count, (self.width // count) ** -0.5)

    def expand(self, layer: str, x: Tensor) -> Tensor:
        """The first half of a feed-forward layer: [tokens, width] → [tokens, inner width]."""
        ops, expand = self.backend, partial(self.linear, f"{layer}.expand", x)
        if f"{layer}.gate.weight" not in self.weights:
            return expand(self.activation)
        if isinstance(ops, FrameworkBackend) and ops.is_training:
            return ops.gate(expand(), self.activation, self.linear(f"{layer}.gate", x))
        return ops.multiply(expand(self.activation), self.linear(f"{layer}.gate", x))

    def linear(
        self, name: str, x: Tensor, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Every linear layer passes through here. A `residual` is added after dropout."""
        weight, bias = self.weights.for_linear(f"{name}.weight"), self.weights.get(f"{name}.bias")
        if residual is None:
            return self.backend.linear(x, weight, bias, activation)
        return self.backend.add_linear(residual, x, weight, bias, self.dropout)

    def norm(self, name: str, x: Tensor) -> Tensor:
        """LayerNorm, or RMSNorm if the table has no bias for it and the design doesn't centre."""
        weight, bias = (
            self.weights[f"{name}.weight"],
            self.weights.get(f"{name}.bias", self._no_bias),
        )
        return self.backend.layer_norm(x, weight, bias, self.design.eps)

    def lookup(self, name: str, rows: Array) -> Tensor:
        return self.weights.lookup(f"{name}.weight", rows)

    def logits(self, states: Tensor) -> Tensor:
        return self.linear("head.output", states)


class EncoderDecoder(Transformer):
    family = "encoder-decoder"

    def forward(
        self, tokens: Tokens, cache: Cache | None = None, wanted: Array | None = None
    ) -> Tensor:
        is_source = tokens.levels == 0
        if is_source.all():
            return self._encode(tokens, wanted)
        if not is_source.any():
            return self._stack("decoder", tokens, cache, wanted, Memory(None, None))
        source, target = tokens.where(is_source), tokens.where(~is_source)
        if cache is None and self._device_passes:
            places = tokens.places_source_first
            sides = {"encoder": source, "decoder": target}
            return self._on_device(sides, places if wanted is None else places[wanted])
        memory = Memory(self._encode(source), source.lengths)
        if wanted is not None and not is_source[wanted].any():
            in_target = (np.cumsum(~is_source) - 1)[wanted]
            return self._stack("decoder", target, cache, in_target, memory)
        both = [memory.states, self._stack("decoder", target, cache, None, memory)]
        places = tokens.places_source_first
        states = self.backend.concat(both, axis=0)
        return self.backend.take(states, places if wanted is None else places[wanted])

    def _encode(self, source: Tokens, wanted: Array | None = None) -> Tensor:
        if self._device_passes:
            return self._on_device({"encoder": source}, wanted)
        return self._stack("encoder", source, wanted=wanted)

    def words(self, side: str, ids: Array) -> Tensor:
        own = f"{side}.words.weight" in self.weights
        return self.lookup(f"{side}.words" if own else "words", ids)

    def word_tables(self, find: Find, lm_head: bool) -> WeightTable:
        """Checkpoints may share one table, or keep it under any of three names, or untie them."""
        table, shape = WeightTable(), (self.config.vocab_size, self.width)
        names = ("encoder.embed_tokens", "shared", "decoder.embed_tokens")
        words = next((name for name in names if find(f"{name}.weight") is not None), "shared")
        table.lookup("words", words, *shape)
        for ours, theirs in (("decoder.words", "decoder.embed_tokens"), ("head.output", "lm_head")):
            if lm_head and self.is_untied(find, f"{theirs}.weight", f"{words}.weight"):
                table.lookup(ours, theirs, *shape)
        if lm_head and not self.config.tie_word_embeddings and find("lm_head.weight") is None:
            table.lookup("head.output", "lm_head", *shape)
        return table

    def exported_weights(self, head: str, transposed: bool) -> Weights:
        """The peers look for the word embeddings under each of their names."""
        weights = super().exported_weights(head, transposed)
        words = weights[self.table["words.weight"].names[0]]
        for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"):
            weights.setdefault(f"{name}.weight", words)
        return {k: v for k, v in weights.items() if head or k.startswith(("shared", "encoder"))}
