"""The heads of Hugging Face's and PaddleNLP's classifiers and taggers, read and written."""

from typing import Any

import numpy as np

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Export, Task, TaskState
from nlpkit.plugins.tasks.classify.cross_encoders import CONFIG_KEYS

# A later entry wins: PaddleNLP's RoBERTa keeps an unused pooler beside its classifier's own.
_OUR_NAMES = {
    "pooler.dense": "pool",
    "classifier.dense": "pool",
    "pre_classifier": "pool",
    "classifier.out_proj": "classifier",
    "classifier": "classifier",
}
_WITH_POOLER = ("bert", "ernie")
_WITH_KNOWN_HEADS = (*_WITH_POOLER, "roberta", "xlm-roberta", "electra", "distilbert")


def published_head(checkpoint: Checkpoint, architecture: str, **facts: Any) -> TaskState:
    """Trained if the checkpoint is of this kind. Otherwise only its pooler is of use."""
    config = checkpoint.config
    trained = any(name.endswith(architecture) for name in config.get("architectures") or [])
    if config["model_type"] not in _WITH_KNOWN_HEADS:
        trained = trained and architecture == "ForTokenClassification"
    weights = {}
    for theirs, ours in _OUR_NAMES.items() if trained else [("pooler.dense", "pool")]:
        for prefix in ("", "bert.", "ernie."):
            for part in ("weight", "bias"):
                if (value := checkpoint.weights.get(f"{prefix}{theirs}.{part}")) is not None:
                    weights[f"{ours}.{part}"] = value.T if checkpoint.paddle else value
    if not trained or "classifier.bias" not in weights:
        return TaskState(weights, facts)
    names = config.get("id2label") or {}
    labels = [names.get(str(n), f"LABEL_{n}") for n in range(len(weights["classifier.bias"]))]
    return TaskState(weights, {"labels": labels, **facts}, trained=True)


def exported_head(task: Task, head: str, peer: str) -> Export:
    if peer == "sentence-transformers":
        raise NlpkitError("A classifier or tagger is exported --to transformers or paddlenlp.")
    body = task.backbone.export(head, paddle=peer == "paddlenlp")
    kind = body.config["model_type"]
    names = {"pool": "classifier.dense", "classifier": "classifier.out_proj"}
    if head == "tag" or kind in _WITH_POOLER:
        names = {"pool": f"{kind}.pooler.dense", "classifier": "classifier"}
    weights = dict(body.weights)
    for name, value in task.state().weights.items():
        layer, part = name.split(".")
        weights[f"{names[layer]}.{part}"] = np.ascontiguousarray(value.T) if body.paddle else value
    labels = task.facts["labels"]
    config = body.config | {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: n for n, label in enumerate(labels)},
        "problem_type": task.facts.get("problem"),
    }
    # What the backbone's config said of its own head may no longer hold.
    config = {k: value for k, value in config.items() if k not in ("num_labels", *CONFIG_KEYS)}
    if activation := task.facts.get("activation_fn"):
        config["sentence_transformers"] = {"activation_fn": activation}
    return Export(Checkpoint(config, weights, body.paddle))
