"""Read and write a folder's weights, with no framework."""

import pickle
import re
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array
from nlpkit.engine.files import replacing, write_json
from nlpkit.engine.models.configs import read_model_config
from nlpkit.engine.models.paddle_pickle import read_paddle_file
from nlpkit.engine.models.torch_pickle import read_torch_file
from nlpkit.helpers.json_files import read_json


def _read_safetensors(path: Path) -> dict[str, Array]:
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
            import_module("ml_dtypes")  # teaches NumPy bfloat16, and is slow to import
        return {name: file.get_tensor(name) for name in names}


_READERS = {
    ".safetensors": _read_safetensors,
    ".bin": read_torch_file,
    ".pdparams": read_paddle_file,
}
_CORRUPT = (
    *(safetensors.SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile),
    *(OSError, EOFError, LookupError, TypeError, ValueError, AttributeError, MemoryError),
)
# PaddleNLP writes safetensors too, under its own names.
_PADDLE_NAME = re.compile(r"\.linear1\.|^t5\.|encoder_stack\.")


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin", "model_state.pdparams"):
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
    if any(folder.glob("*.ckpt*.index")) or any(folder.glob("*.ckpt.data*")):
        raise NlpkitError(
            f"{folder} holds a TensorFlow checkpoint, which nlpkit doesn't read. The same weights "
            "have short names: bert-base-chinese for chinese_L-12_H-768_A-12, roberta-wwm-ext for "
            "chinese_roberta_wwm_ext, and rbt3, rbtl3, bert-wwm-chinese and bert-wwm-ext-chinese. "
            "Convert your own with transformers 4: transformers-cli convert --model_type bert "
            "--tf_checkpoint bert_model.ckpt --config bert_config.json "
            "--pytorch_dump_output pytorch_model.bin"
        )
    if any((place / "word_embedding").is_file() for place in (folder, folder / "params")):
        raise NlpkitError(
            f"{folder} holds Fluid parameters, a file for each, which nlpkit doesn't read. The "
            "same weights have short names: ernie-1.0, ernie-2.0-base-en and ernie-3.0-base-zh. "
            "Convert your own to .pdparams: read them with paddle.static.load_program_state, give "
            "them PaddleNLP's names, and write them with paddle.save."
        )


def read_checkpoint(folder: Path) -> Checkpoint:
    config, paths = read_model_config(folder), weight_files(folder)
    weights = {name: value for path in paths for name, value in read_weights(path).items()}
    paddle = any(path.suffix == ".pdparams" for path in paths)
    return Checkpoint(config, weights, paddle or any(map(_PADDLE_NAME.search, weights)))


def read_weights(path: Path) -> dict[str, Array]:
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
