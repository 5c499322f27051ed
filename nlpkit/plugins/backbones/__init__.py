"""Backbones, by the `model_type` in a checkpoint's config.json."""

from nlpkit.core.hooks import Register, hookimpl

_FOLDER = f"{__name__}.architectures"


@hookimpl
def register_backbones(register: Register) -> None:
    encoder = f"{_FOLDER}.encoder:Encoder"
    register("bert", encoder, "BERT, and the Chinese RoBERTa-wwm and RBT models")
    register("ernie", encoder, "ERNIE 1.0, and 2.0 and 3.0 with task embeddings")
    register("roberta", encoder, "RoBERTa")
    register("xlm-roberta", encoder, "XLM-R")
    register("electra", encoder, "ELECTRA")
    register("distilbert", f"{_FOLDER}.encoder_variants:DistilBert", "DistilBERT")
    register("mpnet", f"{_FOLDER}.encoder_variants:Mpnet", "MPNet")
    register("modernbert", f"{_FOLDER}.modernbert:ModernBert", "ModernBERT")
    register("pegasus", f"{_FOLDER}.bart:Pegasus", "PEGASUS, and Randeng-Pegasus")
    register("bart", f"{_FOLDER}.bart:Bart", "BART, with its own vocabulary or BERT's")
    register("t5", f"{_FOLDER}.t5:T5", "T5 1.0 and 1.1, and Flan-T5")
    register("mt5", f"{_FOLDER}.t5:T5", "mT5")
    register("gpt2", f"{_FOLDER}.gpt2:Gpt2", "GPT-2")
    llama = f"{_FOLDER}.llama:Llama"
    register("llama", llama, "Llama 2 and 3, and models of their shape such as SmolLM2")
    register("qwen2", llama, "Qwen2 and Qwen2.5")
    register("qwen3", llama, "Qwen3, and Qwen3-Embedding")
    register("ernie4_5", llama, "ERNIE 4.5's dense models")
