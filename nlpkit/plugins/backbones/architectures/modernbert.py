"""ModernBERT (Warner et al., 2024): a pre-LN encoder with rotary positions and local layers."""

from typing import Any, Literal

from pydantic import PositiveInt

from nlpkit.core.backbone import Changes
from nlpkit.core.backend import Rotary, Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backbones.design import Config, Design, local_layers
from nlpkit.plugins.backbones.heads import ENCODER_CLASS_ENDINGS
from nlpkit.plugins.backbones.positions import rotary
from nlpkit.plugins.backbones.transformer import Find, Transformer
from nlpkit.plugins.backbones.weights import Weight, WeightTable

_WORDS = "embeddings.tok_embeddings"


class ModernBertConfig(Config):
    layer_counts = ("num_hidden_layers",)
    dropouts = ("attention_dropout", "embedding_dropout", "mlp_dropout")
    token_ids = ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    hidden_activation: str = "gelu"
    classifier_activation: Literal["gelu", "relu", "silu"] = "gelu"
    max_position_embeddings: PositiveInt = 8192
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    decoder_bias: bool = True
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    mlp_dropout: float = 0.0
    local_attention: PositiveInt = 128
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: list[str] | None = None
    global_rope_theta: float | None = None
    local_rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None

    def rotary(self, layer_type: str, theta: float) -> Rotary:
        own = (self.rope_parameters or {}).get(layer_type) or {}
        parameters = {"rope_theta": theta} | own | (self.rope_scaling or {})
        head_width = self.hidden_size // self.num_attention_heads
        return rotary(parameters, head_width, self.max_position_embeddings)


class ModernBert(Transformer):
    config_kind = ModernBertConfig
    head_prefixes = ("head.", "decoder.", "classifier.")
    config: ModernBertConfig

    def make_design(self) -> Design:
        config, period = self.config, self.config.global_attn_every_n_layers
        return Design(
            config.hidden_size,
            config.num_attention_heads,
            config.max_position_embeddings,
            config.hidden_activation,
            config.norm_eps,
            dropout=config.attention_dropout,
            attention_dropout=config.attention_dropout,
            inner_dropout=config.mlp_dropout,
            pre_norm=True,
            centres=True,
            rotary=config.rotary("full_attention", config.global_rope_theta or 1.6e5),
            local_rotary=config.rotary("sliding_attention", config.local_rope_theta or 1e4),
            local_layers=local_layers(config, config.num_hidden_layers, lambda n: n % period > 0),
            window=config.local_attention // 2,
        )

    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        config, width, table = self.config, self.width, WeightTable()
        inner, attention_bias = config.intermediate_size, config.attention_bias
        table.lookup("words", _WORDS, config.vocab_size, width)
        norms = {"embedding_norm": "embeddings.norm", "final_norm": "final_norm"}
        for n in range(config.num_hidden_layers):
            layer = f"layers.{n}"
            table.linear(f"{n}.qkv", [f"{layer}.attn.Wqkv"], 3 * width, width, attention_bias)
            table.linear(f"{n}.attention_out", [f"{layer}.attn.Wo"], width, width, attention_bias)
            table.linear(f"{n}.expand", [f"{layer}.mlp.Wi"], 2 * inner, width, config.mlp_bias)
            table.linear(f"{n}.contract", [f"{layer}.mlp.Wo"], width, inner, config.mlp_bias)
            norms[f"{n}.output_norm"] = f"{layer}.mlp_norm"
            if n:
                norms[f"{n}.attention_norm"] = f"{layer}.attn_norm"
        if changes.lm_head:
            table.linear("head.transform", ["head.dense"], width, width, config.classifier_bias)
            norms["head.norm"] = "head.norm"
            if self.is_untied(find, "decoder.weight", f"{_WORDS}.weight"):
                config.tie_word_embeddings = False
            if not config.tie_word_embeddings:
                table.lookup("head.output", "decoder", config.vocab_size, width)
            if config.decoder_bias:
                table["head.output.bias"] = Weight(("decoder.bias",), (config.vocab_size,))
        for ours, theirs in norms.items():
            table.norm(ours, theirs, width, config.norm_bias)
        return table

    def embed(self, tokens: Tokens, side: str) -> Tensor:
        ops, states = self.backend, self.norm("embedding_norm", self.lookup("words", tokens.ids))
        return ops.dropout(ops.float32(states), self.config.embedding_dropout)

    def norm(self, name: str, x: Tensor) -> Tensor:
        """The embeddings' norm serves the first layer too."""
        return x if name == "0.attention_norm" else super().norm(name, x)

    def expand(self, layer: str, x: Tensor) -> Tensor:
        return self.backend.gated(self.linear(f"{layer}.expand", x), self.activation)

    def logits(self, states: Tensor) -> Tensor:
        states = self.linear("head.transform", states, self.config.classifier_activation)
        return super().logits(self.norm("head.norm", states))

    def exported_as(self, head: str, peer: str) -> tuple[str, dict[str, Any]]:
        if peer == "paddlenlp":
            raise NlpkitError("PaddleNLP has no ModernBERT. Export it --to transformers.")
        changed: dict[str, Any] = {"architectures": ["ModernBert" + ENCODER_CLASS_ENDINGS[head]]}
        if head in ("classify", "tag"):  # nlpkit's heads give the layer before the norm a bias.
            changed["classifier_bias"] = True
        return "model." if head else "", changed
