"""What every architecture shares: loading, attention, the feed-forward layer and the cache."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from nlpkit.core.backbone import Backbone, Changes, Checkpoint, carry_over
from nlpkit.core.backend import Backend, Cache, Heads, Tensor
from nlpkit.core.errors import NlpkitError, unknown_name
from nlpkit.core.settings import describe
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.backbones.weights import Renames, WeightTable, renamed

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_VOCABULARY_WEIGHTS = {
    "words.weight",
    "decoder.words.weight",
    "head.output.weight",
    "head.output.bias",
}
_OLD_NAMES = ((r"\.beta$", ".bias"), (r"\.gamma$", ".weight"))

Find = Callable[[str], Array | None]


class Config(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())
    layer_counts: ClassVar[tuple[str, ...]]
    dropouts: ClassVar[tuple[str, ...]]
    token_ids: ClassVar[tuple[str, ...]] = ()
    """Keys that hold ids, which a new vocabulary changes."""

    model_type: str
    vocab_size: int
    tie_word_embeddings: bool = True


@dataclass(frozen=True)
class Design:
    """What differs between architectures' layers, beyond which weights they have."""

    width: int
    activation: str
    eps: float
    dropout: float
    attention_dropout: float
    inner_dropout: float = 0.0
    pre_norm: bool = False


@dataclass(frozen=True)
class Memory:
    """An encoder's output. A cache keeps it after the first pass, and then both are None."""

    states: Tensor | None
    lengths: Array | None


