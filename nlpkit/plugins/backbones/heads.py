"""The names of a published classifier's or tagger's layers, for reading and for export."""

from itertools import product

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.tokens import Array

_WITH_POOLER = {"pool": "pooler.dense", "classifier": "classifier"}
_WITH_OWN_DENSE = {"pool": "classifier.dense", "classifier": "classifier.out_proj"}
CLASSIFIERS = {
    **dict.fromkeys(("bert", "ernie"), _WITH_POOLER),
    **dict.fromkeys(("roberta", "xlm-roberta", "electra"), _WITH_OWN_DENSE),
    "distilbert": {"pool": "pre_classifier", "classifier": "classifier"},
}
"""The layers of each `model_type`'s classifier."""


def head_names(model_type: str, head: str) -> dict[str, str]:
    """Taggers, and the classifiers of plugins' architectures, have BERT's names."""
    return _WITH_POOLER if head == "tag" else CLASSIFIERS.get(model_type, _WITH_POOLER)


def read_head(checkpoint: Checkpoint, pooler_only: bool) -> dict[str, Array]:
    """A later name wins, as PaddleNLP's RoBERTa keeps an unused pooler beside its own layer."""
    layers = [layer for names in CLASSIFIERS.values() for layer in names.items()]
    layers = [("pool", _WITH_POOLER["pool"])] if pooler_only else layers
    spellings = product(layers, ("", "bert.", "ernie."), ("weight", "bias"))
    return {
        f"{ours}.{part}": value.T if checkpoint.transposed else value
        for (ours, theirs), body, part in spellings
        if (value := checkpoint.weights.get(f"{body}{theirs}.{part}")) is not None
    }
