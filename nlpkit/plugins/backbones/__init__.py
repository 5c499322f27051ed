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
    register("pegasus", f"{__name__}.bart:Pegasus", "PEGASUS, and Randeng-Pegasus")
    register("bart", f"{__name__}.bart:Bart", "BART, with its own vocabulary or BERT's")
    register("t5", f"{__name__}.t5:T5", "T5 1.0 and 1.1, and Flan-T5")
    register("mt5", f"{__name__}.t5:T5", "mT5")
    register("gpt2", f"{__name__}.gpt2:Gpt2", "GPT-2")
