"""Read and write .pdparams without Paddle, and without running anything that the file names."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.core.tokens import Array
from nlpkit.helpers.pickles import DataUnpickler


class _StoredArray:
    """Stands in for ndarray, whose own constructor would take an object dtype's pointers."""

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


_ALLOWED = {
    "numpy.ndarray": _StoredArray,
    "numpy.dtype": _StoredType,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    **{f"numpy.{core}.multiarray._reconstruct": _StoredArray for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _from_buffer for core in ("core", "_core")},
}


def read_paddle_file(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        stored = dict(DataUnpickler(file, path, _ALLOWED).load())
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
    # Made of calls that NumPy 1 and 2 both read, which NumPy 2's own pickles are not.
    class Writer(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return NotImplemented
            state = 1, value.shape, value.dtype, False, value.tobytes()
            return np.ndarray, ((0,),), state

    with path.open("wb") as file:
        Writer(file, protocol=4).dump(weights)
