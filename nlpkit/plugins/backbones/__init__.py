"""Backbones, by the `model_type` in a checkpoint's config.json."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_backbones(register: Register) -> None:
    encoder = f"{__name__}.encoder:Encoder"
    register("bert", encoder, "BERT, and the Chinese RoBERTa-wwm and RBT models")
    register("ernie", encoder, "ERNIE 1.0, and 2.0 and 3.0 with task embeddings")
    register("roberta", encoder, "RoBERTa")
    register("xlm-roberta", encoder, "XLM-R")
    register("electra", encoder, "ELECTRA")
