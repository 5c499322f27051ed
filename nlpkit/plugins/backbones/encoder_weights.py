"""An encoder's config, and its weights' names and shapes in Hugging Face checkpoints."""

import logging
import re
from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array

logger = logging.getLogger(__name__)

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
VOCABULARY_WEIGHTS = ("words.weight", "head.output.weight", "head.output.bias")

# The language-model head: its transform, its norm, its output layer, and where its bias is kept.
_HEADS = {
    "bert": (
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions",
    ),
    "roberta": ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head"),
    "electra": (
        "generator_predictions.dense",
        "generator_predictions.LayerNorm",
        "generator_lm_head",
        "generator_lm_head",
    ),
}


class EncoderConfig(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt = 3072
    embedding_size: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 512
    position_embedding_type: Literal["absolute"] = "absolute"
    type_vocab_size: PositiveInt = 2
    use_task_id: bool = False
    task_type_vocab_size: PositiveInt = 3
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = None
    tie_word_embeddings: bool = True

    @property
    def family(self) -> str:
        return {"ernie": "bert", "xlm-roberta": "roberta"}.get(self.model_type, self.model_type)

    @property
    def first_position(self) -> int:
        if self.family != "roberta":
            return 0
        return 2 if self.pad_token_id is None else self.pad_token_id + 1


def weight_table(config: EncoderConfig) -> dict[str, tuple[list[str], tuple[int, ...]]]:
    """Our name → the checkpoint's tensors that are stacked to make it, and the shape of each."""
    table: dict[str, tuple[list[str], tuple[int, ...]]] = {}

    def add(ours: str, theirs: list[str], *shape: int, bias: bool = True) -> None:
        table[f"{ours}.weight"] = [f"{name}.weight" for name in theirs], shape
        if bias:
            table[f"{ours}.bias"] = [f"{name}.bias" for name in theirs], shape[:1]

    width, inner = config.hidden_size, config.intermediate_size
    embedding = config.embedding_size or width
    for ours, theirs, count in (
        ("words", "word", config.vocab_size),
        ("positions", "position", config.max_position_embeddings),
        ("segments", "token_type", config.type_vocab_size),
        ("tasks", "task_type", config.task_type_vocab_size * config.use_task_id),
    ):
        if count:
            add(ours, [f"embeddings.{theirs}_embeddings"], count, embedding, bias=False)
    add("embedding_norm", ["embeddings.LayerNorm"], embedding)
    if embedding != width:
        add("embedding_projection", ["embeddings_project"], width, embedding)
    for n in range(config.num_hidden_layers):
        layer = f"encoder.layer.{n}"
        qkv = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
        add(f"{n}.qkv", qkv, width, width)
        add(f"{n}.attention_out", [f"{layer}.attention.output.dense"], width, width)
        add(f"{n}.attention_norm", [f"{layer}.attention.output.LayerNorm"], width)
        add(f"{n}.expand", [f"{layer}.intermediate.dense"], inner, width)
        add(f"{n}.contract", [f"{layer}.output.dense"], width, inner)
        add(f"{n}.output_norm", [f"{layer}.output.LayerNorm"], width)
    transform, norm, output, bias_owner = _HEADS[config.family]
    add("head.transform", [transform], embedding, width)
    add("head.norm", [norm], embedding)
    if not config.tie_word_embeddings:
        add("head.output", [output], config.vocab_size, embedding, bias=False)
    table["head.output.bias"] = [f"{bias_owner}.bias"], (config.vocab_size,)
    return table


def read_weights(
    config: EncoderConfig, stored: Mapping[str, Array], lm_head: bool
) -> dict[str, Array]:
    """Weights under our names. Only a wholly absent language-model head may be made afresh."""
    found = {_plain_name(name): value for name, value in stored.items()}
    _, _, output, bias_owner = _HEADS[config.family]
    if f"{output}.bias" in found:
        found[f"{bias_owner}.bias"] = found[f"{output}.bias"]
    table = weight_table(config)
    head = {ours: entry for ours, entry in table.items() if ours.startswith("head.")}
    if not lm_head:
        table = {ours: entry for ours, entry in table.items() if ours not in head}
    elif not any(names[0] in found for names, _ in head.values()):
        logger.info("The backbone has no language-model head, so a new one is trained.")
        found |= {names[0]: _fresh(ours, shape) for ours, (names, shape) in head.items()}

    shapes = {name: shape for names, shape in table.values() for name in names}
    faults = [
        f"{name} is {list(found[name].shape)}, not {list(shape)}"
        if name in found
        else f"{name} is missing"
        for name, shape in shapes.items()
        if name not in found or found[name].shape != shape
    ]
    if faults:
        more = f"; and {len(faults) - 6} more" if len(faults) > 6 else ""
        raise NlpkitError(
            f"The weights don't match config.json: {'; '.join(faults[:6])}{more}. "
            "Check that both come from the same model."
        )
    return {
        ours: np.concatenate([found[name] for name in names], dtype=np.float32)
        for ours, (names, _) in table.items()
    }


def write_weights(config: EncoderConfig, weights: Mapping[str, Array]) -> dict[str, Array]:
    return {
        name: part
        for ours, (names, _) in weight_table(config).items()
        if ours in weights
        for name, part in zip(names, np.split(weights[ours], len(names)), strict=True)
    }


def _plain_name(name: str) -> str:
    name = re.sub(r"^(bert|roberta|ernie|electra)\.", "", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def _fresh(name: str, shape: tuple[int, ...]) -> Array:
    if len(shape) == 2:
        return np.random.default_rng(0).normal(0, 0.02, shape).astype(np.float32)
    return np.full(shape, name.endswith("norm.weight"), dtype=np.float32)
