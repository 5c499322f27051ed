"""Put a LoRA adapter on its base's checkpoint: a run's own, or one that peft saved."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.backbone import Backbone, Checkpoint, Weights
from nlpkit.core.errors import NlpkitError
from nlpkit.engine.models.checkpoints import ADAPTER_CONFIG, read_weights, weight_files
from nlpkit.helpers.changed_weights import (
    DOWN,
    NEW_ROWS,
    SCALE,
    SOURCES,
    UP,
    LowRankSum,
    NewVocabulary,
)
from nlpkit.helpers.mapped import are_equal
from nlpkit.helpers.model_files import read_json

BASE_CONFIG = "base/config.json"
"""In an exported adapter: the config to load its base with, which has its labels and layers."""
_PEFT_PREFIX = "base_model.model."
# peft's other settings choose what is adapted or how it trains, which the weights then show.
_NOT_RUN = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "alora_invocation_tokens"),
    *("layer_replication", "target_parameters", "trainable_token_indices", "megatron_config"),
    *("arrow_config", "velora_config", "monteclora_config", "kasa_config"),
)
# The other ways to start take the adapter's first value out of the base's weights.
_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TASK_TYPES = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
}
_WORDS = re.compile(r"(embed_tokens|wte|word_embeddings|tok_embeddings|shared)\.weight$")


def with_adapter(base: Checkpoint, adapter: Checkpoint, kind: type[Backbone]) -> Checkpoint:
    """The merged model. No large matrix is read until it is needed."""
    weights: dict[str, Any] = dict(base.weights)
    own = dict(adapter.weights)
    scale, sources = np.float32(own.pop(SCALE, [1])[0]), own.pop(SOURCES, None)
    names = {kind.bare_name(name): name for name in weights}
    flips = base.transposed or getattr(kind, "stores_transposed", False)

    def stored(name: str) -> str:
        if (found := names.get(kind.bare_name(name))) is None:
            raise NlpkitError(f"The adapter changes {name}, which its base doesn't have.")
        return found

    for name, value in own.items():
        if not name.endswith((DOWN, UP, NEW_ROWS)):
            weights[names.get(kind.bare_name(name), name)] = value
    for name, value in own.items():
        if name.endswith(DOWN):
            layer = name.removesuffix(DOWN)
            up, down = own[layer + UP].astype(np.float32) * scale, value.astype(np.float32)
            up, down = (down.T, up.T) if flips and "lm_head" not in layer else (up, down)
            matrix = weights[target := stored(f"{layer}.weight")]
            if matrix.shape != (len(up), down.shape[1]) or up.shape[1] != len(down):
                raise NlpkitError(f"The adapter's {layer} doesn't fit its base's.")
            weights[target] = LowRankSum(matrix, up, down)
        elif name.endswith(NEW_ROWS):
            assert sources is not None
            table = weights[stored(name.removesuffix(NEW_ROWS))]
            flipped = table.shape[1] != value.shape[1]  # Paddle's T5 keeps its output layer so.
            new = NewVocabulary(table.T if flipped else table, sources, value)
            # A checkpoint may hold one table under several names.
            tied = [
                k for k, v in weights.items() if isinstance(v, type(table)) and are_equal(v, table)
            ]
            weights |= dict.fromkeys(tied, new.T if flipped else new)
    return Checkpoint(adapter.config, weights, base.transposed)


def peft_settings(folder: Path) -> dict[str, Any]:
    """Read adapter_config.json, and refuse what nlpkit doesn't run."""
    path = folder / ADAPTER_CONFIG
    settings = read_json(path)
    if not isinstance(settings, dict) or not isinstance(settings.get("r", 8), int):
        raise NlpkitError(f"{path} doesn't describe an adapter.")
    refused = {key: settings[key] for key in _NOT_RUN if settings.get(key)}
    if settings.get("peft_type") != "LORA":
        refused = {"peft_type": settings.get("peft_type")}
    elif settings.get("init_lora_weights", True) not in _STARTS:
        refused["init_lora_weights"] = settings["init_lora_weights"]
    for key, value in refused.items():
        raise _not_run(folder, f"{key} = {value!r}")
    return settings


