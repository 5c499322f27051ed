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
    register("distilbert", f"{__name__}.encoder_variants:DistilBert", "DistilBERT")
    register("mpnet", f"{__name__}.encoder_variants:Mpnet", "MPNet")
    register("modernbert", f"{__name__}.modernbert:ModernBert", "ModernBERT")
    register("pegasus", f"{__name__}.bart:Pegasus", "PEGASUS, and Randeng-Pegasus")
    register("bart", f"{__name__}.bart:Bart", "BART, with its own vocabulary or BERT's")
    register("t5", f"{__name__}.t5:T5", "T5 1.0 and 1.1, and Flan-T5")
    register("mt5", f"{__name__}.t5:T5", "mT5")
    register("gpt2", f"{__name__}.gpt2:Gpt2", "GPT-2")
    llama = f"{__name__}.llama:Llama"
    register("llama", llama, "Llama 2 and 3, and models of their shape such as SmolLM2")
    register("qwen2", llama, "Qwen2 and Qwen2.5")
    register("qwen3", llama, "Qwen3, and Qwen3-Embedding")
    register("ernie4_5", llama, "ERNIE 4.5's dense models")
