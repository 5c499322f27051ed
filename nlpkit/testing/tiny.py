"""Tiny random models, in folders that nlpkit loads as it does published ones."""

import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.backbone import Changes, Checkpoint
from nlpkit.core.registry import registry
from nlpkit.engine.models.checkpoints import write_checkpoint
from nlpkit.testing.expecting import backend_names, exact_backend

_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 258,
}
_BART = {
    "d_model": 32,
    "max_position_embeddings": 256,
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
    "decoder_start_token_id": 0,
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_LLAMA = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}

TINY_CONFIGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("bert", "ernie", "roberta", "xlm-roberta", "electra", "mpnet"), _ENCODER),
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "modernbert": _ENCODER | {"local_attention": 8},
    **dict.fromkeys(("pegasus", "bart"), _BART),
    "t5": _T5,
    "mt5": _T5 | {"tie_word_embeddings": False},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    **dict.fromkeys(("qwen3", "qwen2", "llama", "ernie4_5"), _LLAMA),
}
"""Sizes for each built-in `model_type`."""


def tiny_model(
    folder: str | Path, model_type: str = "bert", texts: Iterable[str] = (), **config: Any
) -> Path:
    """Its WordPiece vocabulary has ASCII and the characters of `texts`."""
    folder = Path(folder)
    letters = string.ascii_lowercase + string.digits
    characters = {c for text in texts for c in text.lower() if c.isprintable() and c.strip()}
    vocabulary = [
        *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        *sorted({*letters, *string.punctuation, *characters}),
        *(f"##{letter}" for letter in letters),
    ]
    sizes = TINY_CONFIGS.get(model_type, {}) | config
    config = {**sizes, "model_type": model_type, "vocab_size": len(vocabulary)}
    kind, backend = registry().load("backbone", model_type), exact_backend(backend_names()[0])
    made = kind(Checkpoint(config, {}), backend, Changes(random_seed=0)).checkpoint()
    # Livelier than a usual start, so that every token in sight changes the output.
    rng = np.random.default_rng(0)
    weights = {
        name: (value + rng.normal(0, 0.08, value.shape)).astype(np.float32)
        for name, value in made.weights.items()
    }
    write_checkpoint(Checkpoint(made.config, weights), folder)
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in vocabulary), "utf-8")
    return folder
