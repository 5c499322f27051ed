"""Read and write a folder's config and weights, with no framework."""

import pickle
import zipfile
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import safetensors
import safetensors.numpy

from nlpkit.core.backbone import Checkpoint
from nlpkit.core.errors import NlpkitError
from nlpkit.core.json_files import read_json
from nlpkit.core.tokens import Array
from nlpkit.engine.files import replacing, write_json
from nlpkit.engine.torch_pickle import read_torch_file

_CORRUPT = (
    safetensors.SafetensorError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    OSError,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
)


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = set(read_json(index).get("weight_map", {}).values())
            return [folder / Path(shard).name for shard in sorted(shards)]
    raise NlpkitError(f"{folder} has no model.safetensors or pytorch_model.bin.")


def read_checkpoint(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    if "model_type" not in config:
        raise NlpkitError(f'{folder / "config.json"} needs a "model_type", such as "bert".')
    weights: dict[str, Array] = {}
    for path in weight_files(folder):
        read = safetensors.numpy.load_file if path.suffix == ".safetensors" else read_torch_file
        try:
            weights |= read(path)
        except _CORRUPT as error:
            raise NlpkitError(
                f"Can't read the weights in {path}: {error}. Download or copy the file again."
            ) from error
    return Checkpoint(config, weights)


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    write_json(folder / "config.json", checkpoint.config)
    with replacing(folder / "model.safetensors") as partial:
        safetensors.numpy.save_file(checkpoint.weights, partial)
        # safetensors makes its files private, whatever the umask.
        partial.chmod((folder / "config.json").stat().st_mode)
