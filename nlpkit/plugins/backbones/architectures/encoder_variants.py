"""DistilBERT and MPNet: BERT's stack with no segments, under other names."""

from functools import partial
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from nlpkit.core.backbone import Changes
from nlpkit.core.backend import Heads
from nlpkit.plugins.backbones.architectures.encoder import Encoder, EncoderConfig
from nlpkit.plugins.backbones.positions import relative_buckets
from nlpkit.plugins.backbones.transformer import Find
from nlpkit.plugins.backbones.weights import WeightTable


class DistilBertConfig(EncoderConfig):
    hidden_size: PositiveInt = Field(alias="dim")
    num_hidden_layers: PositiveInt = Field(alias="n_layers")
    num_attention_heads: PositiveInt = Field(alias="n_heads")
    intermediate_size: PositiveInt = Field(3072, alias="hidden_dim")
    hidden_act: str = Field("gelu", alias="activation")
    hidden_dropout_prob: float = Field(0.1, alias="dropout")
    attention_probs_dropout_prob: float = Field(0.1, alias="attention_dropout")
    type_vocab_size: NonNegativeInt = 0


class DistilBert(Encoder):
    config_kind = DistilBertConfig
    prefix = "distilbert"
    head_prefixes = ("vocab_", "pre_classifier.", "classifier.")
    other_names = ()
    has_segments = False
    own_names = (
        (r"^encoder\.layer", "transformer.layer"),
        (r"self\.(.)\w+", r"\1_lin"),
        (r"attention\.output\.dense", "attention.out_lin"),
        (r"attention\.output\.LayerNorm", "sa_layer_norm"),
        (r"output\.LayerNorm", "output_layer_norm"),
        (r"intermediate\.dense", "ffn.lin1"),
        (r"output\.dense", "ffn.lin2"),
    )


class MpnetConfig(EncoderConfig):
    relative_attention_num_buckets: Literal[32] = 32
    pad_token_id: int | None = 1
    type_vocab_size: NonNegativeInt = 0

    @property
    def first_position(self) -> int:
        return 2


class Mpnet(Encoder):
    """Song et al., 2020. It has T5's relative bias as well as absolute positions."""

    config_kind = MpnetConfig
    prefix = "mpnet"
    other_names = Encoder.other_names[2:]
    has_segments = False
    own_names = (
        (r"attention\.self\.(.)\w+", r"attention.attn.\1"),
        (r"attention\.output\.dense", "attention.attn.o"),
        (r"attention\.output\.LayerNorm", "attention.LayerNorm"),
    )

    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        table = super().weight_table(find, changes)
        table.lookup("position_bias", "encoder.relative_attention_bias", 32, self.design.heads)
        return table

    def heads(self, side: str) -> Heads:
        plain, bias = super().heads(side), self.weights["position_bias.weight"]
        bucket = partial(relative_buckets, buckets=32, farthest=128, both_ways=True)
        return Heads(plain.count, plain.scale, bias, bucket)
