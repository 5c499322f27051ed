"""How a published sentence-transformers folder says that texts become vectors."""

import re
from pathlib import Path
from typing import Any, get_args

from nlpkit.core.errors import NlpkitError
from nlpkit.helpers.model_files import optional_json, read_json
from nlpkit.helpers.similarity import Similarity

ROLES = ("query", "document")
ROLE_LENGTHS = ("query_length", "document_length")

_OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SUPPORTED = re.compile("Transformer Pooling( Dense)*( Normalize)?")
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_DENSE_KEYS = ("in_features", "out_features", "bias", "activation_function")
# BGE's cards all quote both instructions. The size of the vocabulary tells a model's language.
_BGE_INSTRUCTIONS = {
    21128: "为这个句子生成表示以用于检索相关文章：",
    30522: "Represent this sentence for searching relevant passages: ",
}


def length_limit(folder: Path) -> int | None:
    """The most tokens that the model's authors give it at once, if its files say."""
    limit = optional_json(folder / "sentence_bert_config.json").get("max_seq_length")
    limit = limit or optional_json(folder / "tokenizer_config.json").get("model_max_length")
    return min(int(limit), 2**31) if limit else None


def read_recipe(folder: Path) -> dict[str, Any]:
    """Facts for the task. A bare encoder has only a length limit."""
    if not (modules := optional_json(folder / "modules.json")):
        return {"max_length": length_limit(folder)}
    kinds = [
        module["type"].rpartition(".")[2]
        if module["type"].startswith("sentence_transformers.")
        else module["type"]
        for module in modules
    ]
    if not _SUPPORTED.fullmatch(" ".join(kinds)):
        raise NlpkitError(
            f"{folder} has the modules {', '.join(kinds)}. nlpkit implements Transformer, then "
            "Pooling, then any Dense, then an optional Normalize. Choose a model of only those."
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
    for key in ("query_expansion", "processing_kwargs"):
        if transformer.get(key):
            raise NlpkitError(f"{folder} sets {key}, which nlpkit doesn't implement.")
    similarity = model.get("similarity_fn_name") or "cosine"
    if similarity not in get_args(Similarity):
        raise NlpkitError(f"{folder} scores by {similarity}, which nlpkit doesn't implement.")
    # An index knows its model by the facts, so these kinds are there only where they matter.
    facts = {key: transformer[key] for key in ROLE_LENGTHS if transformer.get(key)}
    facts |= {} if similarity == "cosine" else {"similarity": similarity}
    paths = (own["path"] for own, kind in zip(modules, kinds, strict=True) if kind == "Dense")
    if dense := [_read_dense(folder, path) for path in paths]:
        facts["dense"] = dense
    return facts | {
        "pooling": modes,
        "pools_prompt": pooling.get("include_prompt", True),
        "normalize": "Normalize" in kinds,
        "max_length": length_limit(folder),
        "lower_case": transformer.get("do_lower_case", False),
        "prompts": model.get("prompts") or {},
        "default_prompt": model.get("default_prompt_name"),
        "truncate_dim": model.get("truncate_dim"),
    }


def _read_dense(folder: Path, path: str) -> dict[str, Any]:
    if not re.fullmatch(r"\d_Dense", path):
        raise NlpkitError(f"{folder} keeps a Dense module in {path!r}, and not in N_Dense.")
    config = {"bias": True, "activation_function": "torch.nn.Tanh"}
    config |= read_json(folder / path / "config.json")
    library, _, name = str(config["activation_function"]).rpartition(".")
    unknown = [
        key
        for key, value in config.items()
        if key not in _DENSE_KEYS and value not in (None, False, "sentence_embedding")
    ]
    if unknown or name not in _ACTIVATIONS or not library.startswith("torch.nn"):
        what = unknown[0] if unknown else config["activation_function"]
        raise NlpkitError(f"{folder / path} asks for {what}, which nlpkit doesn't implement.")
    return {"path": path, "config": config, "activation": _ACTIVATIONS[name]}


def card_prompts(folder: Path, vocabulary_size: int | None) -> dict[str, str]:
    """E5 and BGE give their prompts only in their model cards, which quote them."""
    path = folder / "README.md"
    card = path.read_text("utf-8", "replace") if path.is_file() else ""
    if 'should start with "query: " or "passage: "' in card:
        return {"query_prompt": "query: ", "document_prompt": "passage: "}
    instruction = _BGE_INSTRUCTIONS.get(vocabulary_size or 0)
    return {"query_prompt": instruction} if instruction and instruction.strip() in card else {}


def recipe_files(facts: dict[str, Any], width: int) -> dict[str, Any]:
    """The JSON files from which sentence-transformers makes the same vectors."""
    if facts["pooling"] != [m for m in _OLD_POOLING_FLAGS.values() if m in facts["pooling"]]:
        raise NlpkitError(
            "These poolings can't be exported in their order. Use --set pooling=mean."
        )
    dense = facts.get("dense", [])
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    kinds += ["Normalize"] * bool(facts.get("normalize"))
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
    if given := {role: facts[f"{role}_prompt"] for role in ROLES if f"{role}_prompt" in facts}:
        if default in given:
            prompts, default = prompts | {"default": prompts[default]}, "default"
        prompts = prompts | given
    return {
        "modules.json": modules,
        **{f"{n}_Dense/config.json": own["config"] for n, own in enumerate(dense, 2)},
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            "include_prompt": facts.get("pools_prompt", True),
            **{flag: mode in facts["pooling"] for flag, mode in _OLD_POOLING_FLAGS.items()},
        },
        "sentence_bert_config.json": {
            "max_seq_length": facts["max_length"],
            "do_lower_case": facts.get("lower_case", False),
            **{key: facts[key] for key in ROLE_LENGTHS if key in facts},
        },
        "config_sentence_transformers.json": {
            "prompts": prompts,
            "default_prompt_name": default,
            "similarity_fn_name": facts.get("similarity", "cosine"),
            "truncate_dim": facts.get("truncate_dim"),
        },
    }