class Transformer(Backbone):
    config_kind: ClassVar[type[Config]]
    prefix: ClassVar[str]
    """What a checkpoint may put before every name, as a pattern."""
    other_names: ClassVar[Sequence[Renames]] = ()
    """Ways in which checkpoints spell Hugging Face's names. The first is PaddleNLP's."""
    stores_transposed: ClassVar[bool] = False
    assumed: ClassVar[dict[str, Any]] = {}
    """Keys of a published config that would change the results, and the one value that is run."""
    constant_weights: frozenset[str] = frozenset()

    config: Any
    design: Design

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, changes: Changes | None = None
    ) -> None:
        changes = changes or Changes()
        self.backend = backend
        self.config = self._changed_config(checkpoint.config, changes)
        self.design = self._design()
        if self.design.activation not in _ACTIVATIONS:
            raise unknown_name("activation", self.design.activation, _ACTIVATIONS)
        self._activation = _ACTIVATIONS[self.design.activation]
        self.width, self.dropout = self.design.width, self.design.dropout

        stored = {
            renamed(re.sub(f"^({self.prefix})\\.", "", name), _OLD_NAMES): value
            for name, value in checkpoint.weights.items()
        }
        find = partial(self._find, stored)
        self._table = self._weight_table(find, changes)
        rng = np.random.default_rng(changes.random_seed or 0)
        weights = self._optional_weights(find, rng)
        needed = WeightTable({k: v for k, v in self._table.items() if k not in weights})
        if changes.random_seed is None:
            weights |= needed.read(find, checkpoint.paddle or self.stores_transposed)
        else:
            weights |= {ours: weight.fresh(ours, rng) for ours, weight in needed.items()}
        if changes.origins is not None:
            self._move_vocabulary(weights, changes.origins)
        self.vocabulary_size = self.config.vocab_size
        fixed = self.constant_weights if changes.trains else self._table
        self._weights = {
            name: (backend.tensor if name in fixed else backend.parameter)(weights.pop(name))
            for name in self._table
        }
        self.parameters = {k: v for k, v in self._weights.items() if k not in self.constant_weights}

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
    def _design(self) -> Design: ...

    @abstractmethod
    def _weight_table(self, find: Find, changes: Changes) -> WeightTable: ...

    def _optional_weights(self, find: Find, rng: np.random.Generator) -> dict[str, Array]:
        """Weights that the checkpoint rightly lacks, or keeps in a shape of its own."""
        return {}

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

    def _find(self, stored: dict[str, Array], name: str) -> Array | None:
        spellings = (renamed(name, renames) for renames in ((), *self.other_names))
        return next((stored[spelling] for spelling in spellings if spelling in stored), None)

    def _is_untied(self, find: Find, name: str, words: str) -> bool:
        """Whether the checkpoint has this table apart from the word embeddings."""
        own, shared = find(name), find(words)
        return own is not None and (shared is None or not np.array_equal(own, shared))

    def _move_vocabulary(self, weights: dict[str, Array], origins: Sequence[Sequence[int]]) -> None:
        for name in weights.keys() & _VOCABULARY_WEIGHTS:
            weights[name] = carry_over(weights[name], origins)
        self.config.vocab_size = len(origins)
        for key in self.config.token_ids:
            old = [getattr(self.config, key, None)]
            new = next((n for n, ids in enumerate(origins) if list(ids) == old), None)
            setattr(self.config, key, new)

    def checkpoint(self) -> Checkpoint:
        return self._checkpoint(paddle=False)

    def _checkpoint(self, paddle: bool) -> Checkpoint:
        weights = {name: self.backend.numpy(value) for name, value in self._weights.items()}
        stored = self._table.write(weights, paddle or self.stores_transposed)
        return Checkpoint(self.config.model_dump(exclude_none=True), stored, paddle)

    def _stack(
        self,
        name: str,
        layers: int,
        heads: Heads,
        states: Tensor,
        tokens: Tokens,
        cache: Cache | None = None,
        wanted: Array | None = None,
        memory: Memory | None = None,
    ) -> Tensor:
        """Run embedded tokens through the layers whose weights start with `name`."""
        ops = self.backend
        plans = [ops.plan_attention(tokens, heads, cache)]
        if memory:
            plans.append(ops.plan_cross_attention(tokens.lengths, memory.lengths, heads, cache))
        # Past the last attention, no token needs any other. A cached step is too small to gain.
        is_step = cache is not None and cache.lengths.any()
        trims = wanted is not None and len(wanted) < len(tokens.ids) and not is_step
        steps = [
            partial(self._layer, f"{name}{n}", n, memory, wanted if is_last and trims else None)
            for n, is_last in enumerate(np.arange(layers) == layers - 1)
        ]
        states = ops.layers(steps, states, *plans)
        if self.design.pre_norm:
            states = self._norm(f"{name}final_norm", states)
        states = ops.float32(states)
        return states if wanted is None or trims else ops.take(states, wanted)

    def _layer(
        self,
        name: str,
        n: int,
        memory: Memory | None,
        wanted: Array | None,
        states: Tensor,
        plan: Any,
        cross_plan: Any = None,
    ) -> Tensor:
        ops, design = self.backend, self.design
        norm, output = f"{name}.attention_norm", f"{name}.attention_out"
        qkv = self._linear(f"{name}.qkv", self._before(norm, states))
        attended = ops.attention(qkv, plan, n, design.attention_dropout)
        if memory:
            states = self._after(norm, output, attended, states)
            norm, output = f"{name}.cross_norm", f"{name}.cross_out"
            queries = self._linear(f"{name}.cross_query", self._before(norm, states))
            seen = memory.states
            seen = None if seen is None else self._linear(f"{name}.cross_memory", seen)
            attended = ops.cross_attention(queries, seen, cross_plan, n, design.attention_dropout)
        if wanted is not None:
            attended, states = ops.take(attended, wanted), ops.take(states, wanted)
        states = self._after(norm, output, attended, states)

        norm = f"{name}.output_norm"
        x = self._before(norm, states)
        expanded = self._linear(f"{name}.expand", x, self._activation)
        if f"{name}.gate.weight" in self._weights:
            expanded = expanded * self._linear(f"{name}.gate", x)
        expanded = ops.dropout(expanded, design.inner_dropout)
        return self._after(norm, f"{name}.contract", expanded, states)

    def _before(self, norm: str, states: Tensor) -> Tensor:
        return self._norm(norm, states) if self.design.pre_norm else states

    def _after(self, norm: str, linear: str, x: Tensor, states: Tensor) -> Tensor:
        states = self.backend.add_linear(states, x, *self._pair(linear), self.dropout)
        return states if self.design.pre_norm else self._norm(norm, states)

    def _pair(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")

    def _linear(self, name: str, x: Tensor, activation: str | None = None) -> Tensor:
        return self.backend.linear(x, *self._pair(name), activation)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.backend.layer_norm(x, *self._pair(name), self.design.eps)

    def _lookup(self, name: str, rows: Array) -> Tensor:
        return self.backend.take(self._weights[f"{name}.weight"], rows)

    def _dropout(self, x: Tensor) -> Tensor:
        return self.backend.dropout(x, self.dropout)

    def _heads(self, count: int) -> Heads:
        if self.width % count:
            raise NlpkitError(f"The model's config has {count} heads for a width of {self.width}.")
        return Heads(count, (self.width // count) ** -0.5)

    def logits(self, states: Tensor) -> Tensor:
        output = self._weights.get("head.output.weight", self._weights["words.weight"])
        return self.backend.linear(states, output, self._weights.get("head.output.bias"))


class EncoderDecoder(Transformer):
    family = "encoder-decoder"

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, changes: Changes | None = None
    ) -> None:
        super().__init__(checkpoint, backend, changes)
        self.decoder_start = self.config.decoder_start_token_id

    @abstractmethod
    def _side(
        self,
        side: str,
        tokens: Tokens,
        cache: Cache | None = None,
        wanted: Array | None = None,
        memory: Memory | None = None,
    ) -> Tensor:
        """Embed the tokens, and run them through the "encoder" or the "decoder"."""

    def forward(
        self, tokens: Tokens, cache: Cache | None = None, wanted: Array | None = None
    ) -> Tensor:
        is_source = tokens.levels == 0
        if is_source.all():
            return self._side("encoder", tokens, wanted=wanted)
        if not is_source.any():
            return self._side("decoder", tokens, cache, wanted, Memory(None, None))
        source, target = tokens.where(is_source), tokens.where(~is_source)
        memory = Memory(self._side("encoder", source), source.lengths)
        if wanted is not None and not is_source[wanted].any():
            return self._side("decoder", target, cache, (np.cumsum(~is_source) - 1)[wanted], memory)
        both = [memory.states, self._side("decoder", target, cache, None, memory)]
        places = tokens.places_source_first
        states = self.backend.concat(both, axis=0)
        return self.backend.take(states, places if wanted is None else places[wanted])

    def _words(self, side: str, ids: Array) -> Tensor:
        own = f"{side}.words.weight" in self._weights
        return self._lookup(f"{side}.words" if own else "words", ids)

    def _word_tables(self, find: Find, lm_head: bool) -> WeightTable:
        """Checkpoints may share one table, or keep it under any of three names, or untie them."""
        table, shape = WeightTable(), (self.config.vocab_size, self.width)
        names = ("encoder.embed_tokens", "shared", "decoder.embed_tokens")
        words = next((name for name in names if find(f"{name}.weight") is not None), "shared")
        table.lookup("words", words, *shape)
        for ours, theirs in (("decoder.words", "decoder.embed_tokens"), ("head.output", "lm_head")):
            if lm_head and self._is_untied(find, f"{theirs}.weight", f"{words}.weight"):
                table.lookup(ours, theirs, *shape)
        if lm_head and not self.config.tie_word_embeddings and find("lm_head.weight") is None:
            table.lookup("head.output", "lm_head", *shape)
        return table

    def _with_word_tables(self, checkpoint: Checkpoint) -> Checkpoint:
        """Each table under every name that a peer looks for."""
        weights = dict(checkpoint.weights)
        words = weights[self._table["words.weight"].names[0]]
        for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"):
            weights.setdefault(f"{name}.weight", words)
        tied = self._weights.keys().isdisjoint({"decoder.words.weight", "head.output.weight"})
        return Checkpoint(checkpoint.config | {"tie_word_embeddings": tied}, weights)