def _not_run(folder: Path, what: str) -> NlpkitError:
    return NlpkitError(
        f"The adapter in {folder} has {what}, and nlpkit runs plain LoRA on linear layers. Merge "
        "it with peft's merge_and_unload, and give the folder that the result is saved in."
    )


def read_peft(folder: Path, base: Checkpoint) -> Checkpoint:
    """A peft adapter, in the form of a run's."""
    settings, weights = peft_settings(folder), Weights()
    for name, value in read_weights(weight_files(folder)[0]).items():
        weights[name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", ".")] = value
    for name, value in weights.items():
        layer = name.removesuffix(UP).removesuffix(DOWN)
        if "lora_" in layer or (layer != name and not weights.keys() >= {layer + DOWN, layer + UP}):
            raise _not_run(folder, f"the weight {name}")
        if name.endswith(UP):
            rank = _patterned(settings.get("rank_pattern"), layer, settings.get("r", 8))
            alpha = _patterned(settings.get("alpha_pattern"), layer, settings.get("lora_alpha", 8))
            if value.shape[1:] != (rank,):
                raise NlpkitError(f"The adapter's {layer} doesn't have the rank in its config.")
            factor = alpha / (rank**0.5 if settings.get("use_rslora") else rank)
            weights[name] = value.astype(np.float32) * np.float32(factor)
    config = dict(read_json(own) if (own := folder / BASE_CONFIG).exists() else base.config)
    if words := next(filter(_WORDS.search, weights), None):
        config["vocab_size"] = len(weights[words])
        is_copy = words.split(".")[-2] in (settings.get("modules_to_save") or ())
        outputs = [name for name in (*weights, *base.weights) if name.endswith("lm_head.weight")]
        if is_copy and not outputs and not settings.get("ensure_weight_tying"):
            # peft trained a copy of the embeddings, and the output layer kept the original.
            weights["lm_head.weight"] = base.weights[next(filter(_WORDS.search, base.weights))]
    endings = (ending for ending, own in _TASK_TYPES.items() if own == settings.get("task_type"))
    if (ending := next(endings, "")).endswith("Classification"):
        stem = re.split("For|Model", (config.get("architectures") or [""])[0])[0]
        config["architectures"] = [stem + ending]
    return Checkpoint(config, weights)


def _patterned(patterns: Mapping[str, float] | None, layer: str, default: float) -> float:
    try:
        found = (v for key, v in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", layer))
        return next(found, default)
    except re.error as error:
        raise NlpkitError(f"The adapter's pattern {error.pattern!r} can't be read.") from error


def as_peft(
    adapter: Checkpoint, merged: Checkpoint, exported: Checkpoint, bare: Callable[[str], str]
) -> tuple[dict[str, Any], Weights]:
    """peft's settings and weights for a run's adapter.

    `exported` has the task's head, and under the peer's name for each other weight an empty array.
    """
    theirs = {bare(name): name for name in exported.weights}
    weights = {name: value for name, value in exported.weights.items() if value.size}
    heads = sorted({name.rpartition(".")[0] for name in weights if "classifier" in name})
    layers, rank = [], 0
    for name, value in adapter.weights.items():
        if name.endswith(DOWN):
            layer = name.removesuffix(DOWN)
            layers.append(theirs[bare(f"{layer}.weight")].removesuffix(".weight"))
            weights |= {layers[-1] + DOWN: value, layers[-1] + UP: adapter.weights[layer + UP]}
            rank = len(value)
        elif bare(name := name.removesuffix(NEW_ROWS)) in theirs:
            whole = np.asarray(merged.weights[name])
            weights[theirs[bare(name)]] = whole[None] if name == "final_logits_bias" else whole
    architecture = exported.config["architectures"][0]
    task_types = (own for ending, own in _TASK_TYPES.items() if architecture.endswith(ending))
    alpha = round(float(adapter.weights[SCALE][0]) * rank, 6)
    settings = {
        "peft_type": "LORA",
        "task_type": next(task_types, "FEATURE_EXTRACTION"),
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": sorted(layers),
        "modules_to_save": sorted({head.partition(".")[0] for head in heads}) or None,
        "inference_mode": True,
    }
    return settings, {_PEFT_PREFIX + name: value for name, value in weights.items()}
