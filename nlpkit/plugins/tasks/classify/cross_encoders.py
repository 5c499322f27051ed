"""How a published classifier reads its input and scores it, as sentence-transformers saves it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.helpers.model_files import optional_json
from nlpkit.plugins.tasks.sentences.folder import length_limit

CONFIG_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")

SCORE_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
    "Tanh": np.tanh,
    "ReLU": lambda logits: np.maximum(logits, 0),
}
"""By the names of torch's modules."""


def reading_facts(config: dict[str, Any], folder: Path, labels: Sequence[str]) -> dict[str, Any]:
    saved = optional_json(folder / "config_sentence_transformers.json")
    is_marked = saved.get("model_type") == "CrossEncoder" or any(k in config for k in CONFIG_KEYS)
    # Rerankers and inference models that were saved without those marks read pairs too.
    pairs = is_marked or len(labels) == 1 or "entailment" in map(str.lower, labels)
    facts = {"pairs": pairs, "max_length": length_limit(folder)}
    if not is_marked:
        return facts
    if (saved.get("prompts") or {}).get(saved.get("default_prompt_name")):
        raise NlpkitError(
            f"{folder} is a cross-encoder with a default prompt, which nlpkit doesn't implement. "
            "Run it with sentence-transformers."
        )
    activation = (
        saved.get("activation_fn")
        or (config.get(CONFIG_KEYS[0]) or {}).get("activation_fn")
        or config.get(CONFIG_KEYS[1])
        or ("torch.nn.Sigmoid" if len(labels) == 1 else "torch.nn.Identity")
    )
    return facts | {"activation_fn": activation}


def score_function(facts: dict[str, Any]) -> str:
    """The key of SCORE_FUNCTIONS that turns this classifier's logits into its scores."""
    if path := facts.get("activation_fn"):
        name = str(path).rpartition(".")[2]
        if not path.startswith("torch.") or name not in SCORE_FUNCTIONS:
            raise NlpkitError(
                f"The cross-encoder's activation is {path}. nlpkit implements only torch's "
                f"{', '.join(SCORE_FUNCTIONS)}. Run it with sentence-transformers."
            )
        return name
    if facts["problem"] == "regression":
        return "Identity"
    is_binary = len(facts["labels"]) == 1 or facts["problem"] == "multi_label_classification"
    return "Sigmoid" if is_binary else "Softmax"
