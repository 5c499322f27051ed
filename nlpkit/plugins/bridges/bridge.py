"""What the bridges share: changing a model before it is built, and a cache that suits any model."""

import re
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from nlpkit.core.backbone import Backbone, Changes, Checkpoint, Weights, carry_over
from nlpkit.core.backend import Backend, Cache, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import UNSEEN, Array, Tokens, grid

_LAYER_COUNT = re.compile(r"(num_hidden|num|n|encoder|decoder|num_decoder)_layers?")
_VOCABULARY_TABLE = re.compile(
    r"emb|wte|shared|lm_head|lm_loss|pred|vocab_|logits_bias|decoder\.(weight|bias)"
)
_ID_SHIFT = "nlpkit_id_shift"
_KEEPS_PAD = "nlpkit_keeps_pad"
_MOVED_ROLES = ("bos", "eos", "decoder_start")
_MOST_FIXED_IDS = 8


class ReplayCache(Cache):
    """Keeps the tokens themselves, and every pass runs them again."""

    def __init__(self, rows: int, counts_source: bool) -> None:
        self.lengths = np.zeros(rows, dtype=np.int64)
        self._counts_source = counts_source
        self._tokens: Tokens | None = None

    def extend(self, new: Tokens) -> tuple[Tokens, Array]:
        """All the tokens so far, and where the new ones are among them."""
        tokens = new
        if old := self._tokens:
            counted = (old.levels != 0) | self._counts_source
            before = np.cumsum(counted) - counted
            places = before - before[old.starts][old.owners]
            old = old.where(~counted | (places < self.lengths[old.owners]))
            shift = self.lengths[new.owners]
            levels = np.where(new.levels == UNSEEN, UNSEEN, new.levels + shift)
            tokens = Tokens.join(old, replace(new, levels=levels, reaches=new.reaches + shift))
        self._tokens = tokens
        index, real = grid(tokens.starts + tokens.lengths - new.lengths, new.lengths)
        return tokens, index[real]

    def select(self, rows: Array) -> None:
        self.lengths = self.lengths[rows]
        if old := self._tokens:
            index, real = grid(old.starts[rows], old.lengths[rows])
            fields = {k: v[index[real]] for k, v in vars(old).items() if k != "lengths"}
            self._tokens = Tokens(**fields, lengths=old.lengths[rows])


