"""The post-LN Transformer encoder of BERT, ERNIE, RoBERTa, XLM-R and ELECTRA."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import PositiveInt

from nlpkit.core.backbone import Changes, Checkpoint, task_head
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array, Tokens
from nlpkit.plugins.backbones.heads import ENCODER_CLASS_ENDINGS
from nlpkit.plugins.backbones.transformer import Config, Design, Find, Transformer
from nlpkit.plugins.backbones.weights import Renames, Weight, WeightTable, renamed

# The language-model head: its transform, its norm, its output layer, and where its bias is kept.
_HEADS = {
    "bert": (
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions",
    ),
    "roberta": ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head"),
    "distilbert": ("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector"),
    "electra": (
        "generator_predictions.dense",
        "generator_predictions.LayerNorm",
        "generator_lm_head",
        "generator_lm_head",
    ),
}
_PADDLENLP = (
    (r"^encoder\.layer\.", "encoder.layers."),
    (r"attention\.self\.(.)\w+", r"self_attn.\1_proj"),
    (r"attention\.output\.dense", "self_attn.out_proj"),
    (r"attention\.output\.LayerNorm", "norm1"),
    (r"output\.LayerNorm", "norm2"),
    (r"intermediate\.dense", "linear1"),
    (r"output\.dense", "linear2"),
    (r"transform\.dense", "transform"),
    (r"(transform\.)?LayerNorm", "layer_norm"),
    (r"^cls\.predictions\.bias", "cls.predictions.decoder_bias"),
    (r"^generator_lm_head\.bias", "generator_lm_head_bias"),
)
_ERNIE_FOR_GENERATION = (
    (r"^embeddings\.word_embeddings", "word_emb"),
    (r"^embeddings\.position_embeddings", "pos_emb"),
    (r"^embeddings\.token_type_embeddings", "sent_emb"),
    (r"^embeddings\.LayerNorm", "ln"),
    (r"^encoder\.layer\.", "encoder_stack.block."),
    (r"attention\.self\.(.)\w+", r"attn.\1"),
    (r"attention\.output\.dense", "attn.o"),
    (r"attention\.output\.LayerNorm", "ln1"),
    (r"output\.LayerNorm", "ln2"),
    (r"intermediate\.dense", "ffn.i"),
    (r"output\.dense", "ffn.o"),
    (r"^cls\.predictions\.transform\.dense", "mlm"),
    (r"^cls\.predictions\.transform\.LayerNorm", "mlm_ln"),
    (r"^cls\.predictions\.bias", "mlm_bias"),
)
_CLASS_NAMES = {"xlm-roberta": "XLMRoberta", "distilbert": "DistilBert", "mpnet": "MPNet"}
_TASKS = "embeddings.task_type_embeddings"


class EncoderConfig(Config):
    layer_counts = ("num_hidden_layers",)
    dropouts = ("hidden_dropout_prob", "attention_probs_dropout_prob")

    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt = 3072
    embedding_size: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 512
    position_embedding_type: Literal["absolute"] = "absolute"
    type_vocab_size: PositiveInt = 2
    use_task_id: bool | None = None
    task_type_vocab_size: PositiveInt = 3
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = None

    @property
    def family(self) -> str:
        kin = {"ernie": "bert", "xlm-roberta": "roberta", "mpnet": "roberta"}
        return kin.get(self.model_type, self.model_type)

    @property
    def first_position(self) -> int:
        if self.family != "roberta":
            return 0
        return 2 if self.pad_token_id is None else self.pad_token_id + 1


class Encoder(Transformer):
    config_kind: ClassVar[type[Config]] = EncoderConfig
    prefix = "bert|roberta|ernie|electra"
    head_prefixes: ClassVar[tuple[str, ...]] = ("cls.", "lm_head.", "generator_", "classifier.")
    other_names: ClassVar[Sequence[Renames]] = (
        _PADDLENLP,
        _ERNIE_FOR_GENERATION,
        ((r"^(cls\.predictions|lm_head)\.bias", r"\1.decoder.bias"),),
        ((r"decoder\.weight", "decoder_weight"),),
    )
    assumed: ClassVar[dict[str, Any]] = {"is_decoder": False, "task_id": 0, "pool_act": "tanh"}
    own_names: ClassVar[Renames] = ()
    """How the names of the layers' weights differ from BERT's."""
    has_segments: ClassVar[bool] = True
    config: EncoderConfig

    @classmethod
    def upgrade_config(cls, config: dict[str, Any], path: Path, is_legacy: bool) -> dict[str, Any]:
        if not config["model_type"]:  # The original BERT and ERNIE configs name no type.
            if not config.keys() >= {"hidden_size", "num_hidden_layers", "num_attention_heads"}:
                raise NlpkitError(f'{path} needs a "model_type", such as "bert".')
            is_ernie = path.name.startswith("ernie") or "task_type_vocab_size" in config
            config["model_type"] = "ernie" if is_ernie else "bert"
        # The Chinese RoBERTas are BERT, and count positions from 0. Since 2.5.2, PaddleNLP counts
        # them as RoBERTa does, so a head that it trained and saved with a config.json needs that.
        is_chinese = config["model_type"] == "roberta" and path.with_name("vocab.txt").exists()
        if is_legacy and is_chinese and not (path.name == "config.json" and task_head(config)):
            config["model_type"] = "bert"
        if config.get("architectures") == ["ErnieForGeneration"]:
            config.setdefault("layer_norm_eps", 1e-5)
        return config

    @classmethod
    def published_config(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Many Chinese RoBERTas are BERT in all but `model_type`, and count positions from 0."""
        config = super().published_config(checkpoint)
        names = [*checkpoint.weights, *(config.get("architectures") or [])]
        is_bert = any(name.startswith(("bert.", "Bert")) for name in names)
        is_bert &= not any(name.startswith("roberta.") for name in names)
        is_mislabelled = is_bert and config["model_type"] == "roberta"
        return config | {"model_type": "bert"} if is_mislabelled else config

    def make_design(self) -> Design:
        config = self.config
        return Design(
            config.hidden_size,
            config.num_attention_heads,
            config.max_position_embeddings - config.first_position,
            config.hidden_act,
            config.layer_norm_eps,
            config.hidden_dropout_prob,
            config.attention_probs_dropout_prob,
            segment_count=config.type_vocab_size if self.has_segments else 1,
        )

    def weight_table(self, find: Find, changes: Changes) -> WeightTable:
        config, table = self.config, WeightTable()
        self._choose_task_embeddings(find, changes.tasks)
        width, inner = config.hidden_size, config.intermediate_size
        embedding = config.embedding_size or width
        for ours, theirs, count in (
            ("words", "word", config.vocab_size),
            ("positions", "position", config.max_position_embeddings),
            ("segments", "token_type", config.type_vocab_size * self.has_segments),
            ("tasks", "task_type", config.task_type_vocab_size if config.use_task_id else 0),
        ):
            if count:
                table.lookup(ours, f"embeddings.{theirs}_embeddings", count, embedding)
        table.norm("embedding_norm", "embeddings.LayerNorm", embedding)
        if embedding != width:
            table.linear("embedding_projection", ["embeddings_project"], width, embedding)
        for n in range(config.num_hidden_layers):
            layer = f"encoder.layer.{n}"
            qkv = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
            table.linear(f"{n}.qkv", qkv, width, width)
            table.linear(f"{n}.attention_out", [f"{layer}.attention.output.dense"], width, width)
            table.norm(f"{n}.attention_norm", f"{layer}.attention.output.LayerNorm", width)
            table.linear(f"{n}.expand", [f"{layer}.intermediate.dense"], inner, width)
            table.linear(f"{n}.contract", [f"{layer}.output.dense"], width, inner)
            table.norm(f"{n}.output_norm", f"{layer}.output.LayerNorm", width)
        for ours, weight in table.items():
            names = tuple(renamed(name, self.own_names) for name in weight.names)
            table[ours] = replace(weight, names=names)
        if changes.lm_head:
            transform, norm, output, bias_owner = _HEADS[config.family]
            table.linear("head.transform", [transform], embedding, width)
            table.norm("head.norm", norm, embedding)
            if self.is_untied(find, f"{output}.weight", table["words.weight"].names[0]):
                config.tie_word_embeddings = False
            if not config.tie_word_embeddings:
                table.lookup("head.output", output, config.vocab_size, embedding)
            # Where both are stored, the output layer's own is the one in use.
            owner = bias_owner if find(f"{output}.bias") is None else output
            table["head.output.bias"] = Weight((f"{owner}.bias",), (config.vocab_size,))
        return table

    def _choose_task_embeddings(self, find: Find, wanted: int) -> None:
        config = self.config
        if config.use_task_id is None:
            config.use_task_id = find(f"{_TASKS}.weight") is not None
        self._stored_tasks = config.task_type_vocab_size if config.use_task_id else 0
        if wanted > self._stored_tasks:
            config.use_task_id, config.task_type_vocab_size = True, wanted
            config.model_type = "ernie" if config.model_type == "bert" else config.model_type

    def optional_weights(self, find: Find, rng: np.random.Generator) -> dict[str, Array]:
        tasks = self.table.get("tasks.weight")
        if tasks and tasks.shape[0] > self._stored_tasks:
            # A new task starts as the first does, so that the model's outputs don't change.
            old = find(f"{_TASKS}.weight") if self._stored_tasks else None
            old = np.zeros((1, tasks.shape[1])) if old is None else old
            rows = np.arange(tasks.shape[0])
            return {"tasks.weight": old[rows * (rows < len(old))].astype(np.float32)}
        return {}

    def embed(self, tokens: Tokens, side: str) -> Tensor:
        config = self.config
        states = self.lookup("words", tokens.ids)
        if self.has_segments:
            states = states + self.lookup("segments", tokens.segments)
        first = config.first_position
        states = states + self.lookup(
            "positions", tokens.positions + first if first else tokens.positions
        )
        if config.use_task_id:
            states = states + self.lookup("tasks", tokens.tasks)
        states = self.backend.dropout(self.norm("embedding_norm", states), self.dropout)
        if "embedding_projection.weight" in self.weights:
            states = self.backend.float32(self.linear("embedding_projection", states))
        return states

    def logits(self, states: Tensor) -> Tensor:
        activation = self.activation if self.config.family in ("bert", "distilbert") else "gelu"
        states = self.norm("head.norm", self.linear("head.transform", states, activation))
        return super().logits(states)

    def exported_as(self, head: str, peer: str) -> tuple[str, dict[str, Any]]:
        config = self.config
        if peer == "paddlenlp" and config.family != "bert":
            raise NlpkitError("Of the encoders, PaddleNLP takes BERT and ERNIE from nlpkit.")
        if config.use_task_id and config.model_type != "ernie":
            raise NlpkitError(f"{config.model_type} has no task embeddings outside nlpkit.")
        name = _CLASS_NAMES.get(config.model_type, config.model_type.title())
        changed: dict[str, Any] = {"architectures": [name + ENCODER_CLASS_ENDINGS[head]]}
        if config.family == "electra":  # whose default isn't the hidden size
            changed["embedding_size"] = config.embedding_size or config.hidden_size
        return config.model_type.removeprefix("xlm-") + "." if head else "", changed

    def exported_weights(self, head: str, transposed: bool) -> dict[str, Array]:
        weights = super().exported_weights(head, transposed)
        if head == "lm":
            _, _, output, bias_owner = _HEADS[self.config.family]
            bias = weights[self.table["head.output.bias"].names[0]]
            weights[f"{output}.bias"] = weights[f"{bias_owner}.bias"] = bias
            weights.setdefault(f"{output}.weight", weights["embeddings.word_embeddings.weight"])
        return weights
