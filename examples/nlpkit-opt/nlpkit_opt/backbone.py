"""OPT (Zhang et al., 2022): a causal, pre-LN stack with learned positions."""

from typing import Any, ClassVar

from pydantic import PositiveInt

from nlpkit.core.backbone import Changes
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backbones.transformer import Config, Design, Find, Transformer
from nlpkit.plugins.backbones.weights import WeightTable

FIRST_POSITION = 2


class OptConfig(Config):
    layer_counts = ("num_hidden_layers",)
    dropouts = ("dropout", "attention_dropout")
    token_ids = ("bos_token_id", "eos_token_id", "pad_token_id")

    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    ffn_dim: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    activation_function: str = "relu"
    dropout: float = 0.1
    attention_dropout: float = 0.0


class Opt(Transformer):
    family = "decoder"
    config_kind = OptConfig
    prefix = "model"
    assumed: ClassVar[dict[str, Any]] = {
        "do_layer_norm_before": True,
        "enable_bias": True,
        "layer_norm_elementwise_affine": True,
        "_remove_final_layer_norm": False,
    }

    def make_design(self) -> Design:
        return Design(
            width=self.config.hidden_size,
            heads=self.config.num_attention_heads,
            max_positions=self.config.max_position_embeddings,
            activation=self.config.activation_function,
            eps=1e-5,
            dropout=self.config.dropout,
            attention_dropout=self.config.attention_dropout,
            pre_norm=True,
        )

    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        config, width, table = self.config, self.width, WeightTable()
        positions = FIRST_POSITION + self.max_positions
        table.lookup("words", "decoder.embed_tokens", config.vocab_size, width)
        table.lookup("positions", "decoder.embed_positions", positions, width)
        for n in range(config.num_hidden_layers):
            layer = f"decoder.layers.{n}"
            qkv = [f"{layer}.self_attn.{part}_proj" for part in "qkv"]
            table.norm(f"{n}.attention_norm", f"{layer}.self_attn_layer_norm", width)
            table.linear(f"{n}.qkv", qkv, width, width)
            table.linear(f"{n}.attention_out", [f"{layer}.self_attn.out_proj"], width, width)
            table.norm(f"{n}.output_norm", f"{layer}.final_layer_norm", width)
            table.linear(f"{n}.expand", [f"{layer}.fc1"], config.ffn_dim, width)
            table.linear(f"{n}.contract", [f"{layer}.fc2"], width, config.ffn_dim)
        table.norm("final_norm", "decoder.final_layer_norm", width)
        if changes.lm_head and not config.tie_word_embeddings:
            table.lookup("head.output", "lm_head", config.vocab_size, width)
        return table

    def embed(self, tokens: Tokens, side: str) -> Tensor:
        positions = self.lookup("positions", FIRST_POSITION + tokens.positions)
        return self.lookup("words", tokens.ids) + positions

    def exported_as(self, head: str, peer: str) -> tuple[str, dict[str, Any]]:
        if peer == "paddlenlp" or head not in ("", "lm"):
            raise NlpkitError("OPT is exported to transformers, to generate or to embed.")
        body, name = ("model.", "OPTForCausalLM") if head else ("", "OPTModel")
        return body, {"architectures": [name]}
