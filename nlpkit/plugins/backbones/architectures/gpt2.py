"""GPT-2: a causal, pre-LN stack."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from nlpkit.core.backbone import Changes
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backbones.transformer import Config, Design, Find, Transformer
from nlpkit.plugins.backbones.weights import WeightTable


class Gpt2Config(Config):
    layer_counts = ("n_layer",)
    dropouts = ("resid_pdrop", "attn_pdrop", "embd_pdrop")
    token_ids = ("bos_token_id", "eos_token_id", "pad_token_id")

    n_embd: PositiveInt
    n_layer: PositiveInt
    n_head: PositiveInt
    n_inner: PositiveInt | None = None
    n_positions: PositiveInt = 1024
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    resid_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False


class Gpt2(Transformer):
    config_kind = Gpt2Config
    family = "decoder"
    prefix = "transformer"
    stores_transposed = True
    assumed: ClassVar[dict[str, Any]] = {"is_causal": True}
    config: Gpt2Config

    def make_design(self) -> Design:
        config = self.config
        return Design(
            config.n_embd,
            config.n_head,
            config.n_positions,
            config.activation_function,
            config.layer_norm_epsilon,
            config.resid_pdrop,
            config.attn_pdrop,
            pre_norm=True,
        )

    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        config, width, table = self.config, self.width, WeightTable()
        inner = config.n_inner or 4 * width
        table.lookup("words", "wte", config.vocab_size, width)
        table.lookup("positions", "wpe", config.n_positions, width)
        for n in range(config.n_layer):
            table.norm(f"{n}.attention_norm", f"h.{n}.ln_1", width)
            table.linear(f"{n}.qkv", [f"h.{n}.attn.c_attn"], 3 * width, width)
            table.linear(f"{n}.attention_out", [f"h.{n}.attn.c_proj"], width, width)
            table.norm(f"{n}.output_norm", f"h.{n}.ln_2", width)
            table.linear(f"{n}.expand", [f"h.{n}.mlp.c_fc"], inner, width)
            table.linear(f"{n}.contract", [f"h.{n}.mlp.c_proj"], width, inner)
        table.norm("final_norm", "ln_f", width)
        if changes.lm_head and self.is_untied(find, "lm_head.weight", "wte.weight"):
            config.tie_word_embeddings = False
        if changes.lm_head and not config.tie_word_embeddings:
            table.lookup("head.output", "lm_head", config.vocab_size, width)
        return table

    def embed(self, tokens: Tokens, side: str) -> Tensor:
        states = self.lookup("words", tokens.ids) + self.lookup("positions", tokens.positions)
        return self.backend.dropout(states, self.config.embd_pdrop)

    def exported_as(self, head: str, peer: str) -> tuple[str, dict[str, Any]]:
        if peer == "paddlenlp" or head not in ("", "lm"):
            raise NlpkitError("GPT-2 is exported to transformers, to generate or to embed.")
        body, name = ("transformer.", "GPT2LMHeadModel") if head else ("", "GPT2Model")
        return body, {"architectures": [name]}
