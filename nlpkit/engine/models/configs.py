"""Read a model's config, however Hugging Face, PaddleNLP, ERNIE or Google's BERT spelled it."""

import re
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.helpers.json_files import read_json

_FILES = ("config.json", "model_config.json", "ernie_config*.json", "bert_config*.json")
_OLD_KEYS = {
    "sent_type_vocab_size": "type_vocab_size",
    "num_classes": "num_labels",
    "num_encoder_layers": "encoder_layers",
    "emb_size": "embedding_size",
}
_MODEL_TYPES = {"uie": "ernie", "erniegen": "ernie", "xlmroberta": "xlm-roberta"}
_TASK_HEAD = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice)$")


def model_folders(parent: Path) -> list[Path]:
    return sorted({path.parent for name in _FILES for path in parent.glob(f"*/{name}")})


def read_model_config(folder: Path) -> dict[str, Any]:
    path = next((path for name in _FILES for path in sorted(folder.glob(name))), None)
    if path is None:
        inside = ", ".join(map(str, model_folders(folder)[:5]))
        mend = f" Give a model's own folder: {inside}" if inside else ""
        if any(folder.glob("*.usearch")):
            mend = " It is an index: use `nlpkit search`."
        raise NlpkitError(f"{folder} has no config.json or model_config.json.{mend}")
    config = read_json(path)
    if not isinstance(config, dict):
        raise NlpkitError(f"{path} must hold a JSON object.")
    from_paddle = path.name != "config.json" or "paddlenlp_version" in config
    inner = [part for part in config.pop("init_args", []) if isinstance(part, dict)]
    config = {key: value for part in (*inner, config) for key, value in part.items()}
    if "init_class" in config:
        config.setdefault("architectures", [config.pop("init_class")])
    for old, new in _OLD_KEYS.items():
        if config.get(old) is not None:
            config.setdefault(new, config.pop(old))
    config["model_type"] = config.get("model_type") or _model_type(config, path)
    if config["model_type"] in ("pegasus", "bart"):
        if "num_decoder_layers" in config:
            config.setdefault("decoder_layers", config.pop("num_decoder_layers"))
        if from_paddle and config["model_type"] == "pegasus":
            config = {"activation_function": "relu", "scale_embedding": True} | config
    # The Chinese RoBERTas are BERT, and count positions from 0. Since 2.5.2, PaddleNLP counts them
    # as RoBERTa does, so a head that it trained and saved with a config.json needs that.
    is_chinese = (
        from_paddle and config["model_type"] == "roberta" and (folder / "vocab.txt").exists()
    )
    if is_chinese and not (path.name == "config.json" and task_head(config)):
        config["model_type"] = "bert"
    if config.get("architectures") == ["ErnieForGeneration"]:
        config.setdefault("layer_norm_eps", 1e-5)
    return dict(config)


def task_head(config: dict[str, Any]) -> str | None:
    """The model's architecture, if it has a head that was trained on labels."""
    return next(filter(_TASK_HEAD.search, config.get("architectures") or []), None)


def _model_type(config: dict[str, Any], path: Path) -> str:
    for name in config.get("architectures") or []:
        stem = re.split("For|Model|LMHead", name)[0].lower()
        return _MODEL_TYPES.get(stem, stem)
    if not config.keys() >= {"hidden_size", "num_hidden_layers", "num_attention_heads"}:
        raise NlpkitError(f'{path} needs a "model_type", such as "bert".')
    return "ernie" if path.name.startswith("ernie") or "task_type_vocab_size" in config else "bert"
