"""T5, T5 1.1 and mT5: RMS norms, no biases, and positions as a bias on the attention scores."""

from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import PositiveInt, model_validator

from nlpkit.core.backbone import Changes, Checkpoint
from nlpkit.core.backend import Heads, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backbones.positions import relative_buckets
from nlpkit.plugins.backbones.transformer import Config, Design, EncoderDecoder, Find
from nlpkit.plugins.backbones.weights import WeightTable

# T5's positions are relative, so only memory limits a text's length.
_MOST_POSITIONS = 4096


class T5Config(Config):
    layer_counts = ("num_layers", "num_decoder_layers")
    dropouts = ("dropout_rate",)
    token_ids = ("pad_token_id", "eos_token_id", "decoder_start_token_id")

    d_model: PositiveInt
    d_kv: PositiveInt = 64
    d_ff: PositiveInt
    num_layers: PositiveInt
    num_decoder_layers: PositiveInt
    num_heads: PositiveInt
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    feed_forward_proj: str = "relu"
    activation_function: str | None = None
    layer_norm_epsilon: float = 1e-6
    dropout_rate: float = 0.1
    decoder_start_token_id: int | None = 0
    scale_decoder_outputs: bool

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        first_version = values.get("model_type") == "t5"
        defaults = {
            "num_decoder_layers": values.get("num_layers"),
            "feed_forward_proj": "relu" if first_version else "gated-gelu",
            "scale_decoder_outputs": first_version and values.get("tie_word_embeddings", True),
        }
        return defaults | {key: value for key, value in values.items() if value is not None}


class T5(EncoderDecoder):
    config_kind = T5Config
    prefix = "t5|mt5|transformer"
    config: T5Config

    @classmethod
    def published_config(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """In transformers, a saved `dense_act_fn` wins over `feed_forward_proj`."""
        config = super().published_config(checkpoint)
        return config | {"activation_function": config.get("dense_act_fn")}

    def make_design(self) -> Design:
        config = self.config
        if self.backend.precision == "fp16":
            raise NlpkitError("T5 overflows in fp16. Use --precision bf16 or fp32.")
        kind = config.feed_forward_proj
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        return Design(
            config.d_model,
            config.num_heads,
            _MOST_POSITIONS,
            config.activation_function or activation,
            config.layer_norm_epsilon,
            dropout=config.dropout_rate,
            attention_dropout=config.dropout_rate,
            inner_dropout=config.dropout_rate,
            final_dropout=config.dropout_rate,
            pre_norm=True,
        )

    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        config, width = self.config, self.width
        table, heads = self.word_tables(find, changes.lm_head), config.num_heads * config.d_kv
        if "head.output.weight" in table:  # a linear layer here, which Paddle stores transposed
            table["head.output.weight"] = replace(table["head.output.weight"], linear=True)
        linear, norm = partial(table.linear, bias=False), partial(table.norm, bias=False)
        for side in ("encoder", "decoder")[: 1 + changes.lm_head]:
            bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
            buckets = config.relative_attention_num_buckets
            table.lookup(f"{side}.position_bias", bias, buckets, config.num_heads)
            norm(f"{side}.final_norm", f"{side}.final_layer_norm", width)
            for n in range(config.num_layers if side == "encoder" else config.num_decoder_layers):
                ours, layer = f"{side}.{n}", f"{side}.block.{n}.layer"
                own, cross = f"{layer}.0.SelfAttention", f"{layer}.1.EncDecAttention"
                linear(f"{ours}.qkv", [f"{own}.{part}" for part in "qkv"], heads, width)
                linear(f"{ours}.attention_out", [f"{own}.o"], width, heads)
                norm(f"{ours}.attention_norm", f"{layer}.0.layer_norm", width)
                if side == "decoder":
                    linear(f"{ours}.cross_query", [f"{cross}.q"], heads, width)
                    linear(f"{ours}.cross_memory", [f"{cross}.k", f"{cross}.v"], heads, width)
                    linear(f"{ours}.cross_out", [f"{cross}.o"], width, heads)
                    norm(f"{ours}.cross_norm", f"{layer}.1.layer_norm", width)
                last = f"{layer}.{1 + (side == 'decoder')}"
                gated = config.feed_forward_proj.startswith("gated-")
                inputs = {"expand": "wi_0", "gate": "wi_1"} if gated else {"expand": "wi"}
                for role, name in inputs.items():
                    linear(f"{ours}.{role}", [f"{last}.DenseReluDense.{name}"], config.d_ff, width)
                linear(f"{ours}.contract", [f"{last}.DenseReluDense.wo"], width, config.d_ff)
                norm(f"{ours}.output_norm", f"{last}.layer_norm", width)
        if config.scale_decoder_outputs:
            table["words.weight"] = replace(table["words.weight"], spread=1.0)
        return table

    def embed(self, tokens: Tokens, side: str) -> Tensor:
        return self.backend.dropout(self.words(side, tokens.ids), self.dropout)

    def heads(self, side: str) -> Heads:
        bias = self.weights[f"{side}.position_bias.weight"]
        bucket = partial(
            relative_buckets,
            buckets=self.config.relative_attention_num_buckets,
            farthest=self.config.relative_attention_max_distance,
            both_ways=side == "encoder",
        )
        return Heads(self.design.heads, 1.0, bias, bucket)

    def logits(self, states: Tensor) -> Tensor:
        scale = self.width**-0.5 if self.config.scale_decoder_outputs else 1
        return super().logits(states * scale)

    def exported_as(self, head: str, peer: str) -> tuple[str, dict[str, Any]]:
        kind = self.config.model_type.upper()
        if peer == "paddlenlp" or head not in ("", "lm"):
            raise NlpkitError(f"{kind} is exported to transformers, to generate or to embed.")
        return "", {
            "architectures": [kind + ("ForConditionalGeneration" if head else "EncoderModel")],
            "tie_word_embeddings": self.config.scale_decoder_outputs,
        }
