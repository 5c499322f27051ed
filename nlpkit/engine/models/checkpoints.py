"""Read and write the config and the weights in a model's folder, without a framework."""

import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.tokens import Array
from nlpkit.engine.files import replacing, write_json
from nlpkit.engine.models.pickles import read_paddle_file, read_torch_file, stored_type
from nlpkit.helpers.mapped import file_bytes
from nlpkit.helpers.model_files import read_json

CONFIG_FILES = ("config.json", "model_config.json", "ernie_config*.json", "bert_config*.json")
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = (
    *("model.safetensors", "pytorch_model.bin", "model_state.pdparams"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
_OLD_KEYS = {
    "sent_type_vocab_size": "type_vocab_size",
    "num_classes": "num_labels",
    "num_encoder_layers": "encoder_layers",
    "emb_size": "embedding_size",
}
_SAFETENSORS_TYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}


def model_folders(parent: Path) -> list[Path]:
    return sorted({path.parent for name in CONFIG_FILES for path in parent.glob(f"*/{name}")})


def read_model_config(folder: Path) -> dict[str, Any]:
    """Read a config in the format of Hugging Face, PaddleNLP, ERNIE or Google's BERT."""
    path = next((path for name in CONFIG_FILES for path in sorted(folder.glob(name))), None)
    if path is None:
        inside = ", ".join(map(str, model_folders(folder)[:5]))
        advice = f" Give a model's own folder: {inside}" if inside else ""
        if any(folder.glob("*.usearch")):
            advice = " It is an index: use `nlpkit search`."
        raise NlpkitError(f"{folder} has no config.json or model_config.json.{advice}")
    config = read_json(path)
    if not isinstance(config, dict):
        raise NlpkitError(f"{path} must hold a JSON object.")
    is_legacy = path.name != "config.json" or "paddlenlp_version" in config
    inner = [part for part in config.pop("init_args", []) if isinstance(part, dict)]
    config = {key: value for part in (*inner, config) for key, value in part.items()}
    if "init_class" in config:
        config.setdefault("architectures", [config.pop("init_class")])
    for old, new in _OLD_KEYS.items():
        if config.get(old) is not None:
            config.setdefault(new, config.pop(old))
    # The backbone that the model_type names knows the quirks of its own old configs.
    aliases = registry().data["model_types"]
    if not config.get("model_type"):
        architecture = next(iter(config.get("architectures") or []), "")
        stem = re.split("For|Model|LMHead", architecture)[0].lower()
        config["model_type"] = aliases.get(stem, stem)
    if registry().has("backbone", name := config["model_type"] or aliases["untyped"]):
        config = registry().load("backbone", name).upgrade_config(config, path, is_legacy)
    return dict(config)


def _read_safetensors(path: Path) -> dict[str, Array]:
    """The library checks the file, but its arrays would be copies."""
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
    data, weights = file_bytes(path), {}
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    for name in names:
        kind, shape, (first, last) = (header[name][k] for k in ("dtype", "shape", "data_offsets"))
        if kind not in _SAFETENSORS_TYPES:
            raise TypeError(f"{name} is in {kind}, which nlpkit doesn't read")
        dtype = stored_type(_SAFETENSORS_TYPES[kind])
        weights[name] = data[start + first : start + last].view(dtype).reshape(shape)
    return weights


_READERS = {
    ".safetensors": _read_safetensors,
    ".bin": read_torch_file,
    ".pdparams": read_paddle_file,
}
_CORRUPT = (
    *(safetensors.SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile),
    *(OSError, EOFError, LookupError, TypeError, ValueError, AttributeError, MemoryError),
)


def is_peft_adapter(folder: Path) -> bool:
    """Whether the folder has an adapter, and no whole model beside it."""
    wholes = (path for name in _WEIGHT_FILES[:3] for path in folder.glob(f"{name}*"))
    return (folder / ADAPTER_CONFIG).exists() and not any(wholes)


def weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = set(read_json(index).get("weight_map", {}).values())
            return [folder / Path(shard).name for shard in sorted(shards)]
    if len(found := list(folder.glob("*.pdparams"))) == 1:
        return found
    refuse_other_formats(folder)
    raise NlpkitError(
        f"{folder} has no model.safetensors, pytorch_model.bin or single .pdparams file. "
        "To train from its config alone, add --set from_scratch=true."
    )


def refuse_other_formats(folder: Path) -> None:
    advice = registry().data["advice"]
    if any(folder.glob("*.ckpt*.index")) or any(folder.glob("*.ckpt.data*")):
        raise NlpkitError(
            f"{folder} holds a TensorFlow checkpoint, which nlpkit doesn't read. The same weights "
            f"have short names: {advice['tensorflow']}. Convert your own with transformers 4: "
            "transformers-cli convert --model_type bert --tf_checkpoint bert_model.ckpt "
            "--config bert_config.json --pytorch_dump_output pytorch_model.bin"
        )
    if any((place / "word_embedding").is_file() for place in (folder, folder / "params")):
        raise NlpkitError(
            f"{folder} holds Fluid parameters, a file for each, which nlpkit doesn't read. The "
            f"same weights have short names: {advice['fluid']}. Convert your own to .pdparams: "
            "read them with paddle.static.load_program_state, give them PaddleNLP's names, and "
            "write them with paddle.save."
        )


def read_checkpoint(folder: Path) -> Checkpoint:
    config, paths = read_model_config(folder), weight_files(folder)
    weights = {name: value for path in paths for name, value in read_weights(path).items()}
    paddle = any(path.suffix == ".pdparams" for path in paths)
    paddle_name = re.compile(registry().data["paddle_weight_names"])
    return Checkpoint(config, weights, paddle or any(map(paddle_name.search, weights)))


def read_weights(path: Path) -> dict[str, Array]:
    """Read-only arrays. Except for Paddle's, they lie in the mapped file."""
    try:
        return dict(_READERS[path.suffix](path))
    except _CORRUPT as error:
        raise NlpkitError(
            f"Can't read the weights in {path}: {error}. Download or copy the file again."
        ) from error


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    write_json(folder / "config.json", checkpoint.config)
    write_weights(checkpoint.weights, folder / "model.safetensors")


def write_weights(weights: dict[str, Array], path: Path, **metadata: str) -> None:
    # safetensors copies an array's memory as it lies, which would scramble a transposed one.
    weights = {name: np.asarray(value, order="C") for name, value in weights.items()}
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            safetensors.numpy.save_file(weights, partial, metadata or {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask
