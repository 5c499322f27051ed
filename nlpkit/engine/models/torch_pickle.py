"""Read pytorch_model.bin without torch, and without running anything that it names."""

import io
import zipfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.helpers.pickles import DataUnpickler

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


_ALLOWED = {
    "torch._utils._rebuild_tensor_v2": lambda *args: _View(*args[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch.{name}": name for name in _DTYPES},
}


class _Unpickler(DataUnpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, path, _ALLOWED)
        self.dtypes: dict[str, np.dtype[Any]] = {}

    def persistent_load(self, pid: Any) -> str:
        _, storage_type, key, *_ = pid
        if storage_type == "BFloat16Storage":
            import_module("ml_dtypes")  # teaches NumPy bfloat16, and is slow to import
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
