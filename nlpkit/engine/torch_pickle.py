"""Read pytorch_model.bin without torch, and without running anything that it names."""

import io
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokens import Array

_DTYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


@dataclass(frozen=True)
class _View:
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, data: bytes, dtype: np.dtype[Any]) -> Array:
        # The constructor checks that the view lies within the data.
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path = path
        self.dtypes: dict[str, np.dtype[Any]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return name
        allowed = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *args: _View(*args[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if f"{module}.{name}" not in allowed:
            raise NlpkitError(
                f"{self.path} asks to run {module}.{name}, and nlpkit never runs a model's code. "
                "Use a copy that holds only weights, such as model.safetensors."
            )
        return allowed[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> str:
        _, storage_type, key, *_ = pid
        self.dtypes[key] = np.dtype(_DTYPES[storage_type])
        return str(key)


def read_torch_file(path: Path) -> dict[str, Array]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            reader = _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")), path)
            views = reader.load()
            data = {key: archive.read(f"{root}/data/{key}") for key in reader.dtypes}
    else:
        # Before torch 1.6: three header pickles, the tensors, the storages' order, the storages.
        with path.open("rb") as file:
            for _ in range(3):
                _Unpickler(file, path).load()
            reader = _Unpickler(file, path)
            views = reader.load()
            data = {}
            for key in _Unpickler(file, path).load():
                size = int.from_bytes(file.read(8), "little") * reader.dtypes[key].itemsize
                data[key] = file.read(min(size, path.stat().st_size))
    return {
        name: view.of(data[view.storage], reader.dtypes[view.storage])
        for name, view in dict(views).items()
        if isinstance(view, _View)
    }
