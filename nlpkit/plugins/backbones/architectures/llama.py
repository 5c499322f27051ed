"""Llama, Qwen2, Qwen3 and ERNIE 4.5: causal stacks with RMSNorm, rotary positions and SwiGLU."""

from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt, model_validator

from nlpkit.core.backbone import Changes
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backbones.design import Config, Design, local_layers
from nlpkit.plugins.backbones.positions import rotary
from nlpkit.plugins.backbones.transformer import Find, Transformer
from nlpkit.plugins.backbones.weights import WeightTable

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "ernie4_5": {
        **{"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128},
        **{"rms_norm_eps": 1e-5, "tie_word_embeddings": True},
    },
}
"""Where a `model_type`'s defaults in transformers aren't Llama's."""
_CLASS_NAMES = {"ernie4_5": "Ernie4_5"}


class LlamaConfig(Config):
    layer_counts = ("num_hidden_layers",)
    dropouts = ("attention_dropout",)
    token_ids = ("bos_token_id", "eos_token_id", "pad_token_id")

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: float = 1e-6
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = False
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    use_bias: bool | None = None
    use_sliding_window: bool | None = None
    sliding_window: PositiveInt | None = None
    max_window_layers: NonNegativeInt | None = None
    layer_types: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _DEFAULTS.get(values["model_type"], {}) | values

    @property
    def biases(self) -> tuple[bool, bool, bool]:
        """Of the queries, keys and values; of the attention's output; and of the feed-forward."""
        attention, everywhere = bool(self.attention_bias), bool(self.use_bias)
        return {
            "qwen2": (True, False, False),
            "qwen3": (attention, attention, False),
            "ernie4_5": (everywhere, everywhere, everywhere),
        }.get(self.model_type, (attention, attention, bool(self.mlp_bias)))


class Llama(Transformer):
    config_kind = LlamaConfig
    family = "decoder"
    assumed: ClassVar[dict[str, Any]] = {"is_causal": True}
    config: LlamaConfig

    def make_design(self) -> Design:
        config, heads = self.config, self.config.num_attention_heads
        # With these written out, a saved config doesn't depend on its `model_type`'s defaults.
        config.num_key_value_heads = config.num_key_value_heads or heads
        config.head_dim = config.head_dim or config.hidden_size // heads
        is_ernie = config.model_type == "ernie4_5"
        rope = {
            key: getattr(config, key, None)
            for key in ("partial_rotary_factor", "original_max_position_embeddings")
        } | {"rope_theta": config.rope_theta or (5e5 if is_ernie else 1e4)}
        rope |= config.rope_scaling or config.rope_parameters or {}
        config.use_sliding_window = config.use_sliding_window and bool(config.sliding_window)
        slides = config.model_type.startswith("qwen") and config.use_sliding_window
        first_local = 28 if config.max_window_layers is None else config.max_window_layers
        local = local_layers(config, config.num_hidden_layers, lambda n: n >= first_local)
        return Design(
            config.hidden_size,
            heads,
            config.max_position_embeddings,
            config.hidden_act,
            config.rms_norm_eps,
            dropout=0.0,
            attention_dropout=config.attention_dropout,
            pre_norm=True,
            key_heads=config.num_key_value_heads,
            head_width=config.head_dim,
            rotary=rotary(rope, config.head_dim, config.max_position_embeddings, is_ernie),
            local_layers=local if slides else frozenset(),
            window=(config.sliding_window or 1) - 1,  # Theirs counts the token itself.
        )

    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        config, width, table = self.config, self.width, WeightTable()
        assert config.head_dim and config.num_key_value_heads
        queries = config.num_attention_heads * config.head_dim
        keys, inner = config.num_key_value_heads * config.head_dim, config.intermediate_size
        qkv_bias, out_bias, mlp_bias = config.biases
        table.lookup("words", "embed_tokens", config.vocab_size, width)
        for n in range(config.num_hidden_layers):
            attention, mlp = f"layers.{n}.self_attn", f"layers.{n}.mlp"
            table.norm(f"{n}.attention_norm", f"layers.{n}.input_layernorm", width, bias=False)
            parts = [f"{attention}.{part}_proj" for part in "qkv"]
            table.linear(f"{n}.qkv", parts, (queries, keys, keys), width, qkv_bias)
            for part in ("query", "key") if config.model_type == "qwen3" else ():
                table.norm(
                    f"{n}.{part}_norm", f"{attention}.{part[0]}_norm", config.head_dim, False
                )
            table.linear(f"{n}.attention_out", [f"{attention}.o_proj"], width, queries, out_bias)
            table.norm(f"{n}.output_norm", f"layers.{n}.post_attention_layernorm", width, False)
            # Their `gate_proj` is the half that is activated.
            table.linear(f"{n}.expand", [f"{mlp}.gate_proj"], inner, width, mlp_bias)
            table.linear(f"{n}.gate", [f"{mlp}.up_proj"], inner, width, mlp_bias)
            table.linear(f"{n}.contract", [f"{mlp}.down_proj"], width, inner, mlp_bias)
        table.norm("final_norm", "norm", width, bias=False)
        if changes.lm_head and self.is_untied(find, "lm_head.weight", "embed_tokens.weight"):
            config.tie_word_embeddings = False
        if changes.lm_head and not config.tie_word_embeddings:
            table.lookup("head.output", "lm_head", config.vocab_size, width)
        return table

    def embed(self, tokens: Tokens, side: str) -> Tensor:
        return self.lookup("words", tokens.ids)

    def exported_as(self, head: str, peer: str) -> tuple[str, dict[str, Any]]:
        name = _CLASS_NAMES.get(self.config.model_type, self.config.model_type.title())
        if peer == "paddlenlp" or head not in ("", "lm"):
            raise NlpkitError(f"{name} is exported to transformers, to generate or to embed.")
        return "model." if head else "", {
            "architectures": [name + ("ForCausalLM" if head else "Model")]
        }
