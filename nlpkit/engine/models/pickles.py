"""Weights that torch and Paddle store as pickles: pytorch_model.bin and .pdparams files.

They are read without the framework, and without running any code that the file names.
"""

import io
import pickle
import zipfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.helpers.mapped import BLOCK_BYTES, file_bytes, reading
from nlpkit.helpers.model_files import DataUnpickler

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


def stored_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import_module("ml_dtypes")  # teaches NumPy bfloat16, and is slow to import
    return np.dtype(name)


@dataclass(frozen=True)
class _View:
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, data: Any, dtype: np.dtype[Any]) -> Array:
        # The constructor checks that the view lies within the data.
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


_TORCH_NAMES = {
    "torch._utils._rebuild_tensor_v2": lambda *args: _View(*args[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch.{name}": name for name in _DTYPES},
}


class _TorchUnpickler(DataUnpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, path, _TORCH_NAMES)
        self.dtypes: dict[str, np.dtype[Any]] = {}

    def persistent_load(self, pid: Any) -> str:
        _, storage_type, key, *_ = pid
        self.dtypes[key] = stored_type(_DTYPES[storage_type])
        return str(key)


def _member(archive: zipfile.ZipFile, whole: Array, name: str) -> Any:
    """A member's bytes. torch doesn't compress them, so they can stay in the mapped file."""
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED:
        return archive.read(name)
    with archive.open(entry) as member:
        while member.read(BLOCK_BYTES):  # which checks its CRC
            pass
    # A local header has 30 bytes, and ends in the lengths of two fields that follow it.
    start = entry.header_offset + 30
    with reading(whole):
        start += sum(whole[start - 4 : start].view("<u2").tolist())
    return whole[start : start + entry.file_size]


def read_torch_file(path: Path) -> dict[str, Array]:
    whole = file_bytes(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            reader = _TorchUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl")), path)
            views = reader.load()
            data = {key: _member(archive, whole, f"{root}/data/{key}") for key in reader.dtypes}
    else:
        # Before torch 1.6: three header pickles, the tensors, the storages' order, the storages.
        with path.open("rb") as file:
            for _ in range(3):
                _TorchUnpickler(file, path).load()
            reader = _TorchUnpickler(file, path)
            views = reader.load()
            data = {}
            for key in _TorchUnpickler(file, path).load():
                size = int.from_bytes(file.read(8), "little") * reader.dtypes[key].itemsize
                data[key] = whole[file.tell() : file.tell() + size]
                file.seek(len(data[key]), io.SEEK_CUR)
    return {
        name: view.of(data[view.storage], reader.dtypes[view.storage])
        for name, view in dict(views).items()
        if isinstance(view, _View)
    }


class _StoredArray:
    """Replaces ndarray, whose constructor would let a file supply pointers as an object array."""

    array: Array

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, by_column, data = state
        self.array = _from_buffer(data, dtype, shape, "F" if by_column else "C")


class _StoredType:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _from_buffer(data: bytes, kind: _StoredType, shape: Any, order: Any) -> Array:
    return np.frombuffer(data, kind.dtype).reshape(shape, order=order)


_NUMPY_NAMES = {
    "numpy.ndarray": _StoredArray,
    "numpy.dtype": _StoredType,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    **{f"numpy.{core}.multiarray._reconstruct": _StoredArray for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _from_buffer for core in ("core", "_core")},
}


def read_paddle_file(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        stored = dict(DataUnpickler(file, path, _NUMPY_NAMES).load())
    arrays: dict[str, Any] = {}
    for name, value in stored.items():
        value = value[1] if isinstance(value, tuple) else value
        if isinstance(value, _StoredArray | np.ndarray):
            arrays[name] = getattr(value, "array", value)
    # Older protocols cut arrays of over 1 GiB into slices.
    for name, whole in stored.get("UnpackBigParamInfor@@", {}).items():
        slices = [arrays.pop(part) for part in whole["slices"]]
        arrays[name] = np.concatenate(slices).reshape(whole["OriginShape"])
    return {
        name: (array.astype(np.uint32) << 16).view(np.float32)  # bfloat16
        if array.dtype == np.uint16
        else array
        for name, array in arrays.items()
    }


def write_paddle_file(weights: dict[str, Array], path: Path) -> None:
    # NumPy 1 can't read NumPy 2's own pickles, so arrays are written as calls that both know.
    class Writer(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return NotImplemented
            state = 1, value.shape, value.dtype, False, value.tobytes()
            return np.ndarray, ((0,),), state

    with path.open("wb") as file:
        Writer(file, protocol=4).dump(weights)
