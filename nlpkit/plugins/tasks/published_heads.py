"""The labels and heads of published classifiers and taggers, read and exported."""

from dataclasses import replace
from typing import Any

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Export, Task, TaskState
from nlpkit.plugins.backbones.heads import CLASSIFIERS, read_head
from nlpkit.plugins.tasks.classify.cross_encoders import CONFIG_KEYS


def published_head(checkpoint: Checkpoint, architecture: str, **facts: Any) -> TaskState:
    """The state is trained if the checkpoint is of this kind. Otherwise it has only the pooler."""
    config = checkpoint.config
    trained = any(name.endswith(architecture) for name in config.get("architectures") or [])
    if config["model_type"] not in CLASSIFIERS:
        trained = trained and architecture == "ForTokenClassification"
    weights = read_head(checkpoint, pooler_only=not trained)
    if not trained or "classifier.bias" not in weights:
        return TaskState(weights, facts)
    names = config.get("id2label") or {}
    labels = [names.get(str(n), f"LABEL_{n}") for n in range(len(weights["classifier.bias"]))]
    return TaskState(weights, {"labels": labels, **facts}, trained=True)


def exported_head(task: Task, head: str, peer: str) -> Export:
    if peer == "sentence-transformers":
        raise NlpkitError("A classifier or tagger is exported --to transformers or paddlenlp.")
    body = task.backbone.export(head, peer, task.state().weights)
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
    return Export(replace(body, config=config))
