"""The heads of Hugging Face's classifiers and taggers."""

from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.task import TaskState

_OUR_NAMES = {
    "pooler.dense": "pool",
    "classifier.dense": "pool",
    "classifier.out_proj": "classifier",
    "classifier": "classifier",
}


def published_head(checkpoint: Checkpoint, architecture: str, **facts: Any) -> TaskState:
    """Trained if the checkpoint is of this kind. Otherwise only its pooler is of use."""
    config = checkpoint.config
    trained = any(name.endswith(architecture) for name in config.get("architectures") or [])
    weights = {}
    for name, value in checkpoint.weights.items():
        layer, _, part = name.removeprefix("bert.").removeprefix("ernie.").rpartition(".")
        if layer in _OUR_NAMES and (trained or layer == "pooler.dense"):
            weights[f"{_OUR_NAMES[layer]}.{part}"] = value
    if not trained or "classifier.bias" not in weights:
        return TaskState(weights, facts)
    names = config.get("id2label") or {}
    labels = [names.get(str(n), f"LABEL_{n}") for n in range(len(weights["classifier.bias"]))]
    return TaskState(weights, {"labels": labels, **facts}, trained=True)
