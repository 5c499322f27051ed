"""How a published sentence-transformers folder says that texts become vectors."""

from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.helpers.json_files import optional_json, read_json

_OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SUPPORTED = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])


def read_recipe(folder: Path) -> dict[str, Any]:
    """Facts for the task. A bare encoder has only a length limit."""
    limit = optional_json(folder / "tokenizer_config.json").get("model_max_length")
    if not (modules := optional_json(folder / "modules.json")):
        return {"max_length": limit and min(int(limit), 2**31)}
    kinds = [
        module["type"].rpartition(".")[2]
        if module["type"].startswith("sentence_transformers.")
        else module["type"]
        for module in modules
    ]
    if kinds not in _SUPPORTED:
        raise NlpkitError(
            f"{folder} has the modules {', '.join(kinds)}. nlpkit implements Transformer, then "
            "Pooling, then an optional Normalize. Choose a model that has only those."
        )
    pooling = read_json(folder / modules[1]["path"] / "config.json")
    modes = pooling.get("pooling_mode") or [
        mode for flag, mode in _OLD_POOLING_FLAGS.items() if pooling.get(flag)
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(_OLD_POOLING_FLAGS.values()):
        raise NlpkitError(f"{folder} asks for the pooling {modes}, which nlpkit doesn't implement.")
    transformer = optional_json(folder / "sentence_bert_config.json")
    model = optional_json(folder / "config_sentence_transformers.json")
    limit = transformer.get("max_seq_length") or limit
    return {
        "pooling": modes,
        "pools_prompt": pooling.get("include_prompt", True),
        "normalize": "Normalize" in kinds,
        "max_length": limit and min(int(limit), 2**31),
        "lower_case": transformer.get("do_lower_case", False),
        "prompts": model.get("prompts") or {},
        "default_prompt": model.get("default_prompt_name"),
        "truncate_dim": model.get("truncate_dim"),
    }


def recipe_files(facts: dict[str, Any], width: int) -> dict[str, Any]:
    """The JSON files from which sentence-transformers makes the same vectors."""
    if facts["pooling"] != [m for m in _OLD_POOLING_FLAGS.values() if m in facts["pooling"]]:
        raise NlpkitError(
            "These poolings can't be exported in their order. Use --set pooling=mean."
        )
    kinds = _SUPPORTED[bool(facts.get("normalize"))]
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" if n else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(kinds)
    ]
    prompts, default = facts.get("prompts", {}), facts.get("default_prompt")
    if "prompt" in facts or facts.get("prompt_name"):
        text = facts["prompt"] if "prompt" in facts else prompts[facts["prompt_name"]]
        prompts, default = dict.fromkeys(("query", "document"), text), "query"
    return {
        "modules.json": modules,
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            "include_prompt": facts.get("pools_prompt", True),
            **{flag: mode in facts["pooling"] for flag, mode in _OLD_POOLING_FLAGS.items()},
        },
        "sentence_bert_config.json": {
            "max_seq_length": facts["max_length"],
            "do_lower_case": facts.get("lower_case", False),
        },
        "config_sentence_transformers.json": {
            "prompts": prompts,
            "default_prompt_name": default,
            "similarity_fn_name": "cosine",
            "truncate_dim": facts.get("truncate_dim"),
        },
    }