class Bridge(Backbone):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, changes: Changes) -> None:
        self.backend = backend
        self.family = self.family_of(checkpoint.config)
        config, weights = dict(checkpoint.config), dict(checkpoint.weights)
        for key, value in config.items():
            if changes.layers and _LAYER_COUNT.fullmatch(key) and isinstance(value, int):
                config[key] = min(value, changes.layers)
            elif changes.dropout is not None and re.search("dropout|pdrop", key):
                config[key] = changes.dropout
        self._id_shift: int = config.get(_ID_SHIFT, 0)
        if changes.origins is not None:
            self._move_vocabulary(config, weights, [list(ids) for ids in changes.origins])
        self.config = config
        self.vocabulary_size = config["vocab_size"] - self._id_shift
        self.segment_count = max(1, config.get("type_vocab_size", 1))
        self.dropout = 0.1 if changes.dropout is None else changes.dropout
        if self.family == "encoder-decoder":
            self.decoder_start = config.get("decoder_start_token_id", 0) - self._id_shift
        if backend.precision == "int8":
            raise NlpkitError("A bridged model doesn't run in int8. Use another --precision.")
        self._build(Checkpoint(config, weights, checkpoint.transposed), changes)

    def _move_vocabulary(
        self, config: dict[str, Any], weights: dict[str, Array], origins: list[list[int]]
    ) -> None:
        """Models give the padding id's row a meaning of its own, so new ids start after it."""
        pad, size = config.get("pad_token_id") or 0, config["vocab_size"]
        keeps_pad = origins[pad : pad + 1] == [[pad]]
        config[_KEEPS_PAD] = keeps_pad and config.get(_KEEPS_PAD, not self._id_shift)
        origins = [[i + self._id_shift for i in ids] for ids in origins]
        self._id_shift = config[_ID_SHIFT] = pad + 1 if pad < _MOST_FIXED_IDS else 0
        for name, axis in _vocabulary_axes(weights, size).items():
            table = np.moveaxis(weights[name], axis, 0).astype(np.float32)
            table = np.concatenate([table[: self._id_shift], carry_over(table, origins)])
            weights[name] = np.ascontiguousarray(np.moveaxis(table, 0, axis))
        config["vocab_size"] = len(origins) + self._id_shift
        for key in (*_MOVED_ROLES, *(() if self._id_shift else ("pad",))):
            if (old := [config.get(f"{key}_token_id")]) != [None]:
                new = origins.index(old) if old in origins else 0
                config[f"{key}_token_id"] = new + self._id_shift

    @abstractmethod
    def _build(self, checkpoint: Checkpoint, changes: Changes) -> None:
        """Make the model, and set `parameters`, `width` and `max_positions`."""

    @abstractmethod
    def _states(self, tokens: Tokens) -> Tensor: ...

    def export(self, head: str, peer: str, task_weights: Weights | None = None) -> Checkpoint:
        raise NlpkitError("This bridge's models can't be exported. Use nlpkit.load, or serve it.")

    def _unshifted(self, checkpoint: Checkpoint) -> Checkpoint:
        """The model with its tokenizer's ids, and with no keys of nlpkit's in its config."""
        shift, size = self._id_shift, checkpoint.config["vocab_size"]
        if shift and not checkpoint.config.get(_KEEPS_PAD):
            raise NlpkitError(
                "This model's new vocabulary has moved its padding token, so it can't be exported. "
                "Train it with its default tokenizer."
            )
        own = (_ID_SHIFT, _KEEPS_PAD, "bridge")
        config = {key: value for key, value in checkpoint.config.items() if key not in own}
        config["vocab_size"] = size - shift
        for key in (f"{role}_token_id" for role in _MOVED_ROLES):
            if isinstance(config.get(key), int):
                config[key] -= shift
        weights = dict(checkpoint.weights)
        for name, axis in _vocabulary_axes(weights, size).items():
            weights[name] = np.delete(weights[name], slice(shift), axis)
        return Checkpoint(config, weights)

    def cache(self, rows: int) -> Cache:
        return ReplayCache(rows, counts_source=self.family != "encoder-decoder")

    def forward(
        self, tokens: Tokens, cache: Cache | None = None, wanted: Array | None = None
    ) -> Tensor:
        if isinstance(cache, ReplayCache):
            tokens, new = cache.extend(tokens)
            return self._cached_states(tokens, cache, new if wanted is None else new[wanted])
        states = self.backend.float32(self._states(tokens))
        return states if wanted is None else self.backend.take(states, wanted)

    def _cached_states(self, tokens: Tokens, cache: ReplayCache, wanted: Array) -> Tensor:
        """`tokens` are all those so far, and the wanted ones are new."""
        return self.backend.take(self.backend.float32(self._states(tokens)), wanted)

    def _padded(self, tokens: Tokens) -> tuple[dict[str, Tensor], Array, Array]:
        """The inputs that every model takes, each cell's token, and which cells are real."""
        index, real = grid(tokens.starts, tokens.lengths)
        pad = self.config.get("pad_token_id") or 0
        inputs = {
            "input_ids": np.where(real, tokens.ids[index] + self._id_shift, pad),
            "attention_mask": real.astype(np.int64),
        }
        if self.segment_count > 1:
            inputs["token_type_ids"] = tokens.segments[index]
        return {name: self.backend.tensor(value) for name, value in inputs.items()}, index, real

    def _packed(self, states: Tensor, real: Array) -> Tensor:
        return self.backend.take(states.reshape([real.size, -1]), np.flatnonzero(real))


def _vocabulary_axes(weights: Weights, size: int) -> dict[str, int]:
    return {
        name: value.shape.index(size)
        for name, value in weights.items()
        if _VOCABULARY_TABLE.search(name) and size in value.shape
    }
