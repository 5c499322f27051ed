"""BART, and PEGASUS: BART with pre-LN layers, sinusoids and no norm after the embeddings."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from nlpkit.core.backbone import Changes
from nlpkit.core.backend import Heads, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.backbones.transformer import Config, Design, EncoderDecoder, Find
from nlpkit.plugins.backbones.weights import Weight, WeightTable

_PADDLENLP = (
    (r"^(\w+)\.embed_positions", r"\1.\1_embed_positions"),
    (r"^(\w+)\.layernorm_embedding", r"\1.\1_layernorm_embedding"),
    (r"^(\w+)\.layer_norm", r"\1.\1_layernorm"),
    (r"^(\w+)\.layers", r"\1.\1.layers"),
    ("self_attn_layer_norm", "norm1"),
    ("encoder_attn_layer_norm", "norm2"),
    (r"^(encoder.*)final_layer_norm", r"\1norm2"),
    ("final_layer_norm", "norm3"),
    ("encoder_attn", "cross_attn"),
    (r"\.fc(\d)", r".linear\1"),
    (r"^lm_head\.weight", "lm_head_weight"),
)
_BIAS = "final_logits_bias"


class BartConfig(Config):
    layer_counts = ("encoder_layers", "decoder_layers")
    dropouts = ("dropout", "attention_dropout", "activation_dropout")
    token_ids = (
        *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
        *("forced_bos_token_id", "forced_eos_token_id"),
    )

    d_model: PositiveInt
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    decoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    decoder_ffn_dim: PositiveInt
    max_position_embeddings: PositiveInt = 1024
    activation_function: str = "gelu"
    scale_embedding: bool = False
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    decoder_start_token_id: int | None = 2


class Bart(EncoderDecoder):
    config_kind = BartConfig
    prefix = "model|bart|pegasus"
    head_prefixes = ("lm_head.", _BIAS)
    other_names = (_PADDLENLP,)
    config: BartConfig
    _first_position = 2

    @classmethod
    def upgrade_config(cls, config: dict[str, Any], path: Path, is_legacy: bool) -> dict[str, Any]:
        if "num_decoder_layers" in config:
            config.setdefault("decoder_layers", config.pop("num_decoder_layers"))
        if is_legacy and config["model_type"] == "pegasus":
            return {"activation_function": "relu", "scale_embedding": True} | config
        return config

    def make_design(self) -> Design:
        config = self.config
        sizes = config.d_model, config.encoder_attention_heads, config.max_position_embeddings
        dropouts = config.dropout, config.attention_dropout, config.activation_dropout
        return Design(*sizes, config.activation_function, 1e-5, *dropouts)

    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        config, width = self.config, self.width
        table = self.word_tables(find, changes.lm_head)
        positions = config.max_position_embeddings + self._first_position
        for side in ("encoder", "decoder")[: 1 + changes.lm_head]:
            table.lookup(f"{side}.positions", f"{side}.embed_positions", positions, width)
            if self.design.pre_norm:
                table.norm(f"{side}.final_norm", f"{side}.layer_norm", width)
            else:
                table.norm(f"{side}.embedding_norm", f"{side}.layernorm_embedding", width)
            inner = getattr(config, f"{side}_ffn_dim")
            for n in range(getattr(config, f"{side}_layers")):
                ours, layer = f"{side}.{n}", f"{side}.layers.{n}"
                qkv = [f"{layer}.self_attn.{part}_proj" for part in "qkv"]
                table.linear(f"{ours}.qkv", qkv, width, width)
                table.linear(f"{ours}.attention_out", [f"{layer}.self_attn.out_proj"], width, width)
                table.norm(f"{ours}.attention_norm", f"{layer}.self_attn_layer_norm", width)
                if side == "decoder":
                    for role, parts in (("query", ["q"]), ("memory", ["k", "v"]), ("out", ["out"])):
                        names = [f"{layer}.encoder_attn.{part}_proj" for part in parts]
                        table.linear(f"{ours}.cross_{role}", names, width, width)
                    table.norm(f"{ours}.cross_norm", f"{layer}.encoder_attn_layer_norm", width)
                table.linear(f"{ours}.expand", [f"{layer}.fc1"], inner, width)
                table.linear(f"{ours}.contract", [f"{layer}.fc2"], width, inner)
                table.norm(f"{ours}.output_norm", f"{layer}.final_layer_norm", width)
        if changes.lm_head:
            table["head.output.bias"] = Weight((_BIAS,), (config.vocab_size,))
        return table

    def optional_weights(self, find: Find, rng: np.random.Generator) -> dict[str, Array]:
        bias = find(_BIAS)
        bias = np.zeros(self.config.vocab_size) if bias is None else bias.ravel()
        fits = "head.output.bias" in self.table and len(bias) == self.config.vocab_size
        return {"head.output.bias": bias.astype(np.float32)} if fits else {}

    def embed(self, tokens: Tokens, side: str) -> Tensor:
        config = self.config
        states = self.words(side, tokens.ids) * (self.width**0.5 if config.scale_embedding else 1)
        states = states + self.lookup(f"{side}.positions", tokens.positions + self._first_position)
        if not self.design.pre_norm:
            states = self.norm(f"{side}.embedding_norm", states)
        return self.backend.dropout(states, self.dropout)

    def heads(self, side: str) -> Heads:
        return self.even_heads(getattr(self.config, f"{side}_attention_heads"))

    def exported_as(self, head: str, peer: str) -> tuple[str, dict[str, Any]]:
        name = self.config.model_type
        if head != "lm":
            raise NlpkitError(f"Outside nlpkit, {name}'s encoder doesn't run without its decoder.")
        untied = ("decoder.words.weight", "head.output.weight")
        return f"{name}." if peer == "paddlenlp" else "model.", {
            "architectures": [f"{name.title()}ForConditionalGeneration"],
            "tie_word_embeddings": self.table.keys().isdisjoint(untied),
        }

    def exported_weights(self, head: str, transposed: bool) -> dict[str, Array]:
        weights = super().exported_weights(head, transposed)
        return weights | {_BIAS: weights[_BIAS][None]}


class PegasusConfig(BartConfig):
    decoder_start_token_id: int | None = 0
    static_position_embeddings: Literal[True] = True


class Pegasus(Bart):
    config_kind = PegasusConfig
    constant_weights = frozenset({"encoder.positions.weight", "decoder.positions.weight"})
    _first_position = 0

    def make_design(self) -> Design:
        return replace(super().make_design(), pre_norm=True)

    def optional_weights(self, find: Find, rng: np.random.Generator) -> dict[str, Array]:
        periods = 10000 ** (np.arange(0, self.width, 2) / self.width)
        angles = np.arange(self.max_positions)[:, None] / periods
        sinusoids = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        return super().optional_weights(find, rng) | {
            ours: sinusoids
            for ours in self.constant_weights & self.table.keys()
            if find(self.table[ours].names[0]) is None
        }
