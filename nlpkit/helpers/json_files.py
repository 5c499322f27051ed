"""Read the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise NlpkitError(f"Can't read {path}: {error}") from error


def optional_json(path: Path) -> Any:
    """A missing file reads as an empty table."""
    return read_json(path) if path.exists() else {}
