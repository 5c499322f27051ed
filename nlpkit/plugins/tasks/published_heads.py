"""The heads of classifiers and taggers, in the shapes that published ones have."""

from dataclasses import replace
from typing import Any

import numpy as np

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.backend import Tensor
from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Export, Task, TaskState
from nlpkit.core.tokens import Array
from nlpkit.plugins.backbones.heads import CLASSIFIERS, head_facts, read_head
from nlpkit.plugins.tasks.classify.cross_encoders import CONFIG_KEYS
from nlpkit.plugins.tasks.encoding import EncodingTask


def published_head(checkpoint: Checkpoint, architecture: str, **facts: Any) -> TaskState:
    """The state is trained if the checkpoint is of this kind. Otherwise it has only the pooler."""
    config = checkpoint.config
    trained = any(name.endswith(architecture) for name in config.get("architectures") or [])
    if config["model_type"] not in CLASSIFIERS:
        trained = trained and architecture == "ForTokenClassification"
    weights = read_head(checkpoint, pooler_only=not trained)
    if (facts := facts | head_facts(config)).get("pool_norm") and "pool.weight" in weights:
        weights.setdefault("pool.bias", np.zeros(len(weights["pool.weight"]), np.float32))
    if not trained or "classifier.bias" not in weights:
        return TaskState(weights, facts)
    names = config.get("id2label") or {}
    labels = [names.get(str(n), f"LABEL_{n}") for n in range(len(weights["classifier.bias"]))]
    return TaskState(weights, {"labels": labels, **facts}, trained=True)


def exported_head(
    task: Task, head: str, peer: str, notes: dict[str, Any], weights: dict[str, Array] | None = None
) -> Export:
    """`notes` go into the config, for nlpkit to read back. `weights` stand in for the task's."""
    if peer == "sentence-transformers":
        raise NlpkitError("A classifier or tagger is exported --to transformers or paddlenlp.")
    body = task.backbone.export(head, peer, weights or task.state().weights)
    if head_facts(body.config).keys() - task.facts.keys():
        raise NlpkitError(f"This head was trained from scratch, and isn't the one that {peer} has.")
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
    return Export(replace(body, config=config | notes))


def add_pool_layer(task: EncodingTask) -> None:
    """The layer between the backbone's states and the classifier."""
    task.add_linear("pool", width := task.backbone.width, width)
    if norm := task.facts.get("pool_norm"):
        task.add_parameter("pool_norm.weight", np.ones(width))
        if norm["bias"]:
            task.add_parameter("pool_norm.bias", np.zeros(width))


def pool_layer(task: EncodingTask, states: Tensor) -> Tensor:
    states = task.linear("pool", states, task.facts.get("activation", "tanh"))
    if not (norm := task.facts.get("pool_norm")):
        return states
    ops, weight = task.backend, task.parameters["pool_norm.weight"]
    if not norm["bias"]:
        zeros = ops.arrays.constant(np.zeros(task.backbone.width, np.float32))
        return ops.layer_norm(states, weight, ops.arrays.tensor(zeros), norm["eps"])
    return ops.layer_norm(states, weight, task.parameters["pool_norm.bias"], norm["eps"])
