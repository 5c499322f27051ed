"""Read a model's JSON files and pickles, without running anything that they name."""

import json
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


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise NlpkitError(f"Can't read {path}: {error}") from error


def optional_json(path: Path) -> Any:
    """A missing file reads as an empty table."""
    return read_json(path) if path.exists() else {}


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
