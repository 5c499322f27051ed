"""The names of a published classifier's or tagger's layers, for reading and for export."""

from itertools import product
from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.tokens import Array

_WITH_POOLER = {"pool": "pooler.dense", "classifier": "classifier"}
_WITH_OWN_DENSE = {"pool": "classifier.dense", "classifier": "classifier.out_proj"}
ENCODER_CLASS_ENDINGS = {
    "": "Model",
    "lm": "ForMaskedLM",
    "classify": "ForSequenceClassification",
    "tag": "ForTokenClassification",
}
_PRETRAINED = ("pooler.dense", "head.dense", "head.norm")
CLASSIFIERS = {
    **dict.fromkeys(("bert", "ernie"), _WITH_POOLER),
    **dict.fromkeys(("roberta", "xlm-roberta", "electra", "mpnet"), _WITH_OWN_DENSE),
    "distilbert": {"pool": "pre_classifier", "classifier": "classifier"},
    "modernbert": {"pool": "head.dense", "pool_norm": "head.norm", "classifier": "classifier"},
}
"""The layers of each `model_type`'s classifier."""


def head_names(model_type: str, head: str) -> dict[str, str]:
    """Most taggers, and the classifiers of plugins' architectures, have BERT's names."""
    names = CLASSIFIERS.get(model_type, _WITH_POOLER)
    return _WITH_POOLER if head == "tag" and "pool_norm" not in names else names


def head_facts(config: dict[str, Any]) -> dict[str, Any]:
    """How a head differs from BERT's. ModernBERT's has a norm, in a tagger too."""
    if config["model_type"] != "modernbert":
        return {}
    return {
        "activation": config.get("classifier_activation", "gelu"),
        "summary": config.get("classifier_pooling", "cls"),
        "pool_norm": {"eps": config.get("norm_eps", 1e-5), "bias": config.get("norm_bias", False)},
    }


def read_head(checkpoint: Checkpoint, pooler_only: bool) -> dict[str, Array]:
    """A later name wins, as PaddleNLP's RoBERTa keeps an unused pooler beside its own layer."""
    layers = [layer for names in CLASSIFIERS.values() for layer in names.items()]
    if pooler_only:
        layers = [layer for layer in layers if layer[1] in _PRETRAINED]
    spellings = product(layers, ("", "bert.", "ernie."), ("weight", "bias"))
    return {
        f"{ours}.{part}": value.T if checkpoint.transposed else value
        for (ours, theirs), body, part in spellings
        if (value := checkpoint.weights.get(f"{body}{theirs}.{part}")) is not None
    }
