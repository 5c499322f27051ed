"""Read a pickle's data without running anything that it names."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from nlpkit.core.errors import NlpkitError

_CONTAINERS = {"collections.OrderedDict": OrderedDict} | {
    f"{module}.{kind.__name__}": kind
    for module in ("builtins", "__builtin__")
    for kind in (tuple, set, frozenset)
}


class DataUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, allowed: Mapping[str, Any] = {}) -> None:
        super().__init__(file, encoding="utf-8")
        self._path = path
        self._allowed = {**_CONTAINERS, **allowed}

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed:
            raise NlpkitError(
                f"{self._path} asks to run {module}.{name}, and nlpkit never runs a model's code. "
                "Use a copy that holds only weights, such as model.safetensors."
            )
        return self._allowed[f"{module}.{name}"]
